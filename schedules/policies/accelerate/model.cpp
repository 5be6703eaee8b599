#include <algorithm>

#include "offsim/core/text.hpp"
#include "offsim/schedules/policies/mover.hpp"
#include "offsim/schedules/policies/offload_sequence.hpp"

// accelerate's cpu_offload_with_hook, chained as enable_model_cpu_offload chains it.
namespace offsim::accelerate_model {
namespace {

bool default_final_offload(const Workload& workload) { return !workload.pipeline.empty(); }

bool offloads_finally(const Workload& workload, const Options& options) {
  return options.flag_or("final_offload", default_final_offload(workload));
}

// Whether the code is the pipeline's own enable_model_cpu_offload().
bool is_whole_pipeline(const Workload& workload, const std::vector<Assignment>& assignments) {
  return !workload.pipeline.empty() && assignments.size() == workload.components.size() &&
         std::ranges::all_of(
             assignments, [&](const Assignment& each) { return offloads_finally(workload, each.options); });
}

// Each link sends the one before it back to the host. A ControlNet is no link, and so stays to the end.
// Most pipelines list all components in the order of last use, so that a VAE that also encodes comes last.
std::vector<ComponentId> chain_of(const Workload& workload, const std::vector<Assignment>& assignments) {
  std::vector<ComponentId> chain = components_of(assignments);
  Table<ComponentId, std::ptrdiff_t> rank(workload.components.size(), 0);
  if (const auto names = accelerate::offload_sequence(workload)) {
    for (const ComponentId id : chain)
      rank[id] = std::ranges::find(*names, workload.components[id].name) - names->begin();
    std::erase_if(chain, [&](ComponentId id) { return rank[id] == std::ssize(*names); });
  } else {
    std::ptrdiff_t use = 0;
    for (const Stage& stage : workload.stages) rank[stage.component] = ++use;
  }
  std::ranges::stable_sort(chain, {}, [&](ComponentId id) { return rank[id]; });
  return chain;
}

// The hook judges a whole model by one tensor.
bool is_on_device(const Weights& weights, const Component& component) {
  return !component.tensors.empty() && on_device(weights.variable(component.tensors.front())->data);
}

Hooks hooks(const Target& target) {
  Builder& builder = target.builder;
  Weights& weights = target.weights;
  const Workload& workload = builder.workload();
  const Component& component = workload.components[target.component];

  const std::vector<ComponentId> chain = chain_of(workload, target.peers);
  const auto link = std::ranges::find(chain, target.component);
  const Component* previous =
      link == chain.begin() || link == chain.end() ? nullptr : &workload.components[*(link - 1)];
  const bool stays = link == chain.end() && accelerate::is_excluded(workload, target.component) &&
                     is_whole_pipeline(workload, target.peers);
  const bool offloads = offloads_finally(workload, target.options);
  const bool empties_cache =
      !workload.pipeline.empty() && target.component == target.peers.back().component &&
      std::any_of(target.peers.begin(), target.peers.end(),
                  [&](const Assignment& peer) { return offloads_finally(workload, peer.options); });

  // `decode` and `encode` call the hook themselves, so it fires however the pass comes in.
  const auto begin_pass = [&builder, &weights, &component, previous](const PassStart&) {
    builder.work({.hooks = 1});
    if (previous != nullptr && is_on_device(weights, *previous)) {
      weights.to_host(previous->root);
      builder.emit(op::EmptyCache{});
    }
    if (!is_on_device(weights, component)) weights.to_device(component.root);
  };
  const auto set_up = [&weights, &component, stays] {
    if (stays) weights.to_device(component.root);
  };
  // A call ends by enabling the offload anew.
  const auto end_run = [&builder, &weights, &component, offloads, empties_cache, set_up] {
    if (offloads) weights.to_host(component.root);
    if (empties_cache) builder.emit(op::EmptyCache{});
    set_up();
  };
  return {.set_up = set_up, .begin_pass = begin_pass, .end_run = end_run};
}

void settle(const Workload& workload, const std::vector<ComponentId>&, Options& options,
            std::vector<std::string>&) {
  if (offloads_finally(workload, options) == default_final_offload(workload)) options.unset("final_offload");
}

void python(const Workload& workload, const std::vector<Assignment>& assignments, PythonCode& code) {
  std::vector<std::string> finish;
  for (const Assignment& assignment : assignments) {
    if (!offloads_finally(workload, assignment.options)) continue;
    finish.push_back("    " + python_module(workload, assignment.component) + R"(.to("cpu"))");
  }
  if (is_whole_pipeline(workload, assignments)) {
    code.lines.emplace_back("pipe.enable_model_cpu_offload()");
    return;
  }

  code.imports.insert("from accelerate import cpu_offload_with_hook");
  const auto call = [&](ComponentId id) {
    return "cpu_offload_with_hook(" + python_module(workload, id) + R"(, torch.device("cuda:0"))";
  };
  const std::vector<ComponentId> chain = chain_of(workload, assignments);
  for (const ComponentId id : chain)
    code.lines.push_back("_, hook = " + call(id) + (id == chain.front() ? ")" : ", prev_module_hook=hook)"));
  for (const Assignment& each : assignments) {
    if (std::ranges::count(chain, each.component) == 0) code.lines.push_back(call(each.component) + ")");
  }
  code.imports.insert("import torch");
  if (finish.empty()) return;
  if (!workload.pipeline.empty()) finish.emplace_back("    torch.cuda.empty_cache()");
  code.lines.push_back("\n\ndef final_offload():  # call this after the run\n" + join(finish, "\n") + "\n");
}

}  // namespace
}  // namespace offsim::accelerate_model

namespace offsim {

Policy accelerate_model_policy() {
  return {
      .name = "accelerate-model",
      .help = "enable_model_cpu_offload: a component is uploaded when called, and copied back for the next",
      .options = {{.name = "final_offload",
                   .help = "Copy back what is left after the run; true for a pipeline, false for a module"}},
      .library = Library::Accelerate,
      .settle = accelerate_model::settle,
      .hooks = accelerate_model::hooks,
      .python = accelerate_model::python,
      .runtime = {"accelerate", "1.16.0", true}};
}

}  // namespace offsim
