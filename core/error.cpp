#include "offsim/core/error.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "offsim/core/text.hpp"

namespace offsim {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> nearest_name(std::string_view name, const std::vector<std::string>& valid) {
  const std::string typed = lowercase(name.substr(0, 200));
  std::optional<std::string> suggestion;
  std::size_t nearest = std::min<std::size_t>(3, typed.size() / 3 + 1) + 1;
  for (const std::string& candidate : valid) {
    const std::size_t distance = edit_distance(typed, lowercase(candidate));
    if (distance < nearest) {
      nearest = distance;
      suggestion = candidate;
    }
  }
  return suggestion;
}

InputError unknown_name(std::string_view what, std::string_view name, const std::vector<std::string>& valid) {
  const auto suggestion = nearest_name(name, valid);
  return InputError(fmt::format("unknown {} {}{} Valid: {}", what, quote(name),
                                suggestion ? "; did you mean " + *suggestion + "?" : ".",
                                valid.empty() ? "none" : join(valid, ", ")));
}

}  // namespace offsim
