#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "offsim/compare/rank_test.hpp"
#include "offsim/compare/readers.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/analysis/step_times.hpp"
#include "offsim/profiler/complete.hpp"
#include "offsim/profiler/measured_run.hpp"
#include "offsim/profiler/summary.hpp"

namespace offsim::gate {
namespace {

using recorded::RangeRole;

// Steps are numbered, and a profiler need not start at the same one each time.
std::string run_layer(const Timeline& run, recorded::RangeId id) {
  if (!id.valid() || run.ranges[id].role == RangeRole::Step) return "(no layer)";
  return run.names[run.ranges[id].name];
}

bool is_host_wait(const recorded::Sync& sync) {
  return sync.kind != recorded::SyncKind::StreamWaitsForEvent && sync.kind != recorded::SyncKind::Query;
}

void add_run_counts(const Timeline& run, Case& added) {
  std::map<std::string, ByName> counts;
  for (const recorded::Kernel& kernel : run.kernels) ++counts["kernels"][run_layer(run, kernel.layer)];
  for (const recorded::Copy& copy : run.copies) {
    const bool is_upload = copy.direction == recorded::Direction::HostToDevice;
    if (!is_upload && copy.direction != recorded::Direction::DeviceToHost) continue;
    const std::string layer = run_layer(run, copy.layer);
    counts[is_upload ? "h2d_copies" : "d2h_copies"][layer] += static_cast<double>(copy.count);
    counts[is_upload ? "h2d_bytes" : "d2h_bytes"][layer] += copy.bytes.real();
  }
  for (const recorded::Sync& sync : run.syncs) {
    const recorded::RangeId layer = sync.call.valid() ? run.calls[sync.call].layer : recorded::RangeId();
    if (is_host_wait(sync)) ++counts["host_syncs"][run_layer(run, layer)];
  }
  for (const std::string name : {"h2d_bytes", "d2h_bytes", "h2d_copies", "d2h_copies"})
    added.metrics.push_back(
        summed_metric(name, name.ends_with("bytes") ? Unit::Bytes : Unit::Count, counts[name]));
  // A simulated run holds only the waits that took time, which are no count of its syncs.
  if (!run.is_simulated())
    added.metrics.push_back(summed_metric("host_syncs", Unit::Count, counts["host_syncs"]));
  added.metrics.push_back(summed_metric("kernels", Unit::Count, counts["kernels"], Rule::Noted));
}

Metric run_time(const Timeline& run, std::string name, const std::vector<double>& samples) {
  return {std::move(name), run.is_simulated() ? Rule::Predicted : Rule::Measured, Unit::Seconds,
          median(samples), samples};
}

Breakdown kernel_time_by_layer(const Timeline& run, double steps) {
  ByName layers;
  for (const recorded::Kernel& kernel : run.kernels)
    layers[run_layer(run, kernel.layer)] += to_seconds(kernel.end - kernel.start) / steps;
  return {"kernels of", layers};
}

// A simulation names a step "vae pass 1", and a replay "pass 1: vae". Steps of different stages are no
// samples of one time.
std::string stage_of_step(const std::string& name) {
  if (const std::size_t colon = name.find(": "); name.starts_with("pass ") && colon != std::string::npos)
    return name.substr(colon + 2);
  const std::size_t mark = name.rfind(" pass ");
  return mark == std::string::npos ? "" : name.substr(0, mark);
}

// Each step is a sample. Their median is blind to a few slow steps and to the time between steps, so the
// whole run is judged too.
void add_run_times(const Timeline& run, Case& added) {
  const auto steps = std::ranges::count(run.ranges, RangeRole::Step, &recorded::Range::role);
  const double count = std::max(1.0, static_cast<double>(steps));
  const Breakdown layers = kernel_time_by_layer(run, count);
  std::map<std::string, std::vector<double>> stages;
  for (const recorded::StepTime& step : recorded::time_steps(run))
    stages[stage_of_step(run.names[run.ranges[step.range].name])].push_back(to_seconds(step.time));
  for (const auto& [stage, samples] : stages) {
    added.metrics.push_back(run_time(run, stages.size() == 1 ? "step_s" : "step_s of " + stage, samples));
    if (stages.size() == 1) added.metrics.back().breakdowns = {layers};
  }
  if (!run.has_gpu_work()) return;
  const double span = to_seconds(recorded::summarize(run).span);
  added.metrics.push_back(run_time(run, steps == 0 ? "span_s" : "span_s_per_step", {span / count}));
  added.metrics.back().breakdowns = {layers};
}

// Only that of the thread with most layers, since how threads interleave is chance.
CallOrder run_call_order(const Timeline& run) {
  std::map<recorded::ThreadId, CallOrder> orders;
  for (const recorded::Range& range : run.ranges) {
    const bool is_layer = range.role == RangeRole::Module || range.role == RangeRole::Annotation;
    if (is_layer && range.kind == recorded::RangeKind::Nested && !range.domain.valid())
      orders[range.thread].add(run.names[range.name]);
  }
  const auto longest =
      std::ranges::max_element(orders, {}, [](const auto& each) { return each.second.calls().size(); });
  return longest == orders.end() ? CallOrder() : std::move(longest->second);
}

}  // namespace

void add_run_failures(bool is_complete, std::int64_t exit_status, Case& added) {
  if (!is_complete) added.failures["complete"] = "the run is incomplete, so its figures may be too low";
  if (exit_status != 0)
    added.failures["exit_status"] = fmt::format("the recorded program failed with status {}", exit_status);
}

Snapshot run_snapshot(Timeline loaded) {
  Timeline run = recorded::measured_run(std::move(loaded));
  if (!run.is_simulated()) recorded::add_syncs_of_exported_waits(run);
  Snapshot snapshot{.kind = "recorded run"};
  std::vector<std::string> gpus;
  gpus.reserve(run.gpus.size());
  for (const recorded::Gpu& gpu : run.gpus) gpus.push_back(gpu.name);
  if (!gpus.empty()) snapshot.machine["gpus"] = join(gpus, ", ");
  snapshot.settings["steps"] =
      std::to_string(std::ranges::count(run.ranges, RangeRole::Step, &recorded::Range::role));
  Case& only = snapshot.cases[""];
  add_run_failures(run.is_complete(), run.exit_status.value_or(0), only);
  if (run.has_gpu_work()) add_run_counts(run, only);  // a trace that missed the GPU has not counted zero
  add_run_times(run, only);
  only.call_orders[""] = run_call_order(run);
  return snapshot;
}

}  // namespace offsim::gate
