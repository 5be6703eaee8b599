#pragma once

#include <cstddef>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>

#include "offsim/core/result.hpp"
#include "offsim/notebooks_export/text/table.hpp"

namespace offsim {

// The columns of a terminal, within which prose and code are wrapped.
inline constexpr std::size_t kTextWidth = 110;

// In the unit that the field's name ends in. Null or absent is "-", and a name is made printable.
std::string cell(const Json& row, const std::string& field);
std::string percent_text(double share, int decimals = 0);
std::string rate_text(double rate);  // three digits at least
std::string share_text(double part, double whole);
std::string counted(std::size_t count, std::string_view noun);  // "1 step", "2 steps"
std::string shortened(std::string_view text, std::size_t most);

struct Column {
  std::string field;
  std::string title;
};
// Numbers are on the right of their column, and text on the left.
std::string table_text(const Json& rows, std::initializer_list<Column> columns,
                       std::size_t most_rows = std::numeric_limits<std::size_t>::max());

// Broken at spaces, with a line feed at the end.
std::string paragraph(std::string_view text);
// Python, JSON or a shell's flags, broken where that keeps their meaning.
std::string code_text(std::string_view code);

}  // namespace offsim
