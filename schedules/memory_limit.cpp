#include <algorithm>

#include "offsim/core/text.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim {
namespace {

// Whether it added a setting.
bool add_memory_settings(SchedulePart& part, const Machine& machine) {
  const Policy& policy = find_policy(part.policy);
  const std::size_t given = part.settings.size();
  for (const OptionSpec& spec : policy.options) {
    if (spec.from_machine == FromMachine::Nothing) continue;
    if (Options(policy.name, policy.options, part.settings).has(spec.name)) continue;
    const Bytes memory = *machine.device_memory;
    const Bytes taken = spec.from_machine == FromMachine::FreeMemory ? machine.context : Bytes(0);
    part.settings += (part.settings.empty() ? "" : ",") + spec.name + "=" +
                     spell_size(memory - std::min(taken, memory), spec.unit);
  }
  return part.settings.size() > given;
}

}  // namespace

Schedule with_memory_limit(const Schedule& schedule, const Machine& machine) {
  if (!machine.device_memory || schedule.own_policy() != nullptr) return schedule;
  bool is_changed = false;
  std::vector<std::string> spelt;
  for (SchedulePart& part : schedule.parts()) {
    is_changed |= add_memory_settings(part, machine);
    spelt.push_back((part.component.empty() ? "" : part.component + "=") + part.policy + ":" + part.settings);
  }
  return is_changed ? join(spelt, ";") : schedule;
}

}  // namespace offsim
