#include "offsim/schedules/spelling.hpp"

#include <algorithm>
#include <map>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"

namespace offsim {
namespace {

constexpr ComponentId kEveryOther;

ComponentId find_component(const Workload& workload, std::string_view name) {
  std::vector<std::string> valid;
  ComponentId apart_from_case;
  for (const ComponentId component : workload.components.ids()) {
    valid.push_back(workload.components[component].name);
    if (valid.back() == name) return component;
    if (lowercase(valid.back()) == lowercase(name)) apart_from_case = component;
  }
  if (!apart_from_case.valid()) throw unknown_name("component", name, valid);
  return apart_from_case;
}

Assignment parse_part(const Workload& workload, const SchedulePart& part, const Policy* own = nullptr) {
  const ComponentId component =
      part.component.empty() ? kEveryOther : find_component(workload, part.component);
  const Policy& policy = own != nullptr ? *own : find_policy(part.policy);
  return {component, &policy, Options(policy.name, policy.options, part.settings)};
}

std::map<ComponentId, Assignment> parse_parts(const Workload& workload, const Schedule& schedule) {
  std::map<ComponentId, Assignment> parts;
  for (const SchedulePart& piece : schedule.parts()) {
    const Assignment part = parse_part(workload, piece, schedule.own_policy());
    if (parts.emplace(part.component, part).second) continue;
    const std::string whom =
        part.component.valid() ? workload.components[part.component].name : "the unnamed components";
    throw InputError("schedule gives two policies to " + whom + "; keep one, or write component=policy");
  }
  if (parts.empty())
    throw InputError("schedule is empty; write a policy, such as resident or prefetch:depth=2");
  parts.emplace(kEveryOther, parse_part(workload, {.policy = "resident"}));
  return parts;
}

std::string spelling_of(const Assignment& part) {
  const std::string options = part.options.spelling();
  return part.policy->name + (options.empty() ? "" : ":") + options;
}

std::string canonical_spelling(const Workload& workload, const Table<ComponentId, Assignment>& assignments,
                               const std::string& default_part) {
  std::vector<std::string> each;
  each.reserve(assignments.size());
  for (const Assignment& assignment : assignments) each.push_back(spelling_of(assignment));
  if (std::equal(each.begin() + 1, each.end(), each.begin())) return each.front();

  const bool default_is_used = std::find(each.begin(), each.end(), default_part) != each.end();
  const std::string unnamed = default_is_used ? default_part : "resident";
  std::vector<std::string> parts;
  if (unnamed != "resident") parts.push_back(unnamed);
  for (const ComponentId component : assignments.ids()) {
    const std::string& part = each[component.index];
    if (part != unnamed) parts.push_back(workload.components[component].name + "=" + part);
  }
  return join(parts, ";");
}

}  // namespace

ParsedSchedule parse_schedule(const Workload& workload, const Schedule& given) {
  std::map<ComponentId, Assignment> parts = parse_parts(workload, given);
  const auto part_for = [&](ComponentId component) {
    return parts.contains(component) ? component : kEveryOther;
  };
  std::map<ComponentId, std::vector<ComponentId>> covered;
  for (const ComponentId component : workload.components.ids())
    covered[part_for(component)].push_back(component);

  ParsedSchedule schedule;
  for (const auto& [key, components] : covered) {
    Assignment& part = parts.at(key);
    if (part.policy->settle != nullptr)
      part.policy->settle(workload, components, part.options, schedule.notes);
  }
  for (const ComponentId component : workload.components.ids()) {
    schedule.assignments.push_back(parts.at(part_for(component)));
    schedule.assignments.back().component = component;
  }
  schedule.spelling = given.own_policy() != nullptr ? given.text()
                                                    : canonical_spelling(workload, schedule.assignments,
                                                                         spelling_of(parts.at(kEveryOther)));
  return schedule;
}

std::vector<Assignment> assignments_under(const ParsedSchedule& schedule, const Policy& policy) {
  std::vector<Assignment> found;
  for (const Assignment& assignment : schedule.assignments) {
    if (assignment.policy == &policy) found.push_back(assignment);
  }
  return found;
}

}  // namespace offsim
