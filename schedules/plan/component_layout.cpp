#include "offsim/schedules/plan/component_layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "offsim/core/error.hpp"

namespace offsim {
namespace planning {
namespace {

// Tensors lie back to back. Those whose sizes are the roundest go first, so that each starts aligned.
void sort_for_packing(const Workload& workload, std::vector<TensorId>& tensors) {
  constexpr int kEnoughBits = 9;
  std::ranges::sort(tensors, {}, [&](TensorId id) {
    const int bits = std::countr_zero(static_cast<std::uint64_t>(workload.tensors[id].bytes.count()));
    return std::pair(-std::min(bits, kEnoughBits), id);
  });
}

std::map<PassId, PassUses> uses_by_pass(const Workload& workload, ComponentId component,
                                        const std::vector<WeightGroup>& groups) {
  std::vector<std::int32_t> group_of(workload.tensors.size(), -1);
  std::vector<SizedGroup> sized;
  for (const WeightGroup& group : groups) {
    for (const TensorId tensor : group.tensors)
      group_of[tensor.index] = static_cast<std::int32_t>(sized.size());
    sized.push_back({bytes_of(workload, group.tensors), group.keep, group.stays});
  }
  if (std::ranges::any_of(sized, [](const SizedGroup& group) { return group.stays != 0; }) &&
      every_pass_of(workload, component).size() > 1) {
    throw InputError(
        fmt::format("the weights of {} cannot take turns, because its passes differ; remove \"turns\"",
                    workload.components[component].name));
  }
  std::map<PassId, PassUses> passes;
  for (const PassId pass : every_pass_of(workload, component)) {
    const PassReadings found = readings_of(workload, workload.passes[pass]);
    for (const Reading& reading : found.readings) {
      const std::int32_t group = group_of[reading.item];
      const bool outside = reading.gap == 0 || reading.gap == found.markers;
      if (group < 0 || (outside && sized[group].keep != Keep::Run))
        throw std::logic_error("the plan cannot bring " + workload.tensors[TensorId(reading.item)].name);
    }
    passes[pass] = {found.markers, find_uses(found.readings, group_of, sized)};
  }
  return passes;
}

void follow_fullest_passes(const Workload& workload, std::map<PassId, PassUses>& passes) {
  std::map<std::string, std::vector<Use>> fullest;  // of each entry point
  for (const auto& [id, pass] : passes) {
    std::vector<Use>& uses = fullest[workload.passes[id].entry];
    if (pass.uses.size() > uses.size()) uses = pass.uses;
  }
  for (auto& [id, pass] : passes)
    pass.uses = with_forecast(pass.uses, fullest[workload.passes[id].entry], pass.markers);
}

}  // namespace

Bytes bytes_of(const Workload& workload, const std::vector<TensorId>& tensors) {
  Bytes sum;
  for (const TensorId tensor : tensors) sum += workload.tensors[tensor].bytes;
  return sum;
}

ComponentLayout lay_out(const Workload& workload, ComponentId component, const ComponentPlan& plan,
                        bool arena, bool knows_paths) {
  ComponentLayout layout{.passes = uses_by_pass(workload, component, plan.groups)};
  std::vector<std::int32_t> renumbered(plan.groups.size(), -1);  // by first use
  for (auto& entry : layout.passes) {
    if (!fit_uses(entry.second.uses, plan.buffer, streams_into_arena(plan, arena), plan.period)) {
      throw InputError(fmt::format(
          "the buffer of {} is {} bytes, too small for the groups that are needed together; {} bytes work",
          workload.components[component].name, plan.buffer.count(),
          least_buffer(workload, component, plan, arena).count()));
    }
  }
  if (!knows_paths) follow_fullest_passes(workload, layout.passes);
  for (auto& entry : layout.passes) {
    for (Use& use : entry.second.uses) {
      if (!use.kept) layout.arena = slot_size(plan.buffer);
      if (renumbered[use.group] < 0) {
        renumbered[use.group] = static_cast<std::int32_t>(layout.groups.size());
        sort_for_packing(workload, layout.groups.emplace_back(plan.groups[use.group]).tensors);
      }
      use.group = renumbered[use.group];
    }
  }
  for (const WeightGroup& group : layout.groups) {
    layout.kept_offsets.push_back(layout.arena);
    if (group.keep == Keep::Stage) layout.arena += slot_size(bytes_of(workload, group.tensors));
  }
  for (const WeightGroup& group : plan.groups) {
    if (group.keep == Keep::Run)
      layout.resident.insert(layout.resident.end(), group.tensors.begin(), group.tensors.end());
  }
  std::ranges::sort(layout.resident);
  return layout;
}

}  // namespace planning

bool groups_fit_buffer(const Workload& workload, ComponentId component, const ComponentPlan& plan,
                       bool arena) {
  auto passes = planning::uses_by_pass(workload, component, plan.groups);
  return std::ranges::all_of(passes, [&](auto& entry) {
    return planning::fit_uses(entry.second.uses, plan.buffer, streams_into_arena(plan, arena), plan.period);
  });
}

Bytes least_buffer(const Workload& workload, ComponentId component, const ComponentPlan& plan, bool arena) {
  std::vector<std::vector<planning::Use>> passes;
  for (auto& entry : planning::uses_by_pass(workload, component, plan.groups))
    passes.push_back(std::move(entry.second.uses));
  return planning::least_buffer_for(std::move(passes), streams_into_arena(plan, arena), plan.period);
}

}  // namespace offsim
