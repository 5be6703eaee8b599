#include "offsim/api/options/options.hpp"

#include <fmt/format.h>

namespace offsim {
inline namespace api {

Option schedule_option(Arity arity) {
  return {kScheduleOption,
          "policy:key=value,... (`offsim list` shows them), plan, a plan file, or FILE.py:Class", arity, "S",
          FileUse::Schedule};
}

std::optional<std::int64_t> read_count(const Arguments& arguments, const std::string& option,
                                       std::int64_t least, std::int64_t most) {
  const auto text = arguments.get(option);
  return text ? std::optional(parse_count(*text, option, least, most)) : std::nullopt;
}

void refuse_together(const Arguments& arguments, const std::string& one, const std::string& other) {
  if (arguments.has(one) && arguments.has(other))
    throw InputError(fmt::format("{} and {} contradict each other; give one", one, other));
}

}  // namespace api
}  // namespace offsim
