#include <algorithm>

#include "offsim/core/text.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim {
namespace {

// None where it is unlimited, or makes no difference.
std::optional<std::string> setting_from(const Machine& machine, const OptionSpec& spec) {
  const RamBudget ram = ram_budget(machine);
  std::optional<Bytes> memory;
  switch (spec.from_machine) {
    case FromMachine::Nothing:
      break;
    case FromMachine::DeviceMemory:
      memory = machine.device_memory;
      break;
    case FromMachine::FreeMemory:
      if (machine.device_memory) memory = std::max(Bytes(0), *machine.device_memory - machine.context);
      break;
    case FromMachine::NativeFreeMemory:
      if (machine.device_memory) memory = std::max(Bytes(0), *machine.device_memory - machine.native_context);
      break;
    case FromMachine::FreeRam:
      memory = ram.weights;
      break;
    case FromMachine::PinnableRam:
      memory = ram.weights && (!ram.pinned || ram.weights < ram.pinned) ? ram.weights : ram.pinned;
      break;
    case FromMachine::OldCapability:
      if (has_bf16(machine)) break;
      return std::to_string(machine.compute_capability);
  }
  return memory ? std::optional(spell_size(*memory, spec.unit)) : std::nullopt;
}

// Whether it added a setting.
bool add_memory_settings(SchedulePart& part, const Machine& machine) {
  const Policy& policy = find_policy(part.policy);
  const std::size_t given = part.settings.size();
  for (const OptionSpec& spec : policy.options) {
    const std::optional<std::string> value = setting_from(machine, spec);
    if (!value || Options(policy.name, policy.options, part.settings).has(spec.name)) continue;
    part.settings += (part.settings.empty() ? "" : ",") + spec.name + "=" + *value;
  }
  return part.settings.size() > given;
}

}  // namespace

Schedule with_memory_limit(const Schedule& schedule, const Machine& machine) {
  if (schedule.own_policy() != nullptr) return schedule;
  bool is_changed = false;
  std::vector<std::string> spelt;
  for (SchedulePart& part : schedule.parts()) {
    is_changed |= add_memory_settings(part, machine);
    spelt.push_back((part.component.empty() ? "" : part.component + "=") + part.policy + ":" + part.settings);
  }
  return is_changed ? join(spelt, ";") : schedule;
}

}  // namespace offsim
