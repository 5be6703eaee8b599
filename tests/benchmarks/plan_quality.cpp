// How far the plans for the catalog's diffusion pipelines are from their lower bound, under each kind of
// limit, and how often a raised limit gives a slower plan.

#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "offsim/core/parallel.hpp"
#include "offsim/core/statistics.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/sim/sweep.hpp"
#include "offsim/workloads/load.hpp"
#include "sim/raised_limits.hpp"

namespace offsim {
namespace {

// Shares of the weights of the repeated stage.
struct Limits {
  double memory = 0;  // beyond the smallest budget
  std::optional<double> ram;
  std::optional<double> pinned;
};

// None where there is no plan, as for weights that loading converts in more RAM than there is.
std::optional<double> gap_within(const Workload& workload, Machine machine, const Limits& limits,
                                 bool with_rivals) {
  Bytes weights;
  for (const TensorId tensor :
       workload.components[workload.stages[workload.repeated_stage].component].tensors)
    weights += workload.tensors[tensor].bytes;
  const auto share = [&](double part) { return Bytes::rounded(part * weights.real()); };
  machine.ram.reset();
  machine.device_memory = Bytes(1);
  machine.device_memory = find_plan(workload, machine).needs.memory.value() + share(limits.memory);
  if (limits.ram) machine.ram = machine.system_ram + machine.process_ram + share(*limits.ram);
  if (limits.pinned) machine.pinned_limit = share(*limits.pinned);
  PlanRequest request{.live = !with_rivals};
  if (with_rivals)
    request.rivals = rivals_in(sweep_rivals(workload, machine, default_margin(machine)), machine);
  const PlanOutcome outcome = find_plan(workload, machine, request);
  if (!outcome.plan) return std::nullopt;
  return 100 * (outcome.prediction.step.real() / outcome.bound.step.real() - 1);
}

void plan_gaps(benchmark::State& state, const char* gpu, const Limits& limits, bool with_rivals) {
  const std::vector<std::string> names{"flux-dev",      "flux-kontext", "flux2-dev",  "hidream-i1",
                                       "hunyuan-video", "ltx-2",        "qwen-image", "sd15",
                                       "sdxl",          "wan-14b",      "wan22-a14b", "z-image-turbo"};
  while (state.KeepRunning()) {
    std::vector<std::optional<double>> found(names.size());
    for_each_in_parallel(names.size(), [&](std::size_t index) {
      found[index] = gap_within(load_workload(names[index]), preset(gpu), limits, with_rivals);
    });
    std::vector<double> gaps;
    for (std::size_t index = 0; index < names.size(); ++index) {
      if (found[index]) state.counters[names[index]] = gaps.emplace_back(*found[index]);
    }
    state.counters["median_pct"] = median(gaps);
    state.counters["plans"] = static_cast<double>(gaps.size());
    state.counters["within_5_pct"] =
        static_cast<double>(std::ranges::count_if(gaps, [](double gap) { return gap <= 5; }));
  }
}

// How much slower each plan is than the fastest under lower limits.
std::vector<double> losses_of(const RaisedLimits& drawn) {
  std::vector<double> losses;
  std::optional<double> fastest;
  for (const Machine& machine : drawn.machines) {
    const PlanOutcome outcome = find_plan(drawn.workload, machine);
    const double time = outcome.plan ? outcome.prediction.timing.total.real() : HUGE_VAL;
    if (fastest) losses.push_back(100 * (time / *fastest - 1));
    if (outcome.plan) fastest = std::min(time, fastest.value_or(time));
  }
  return losses;
}

void raised_limits(benchmark::State& state) {
  constexpr std::uint32_t kFirstSeed = 1000;  // the tests use others
  while (state.KeepRunning()) {
    std::vector<std::vector<double>> tables(300);
    for_each_in_parallel(tables.size(), [&](std::size_t index) {
      tables[index] = losses_of(draw_raised_limits(kFirstSeed + index, 17));
    });
    for (const double loss : std::views::join(tables)) {
      state.counters["raises"] += 1;
      state.counters["over_1_pct"] += loss > 1 ? 1 : 0;
      state.counters["worst_pct"] = std::max<double>(state.counters["worst_pct"], loss);
    }
  }
}
BENCHMARK(raised_limits)->Iterations(1)->Unit(benchmark::kSecond);

}  // namespace
}  // namespace offsim

int main(int argc, char** argv) {
  using namespace offsim;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  const std::vector<std::pair<const char*, Limits>> grid{
      {"memory_0", {0}},      {"memory_10", {0.1}},   {"memory_40", {0.4}},
      {"ram_30", {0.1, 0.3}}, {"ram_70", {0.1, 0.7}}, {"pinned_10", {.memory = 0.1, .pinned = 0.1}}};
  for (const char* gpu : {"rtx-4090", "h100"}) {
    for (const auto& [name, limits] : grid) {
      // The command also tries the other runtimes' policies, and offsim.apply does not.
      for (const bool with_rivals : {true, false}) {
        const std::string label = fmt::format("gap/{}/{}/{}", with_rivals ? "plan" : "apply", gpu, name);
        benchmark::RegisterBenchmark(label.c_str(), plan_gaps, gpu, limits, with_rivals)
            ->Iterations(1)
            ->Unit(benchmark::kSecond);
      }
    }
  }
  benchmark::RunSpecifiedBenchmarks();
}
