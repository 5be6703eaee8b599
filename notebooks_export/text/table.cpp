#include "offsim/notebooks_export/text/table.hpp"

#include <algorithm>

#include "offsim/core/text.hpp"

namespace offsim {
namespace {

std::size_t characters_in(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

std::string format_table(std::vector<TextRow> rows, std::string_view alignment) {
  std::vector<std::size_t> widths(alignment.size());
  for (TextRow& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths.at(column) = std::max(widths.at(column), characters_in(row[column]));
    }
  }
  std::string text;
  for (const TextRow& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - characters_in(row[column]), ' ');
      line += alignment[column] == 'r' ? padding + row[column] : row[column] + padding;
      line += "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

}  // namespace offsim
