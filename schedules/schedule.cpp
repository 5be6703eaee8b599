#include "offsim/schedules/schedule.hpp"

#include <algorithm>
#include <filesystem>

#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/schedules/lower.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/spelling.hpp"

namespace offsim {

bool names_plan_file(std::string_view schedule) {
  const std::string text = lowercase(trim(schedule));
  if (text.starts_with('{') || text.ends_with(".json") || text.ends_with(".json.gz")) return true;
  if (std::ranges::any_of(all_policies(), [&](const Policy& policy) { return policy.name == text; }))
    return false;
  std::error_code too_long;
  return std::filesystem::is_regular_file(schedule, too_long);
}

Plan load_plan(const Workload& workload, std::string_view schedule) {
  if (trim(schedule).starts_with('{')) return parse_plan(workload, schedule, "the plan");
  return parse_plan(workload, read_file(schedule), schedule);
}

Program lower(const Workload& workload, std::string_view schedule) {
  if (names_plan_file(schedule)) {
    Program program = lower_plan(workload, load_plan(workload, schedule));
    if (!trim(schedule).starts_with('{')) program.schedule = schedule;
    return program;
  }
  const ParsedSchedule parsed = parse_schedule(workload, schedule);
  Table<ComponentId, std::vector<Assignment>> peers(workload.components.size());
  Program program = lower_with(workload, [&](Builder& builder, Weights& weights, ComponentId component) {
    for (const std::string& note : parsed.notes) builder.note(note);
    const Assignment& assignment = parsed.assignments[component];
    peers[component] = assignments_under(parsed, *assignment.policy);
    return assignment.policy->hooks({builder, weights, component, assignment.options, peers[component]});
  });
  program.schedule = parsed.spelling;
  if (workload.other_paths)
    program.source = [text = std::string(schedule)](const Workload& other) { return lower(other, text); };
  return program;
}

}  // namespace offsim
