#include <algorithm>
#include <set>
#include <utility>

#include "offsim/compare/readers.hpp"
#include "offsim/workloads/compile/compilation.hpp"

namespace offsim::gate {
namespace {

std::string own_name(std::string_view name) { return std::string(name.empty() ? "(root)" : name); }

// Recordings of different lengths stay comparable.
Metric per_pass(std::string name, Unit unit, ByName layers, std::int64_t passes, Rule rule = Rule::Exact) {
  Metric metric = summed_metric(std::move(name) + "_per_pass", unit, layers, rule);
  const auto divisor = static_cast<double>(std::max<std::int64_t>(1, passes));
  metric.value /= divisor;
  for (auto& layer : layers) layer.second /= divisor;
  metric.breakdowns.front().parts = layers;
  return metric;
}

// One component's passes, with each step under the innermost module that runs it.
struct PassTally {
  std::int64_t passes = 0;
  ByName syncs, kernels, flops, kernel_seconds;
  double peak_activations = 0;
  CallOrder order;  // of each distinct sequence of calls, one after another
  std::set<std::vector<std::string_view>> sequences;

  void add(const Workload& workload, const Pass& pass, std::int64_t calls) {
    const auto times = static_cast<double>(calls);
    std::vector<std::string> running{own_name("")};
    std::vector<std::string_view> sequence;
    std::map<std::int32_t, double> slots;
    double live = 0;
    const Overloaded count{[&](const step::Enter& enter) {
                             running.push_back(own_name(workload.modules[enter.module].name));
                             sequence.emplace_back(workload.modules[enter.module].name);
                           },
                           [&](const step::Exit&) { running.pop_back(); },
                           [&](const step::Sync&) { syncs[running.back()] += times; },
                           [&](const step::Run& run) {
                             const Kernel& kernel = workload.kernels[run.kernel];
                             kernels[running.back()] += times;
                             flops[running.back()] += times * static_cast<double>(kernel.flops);
                             if (kernel.measured)
                               kernel_seconds[running.back()] += times * to_seconds(*kernel.measured);
                           },
                           [&](const step::Allocate& allocate) {
                             live += slots[allocate.slot] = allocate.bytes.real();
                             peak_activations = std::max(peak_activations, live);
                           },
                           [&](const step::Free& free) { live -= slots[free.slot]; }};
    for (const Step& step : pass.steps) std::visit(count, step);
    if (sequences.insert(sequence).second) {
      for (const std::string_view name : sequence) order.add(own_name(name));
    }
    passes += calls;
  }
};

PassTally tally_passes(const Workload& workload, ComponentId component) {
  std::vector<PassId> distinct;
  std::map<PassId, std::int64_t> calls;
  for (const Stage& stage : workload.stages) {
    if (stage.component != component) continue;
    for (const PassId pass : stage.passes) {
      if (calls[pass]++ == 0) distinct.push_back(pass);
    }
  }
  PassTally tally;
  for (const PassId pass : distinct) tally.add(workload, workload.passes[pass], calls[pass]);
  return tally;
}

Metric component_weights(const Workload& workload, const Component& component) {
  ByName bytes;
  std::set<TensorId> counted;
  for (const ModuleId id : component.modules) {
    for (const TensorId tensor : workload.modules[id].tensors) {
      if (workload.tensors[tensor].shares.valid() || !counted.insert(tensor).second) continue;
      bytes[own_name(workload.modules[id].name)] += workload.tensors[tensor].bytes.real();
    }
  }
  return summed_metric("weight_bytes", Unit::Bytes, bytes);
}

// What a recording on a GPU adds: an offloader's copies, and the kernel time of each pass.
void add_gpu_figures(const Workload& workload, const JsonValue& file, ComponentId id, const PassTally& tally,
                     Case& added) {
  const std::vector<ModuleId>& modules = workload.components[id].modules;
  std::map<std::string, ByName> copies, bytes;
  for (const JsonValue& row : items_under(file, "transfers")) {
    if (row["component"].integer() != id.index) continue;
    const auto module = static_cast<std::size_t>(row["module"].integer(0, std::ssize(modules) - 1));
    const std::string layer = own_name(workload.modules[modules[module]].name);
    copies[row["direction"].text()][layer] += row["copies"].number();
    bytes[row["direction"].text()][layer] += row["bytes"].number();
  }
  if (tally.kernel_seconds.empty() && copies.empty()) return;
  for (const std::string direction : {"h2d", "d2h"}) {
    added.metrics.push_back(per_pass(direction + "_copies", Unit::Count, copies[direction], tally.passes));
    added.metrics.push_back(per_pass(direction + "_bytes", Unit::Bytes, bytes[direction], tally.passes));
  }
  if (tally.kernel_seconds.empty()) return;
  Metric time = per_pass("kernel_s", Unit::Seconds, tally.kernel_seconds, tally.passes, Rule::Measured);
  for (const JsonValue& row : items_under(file, "pass_times")) {
    if (row["component"].integer() == id.index) time.samples.push_back(row["kernel_ns"].number() / 1e9);
  }
  if (time.samples.empty()) time.samples = {time.value};
  added.metrics.push_back(std::move(time));
}

Case compiled_case(const CompileObservations& observed) {
  std::map<CompileEventKind, ByName> counts;
  for (const CompileEvent& event : observed.events) {
    std::string layer = event.component.empty() ? "(unknown layer)" : event.component;
    if (event.layer && !event.layer->empty()) layer += "." + *event.layer;
    counts[event.kind][layer] += static_cast<double>(event.count);
  }
  return {
      .metrics = {summed_metric("graph_breaks", Unit::Count, counts[CompileEventKind::GraphBreak]),
                  summed_metric("recompiles", Unit::Count, counts[CompileEventKind::Recompile]),
                  summed_metric("eager_fallbacks", Unit::Count, counts[CompileEventKind::EagerFallback]),
                  per_pass("host_syncs", Unit::Count, counts[CompileEventKind::HostSync], observed.passes)}};
}

}  // namespace

Snapshot recording_snapshot(const Workload& workload, const JsonValue& file) {
  Snapshot snapshot{.kind = "recording", .machine = {{"recorded_on", workload.recorded_on}}};
  snapshot.settings = workload.libraries;
  snapshot.settings.insert(workload.settings.begin(), workload.settings.end());
  for (const ComponentId id : workload.components.ids()) {
    const Component& component = workload.components[id];
    PassTally tally = tally_passes(workload, id);
    Case& added = snapshot.cases[component.name];
    added.metrics = {component_weights(workload, component),
                     per_pass("host_syncs", Unit::Count, tally.syncs, tally.passes),
                     per_pass("kernels", Unit::Count, tally.kernels, tally.passes, Rule::Noted),
                     per_pass("matmul_flops", Unit::Count, tally.flops, tally.passes, Rule::Predicted),
                     {"peak_activation_bytes", Rule::Predicted, Unit::Bytes, tally.peak_activations}};
    add_gpu_figures(workload, file, id, tally, added);
    added.call_orders[""] = std::move(tally.order);
  }
  if (const auto observed = observed_compilation(workload))
    snapshot.cases["compiled passes"] = compiled_case(*observed);
  return snapshot;
}

}  // namespace offsim::gate
