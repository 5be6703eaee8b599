#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/schedules/policy.hpp"

namespace offsim {

struct ParsedSchedule {
  Table<ComponentId, Assignment> assignments;
  std::string spelling;  // canonical
  std::vector<std::string> notes;
};

// It points into `given`.
ParsedSchedule parse_schedule(const Workload& workload, const Schedule& given);

std::vector<Assignment> assignments_under(const ParsedSchedule& schedule, const Policy& policy);

// As in schedule.hpp. Parsing settles the options, which can take as long as lowering.
std::optional<std::string> why_not_runnable(const Workload& workload, const ParsedSchedule& parsed);

}  // namespace offsim
