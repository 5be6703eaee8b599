#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace offsim {

using TextRow = std::vector<std::string>;

// Columns two spaces apart. `alignment` has an `l` or an `r` for each column.
std::string format_table(std::vector<TextRow> rows, std::string_view alignment);

}  // namespace offsim
