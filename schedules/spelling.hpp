#pragma once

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

}  // namespace offsim
