#include "offsim/schedules/plan/live_model.hpp"

#include <algorithm>
#include <map>

#include "offsim/core/error.hpp"
#include "offsim/schedules/module_tree.hpp"
#include "offsim/schedules/plan/component_layout.hpp"
#include "offsim/schedules/plan/names.hpp"

namespace offsim {
namespace {

std::vector<TensorId> tensors_of_subtree(const Workload& workload, ModuleId root) {
  std::set<TensorId> found;
  for (const ModuleId module : parents_first(workload, root))
    found.insert(workload.modules[module].tensors.begin(), workload.modules[module].tensors.end());
  return {found.begin(), found.end()};
}

std::vector<Step> steps_hooks_see(const Workload& workload, const Pass& pass, const std::set<ModuleId>& whole,
                                  KernelId kernel) {
  std::vector<Step> steps{step::Run{kernel, {}}};
  int depth = 0;  // inside a whole module
  for (const Step& each : pass.steps) {
    if (const auto* enter = std::get_if<step::Enter>(&each)) {
      const bool is_whole = whole.contains(enter->module);
      if (depth == 0) {
        steps.push_back(each);
        steps.emplace_back(step::Run{
            kernel, is_whole ? tensors_of_subtree(workload, enter->module) : std::vector<TensorId>()});
      }
      if (depth > 0 || is_whole) ++depth;
    } else if (std::holds_alternative<step::Exit>(each)) {
      if (depth > 0) --depth;
      if (depth > 0) continue;
      steps.push_back(each);
      steps.emplace_back(step::Run{kernel, {}});
    } else if (const auto* run = std::get_if<step::Run>(&each); run != nullptr && !run->reads.empty()) {
      steps.emplace_back(step::Run{kernel, run->reads});
    } else if (std::holds_alternative<step::Allocate>(each) || std::holds_alternative<step::Free>(each)) {
      steps.push_back(each);  // a policy may size itself by them
    }
  }
  return steps;
}

// Those that take device memory and could stream instead, the last declared first.
std::vector<WeightGroup*> groups_that_could_stream(const Workload& workload, ComponentId component,
                                                   ComponentPlan& own) {
  std::set<TensorId> movable;
  for (const PassId pass : every_pass_of(workload, component)) {
    for (const planning::Reading& reading : planning::readings_of(workload, workload.passes[pass]).readings)
      movable.emplace(reading.item);
  }
  for (const TensorId tensor : planning::read_outside_modules(workload, component)) movable.erase(tensor);
  std::vector<WeightGroup*> groups;
  for (WeightGroup& group : own.groups) {
    if ((group.keep == Keep::Run || group.keep == Keep::Stage) &&
        std::ranges::all_of(group.tensors, [&](TensorId tensor) { return movable.contains(tensor); }))
      groups.push_back(&group);
  }
  std::ranges::sort(groups, std::greater(), [](const WeightGroup* group) { return group->tensors.front(); });
  return groups;
}

// Each module's streamed tensors move together.
std::vector<WeightGroup> groups_of_phase(const Workload& workload, const PhasePlan& phase, Home home) {
  const ComponentId component(0);
  const planning::Names names(workload, component);
  const std::vector<TensorId> outside = planning::read_outside_modules(workload, component);
  std::map<std::pair<ModuleId, Keep>, std::vector<TensorId>> members;
  for (const TensorId tensor : workload.components[component].tensors) {
    if (phase.placings[tensor] == Placing::Cached) continue;
    const bool stays = phase.placings[tensor] == Placing::Resident || std::ranges::count(outside, tensor) > 0;
    members[{names.owner(tensor), stays ? Keep::Run : Keep::Use}].push_back(tensor);
  }
  std::vector<WeightGroup> groups;
  for (auto& [key, tensors] : members) groups.push_back({std::move(tensors), key.second, home});
  return groups;
}

// Which modules inside a layer of experts are called, and how often, changes with every token.
void drop_routed_markers(Workload& workload, const PhasePlan& phase) {
  if (!workload.mixture) return;
  const auto streams = [&](TensorId tensor) { return phase.placings[tensor] == Placing::Streamed; };
  std::set<ModuleId> routed;
  for (const ExpertLayer& layer : workload.mixture->layers) {
    for (const ModuleId module : parents_first(workload, layer.module)) {
      if (module != layer.module && std::ranges::none_of(tensors_of_subtree(workload, module), streams))
        routed.insert(module);
    }
  }
  const Overloaded is_routed{[&](const step::Enter& enter) { return routed.contains(enter.module); },
                             [&](const step::Exit& exit) { return routed.contains(exit.module); },
                             [](const auto&) { return false; }};
  for (Pass& pass : workload.passes)
    std::erase_if(pass.steps, [&](const Step& each) { return std::visit(is_routed, each); });
}

}  // namespace

LiveExperts split_off_experts(Workload& workload, Plan& plan) {
  const PlacedPlan placed = *std::exchange(plan.placed, std::nullopt);
  if (const auto reason = why_not_live(placed))
    throw InputError(*reason + "; call offsim.apply without a plan, and it makes one that it can run");
  const auto is_cached = [&](TensorId tensor) { return placed.decode.placings[tensor] == Placing::Cached; };
  LiveExperts experts{.pool = placed.pool, .eviction = placed.eviction, .pinned = placed.pinned};
  std::ranges::copy_if(workload.tensors.ids(), std::back_inserter(experts.tensors), is_cached);
  for (Pass& pass : workload.passes) {
    for (Step& each : pass.steps) {
      if (auto* run = std::get_if<step::Run>(&each)) std::erase_if(run->reads, is_cached);
    }
  }
  drop_routed_markers(workload, placed.decode);
  workload.mixture = nullptr;
  ComponentPlan own{.groups =
                        groups_of_phase(workload, placed.decode, placed.pinned ? Home::Pinned : Home::Disk)};
  plan.arena = true;
  own.buffer = std::max(placed.decode.buffer, least_buffer(workload, ComponentId(0), own, plan.arena));
  if (!placed.decode.ahead) own.depth = 0;
  plan.components = {std::move(own)};
  return experts;
}

Workload as_hooks_see(Workload workload, const std::set<ModuleId>& whole) {
  const KernelId kernel = workload.kernels.add({.op = "read", .dtype = "uint8"});
  for (Pass& pass : workload.passes) pass.steps = steps_hooks_see(workload, pass, whole, kernel);
  workload.compilation = nullptr;
  return workload;
}

void drop_activations(Program& program) {
  const auto is_activation = [&](BufferId id) {
    return program.buffers[id].tensors.empty() && program.buffers[id].name.starts_with("activation ");
  };
  const Overloaded moves_activation{[&](const op::Allocate& it) { return is_activation(it.buffer); },
                                    [&](const op::Free& it) { return is_activation(it.buffer); },
                                    [](const auto&) { return false; }};
  for (Body& body : program.bodies)
    std::erase_if(body.ops, [&](const Op& each) { return std::visit(moves_activation, each); });
}

Refit refit_buffers(const Workload& workload, Plan& plan) {
  Refit refit;
  for (const ComponentId id : plan.components.ids()) {
    ComponentPlan& own = plan.components[id];
    const auto least = [&] { return least_buffer(workload, id, own, plan.arena); };
    const Bytes planned = own.buffer;
    if (least() <= planned) continue;
    const std::vector<WeightGroup*> spare = groups_that_could_stream(workload, id, own);
    auto next = spare.begin();
    Bytes freed;
    // What starts to stream can itself need a larger buffer.
    for (own.buffer = least() * 2; freed < own.buffer - planned && next != spare.end();
         own.buffer = std::max(own.buffer, least() * 2)) {
      for (; freed < own.buffer - planned && next != spare.end(); ++next) {
        (*next)->keep = Keep::Use;
        freed += planning::bytes_of(workload, (*next)->tensors);
      }
    }
    refit.buffer_growth += own.buffer - planned;
    refit.newly_streamed += freed;
  }
  return refit;
}

}  // namespace offsim
