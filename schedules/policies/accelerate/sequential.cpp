#include <algorithm>
#include <utility>

#include "offsim/schedules/policies/accelerate/hooks.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/policies/offload_sequence.hpp"

// accelerate's cpu_offload, which enable_sequential_cpu_offload applies to each component.
namespace offsim::accelerate_sequential {
namespace {

// A pipeline offloads the buffers of a component whose root has parameters of its own.
bool default_offload_buffers(const Workload& workload, ComponentId component) {
  const std::vector<TensorId>& own = workload.modules[workload.components[component].root].tensors;
  return !workload.pipeline.empty() && !own.empty() &&
         workload.tensors[own.front()].kind == TensorKind::Parameter;
}

bool offloads_buffers(const Workload& workload, ComponentId component, const Options& options) {
  return options.flag_or("offload_buffers", default_offload_buffers(workload, component));
}

bool is_default(const Workload& workload, ComponentId component, const Options& options) {
  return offloads_buffers(workload, component, options) == default_offload_buffers(workload, component);
}

// Whether the code is the pipeline's own enable_sequential_cpu_offload().
bool is_whole_pipeline(const Workload& workload, const std::vector<Assignment>& assignments) {
  return !workload.pipeline.empty() && assignments.size() == workload.components.size() &&
         std::ranges::all_of(assignments, [&](const Assignment& each) {
           return is_default(workload, each.component, each.options);
         });
}

Hooks hooks(const Target& target) {
  const Workload& workload = target.builder.workload();
  if (accelerate::is_excluded(workload, target.component) && is_whole_pipeline(workload, target.peers)) {
    const ModuleId root = workload.components[target.component].root;
    return {.set_up = [&weights = target.weights, root] { weights.to_device(root); }};
  }
  const bool buffers = offloads_buffers(workload, target.component, target.options);
  accelerate::Dispatch dispatch{Table<TensorId, Place>(workload.tensors.size(), Place::Device)};
  for (const TensorId tensor : workload.components[target.component].tensors) {
    const TensorKind kind = workload.tensors[tensor].kind;
    if (kind == TensorKind::Parameter || (kind == TensorKind::Buffer && buffers))
      dispatch.homes[tensor] = Place::Pageable;
  }
  return accelerate::align_devices(target, std::move(dispatch));
}

void settle(const Workload& workload, const std::vector<ComponentId>& components, Options& options,
            std::vector<std::string>&) {
  if (std::all_of(components.begin(), components.end(),
                  [&](ComponentId component) { return is_default(workload, component, options); })) {
    options.unset("offload_buffers");
  }
}

void python(const Workload& workload, const std::vector<Assignment>& assignments, PythonCode& code) {
  if (is_whole_pipeline(workload, assignments)) {
    code.lines.emplace_back("pipe.enable_sequential_cpu_offload()");
    return;
  }
  code.imports.insert({"import torch", "from accelerate import cpu_offload"});
  for (const Assignment& each : assignments) {
    const bool buffers = offloads_buffers(workload, each.component, each.options);
    code.lines.push_back("cpu_offload(" + python_module(workload, each.component) +
                         R"(, torch.device("cuda:0"))" + (buffers ? ", offload_buffers=True)" : ")"));
  }
}

std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  for (const Assignment& each : assignments) {
    if (auto reason = why_accelerate_cannot_stream(workload, each.component)) return reason;
  }
  return std::nullopt;
}

}  // namespace
}  // namespace offsim::accelerate_sequential

namespace offsim {

Policy accelerate_sequential_policy() {
  return {
      .name = "accelerate-sequential",
      .help = "enable_sequential_cpu_offload: each module's own weights are uploaded for its forward only",
      .options = {{.name = "offload_buffers",
                   .help = "Offload buffers too; true for a pipeline's component whose root has parameters"}},
      .library = Library::Accelerate,
      .settle = accelerate_sequential::settle,
      .hooks = accelerate_sequential::hooks,
      .python = accelerate_sequential::python,
      .runtime = {"accelerate", "1.16.0", true},
      .cannot_run = accelerate_sequential::cannot_run};
}

}  // namespace offsim
