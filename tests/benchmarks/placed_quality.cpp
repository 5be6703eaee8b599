// How far plans for the catalog's language models are from their lower bound.

#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <optional>
#include <string>
#include <vector>

#include "offsim/api/load.hpp"
#include "offsim/sim/plan/generation_bound.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim {
namespace {

// Shares of the model's weights, beside what the system and the process take.
struct Limits {
  double device = 0;
  std::optional<double> ram;
  std::optional<double> pinned;
};

const std::vector<Limits> kLimits{{0.25},
                                  {0.5},
                                  {0.9},
                                  {.device = 0.5, .pinned = 0.1},
                                  {.device = 0.5, .pinned = 0},
                                  {.device = 0.5, .ram = 0.6},
                                  {.device = 0.5, .ram = 0.3}};

Machine limited_desktop(const Workload& workload, const Limits& limits) {
  const auto share = [&](double part) { return Bytes::rounded(totals(workload).weight_bytes.real() * part); };
  Machine machine = preset("rtx-4090");
  machine.device_memory = machine.native_context + default_margin(machine) + share(limits.device);
  machine.ram.reset();
  machine.pinnable_share = 1;
  if (limits.ram) machine.ram = machine.system_ram + machine.native_process_ram + share(*limits.ram);
  if (limits.pinned) machine.pinned_limit = share(*limits.pinned);
  return machine;
}

void placed_gap(benchmark::State& state, const WorkloadRequest& request, const Limits& limits) {
  Context context;
  const Workload workload = load(request, context);
  const Machine machine = limited_desktop(workload, limits);
  while (state.KeepRunning()) {
    const PlanOutcome outcome = find_plan(workload, machine);
    if (!outcome.plan) return state.SkipWithError("no plan fits");
    state.counters["total_s"] = to_seconds(outcome.prediction.timing.total);
    state.counters["step_s"] = to_seconds(outcome.prediction.step);
    state.counters["bound_s"] = to_seconds(outcome.bound.step);
    state.counters["gap_pct"] = 100 * (outcome.prediction.step.real() / outcome.bound.step.real() - 1);
    if (!workload.mixture) continue;
    const Nanoseconds unforeseen = step_without_foresight(workload, within_margin(machine, outcome.margin));
    state.counters["no_foresight_pct"] = 100 * (outcome.prediction.step.real() / unforeseen.real() - 1);
  }
}

void add_placed_gaps(const std::string& model, const std::optional<std::string>& weights) {
  const WorkloadRequest request{
      .source = model, .shape = {{"tokens", "512"}}, .weights = weights, .steps = 128};
  for (const Limits& limits : kLimits) {
    std::string name = fmt::format("gap/{}/{}/device={}", model, weights.value_or("stock"), limits.device);
    if (limits.ram) name += fmt::format("/ram={}", *limits.ram);
    if (limits.pinned) name += fmt::format("/pinned={}", *limits.pinned);
    benchmark::RegisterBenchmark(name.c_str(), placed_gap, request, limits)
        ->Iterations(1)
        ->MeasureProcessCPUTime()
        ->Unit(benchmark::kMillisecond);
  }
}

}  // namespace
}  // namespace offsim

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  offsim::add_placed_gaps("llama-3-8b", std::nullopt);
  for (const char* model : {"llama-3-8b", "llama-3.1-70b", "mixtral-8x7b", "qwen3-30b-a3b", "gpt-oss-20b"})
    offsim::add_placed_gaps(model, "q4_k_m");
  benchmark::RunSpecifiedBenchmarks();
}
