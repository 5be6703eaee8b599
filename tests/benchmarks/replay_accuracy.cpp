// How far the simulator's prediction is from a replay on the host, from copy-bound to compute-bound.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <vector>

#include "offsim/core/statistics.hpp"
#include "offsim/replay/host/host_backend.hpp"
#include "offsim/replay/replay.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {
namespace {

struct Case {
  const char* gpu;
  const char* link;
  const char* schedule;
};

constexpr std::array kCases{
    Case{"rtx-4090", "12GB/s", "prefetch"},
    Case{"rtx-4090", "24GB/s", "accelerate-sequential"},
    Case{"rtx-4090", "24GB/s", "diffusers:offload_type=block_level,num_blocks_per_group=4"},
    Case{"rtx-4090", "24GB/s", "diffusers:offload_type=block_level,num_blocks_per_group=1,use_stream=true"},
    Case{"rtx-4090", "24GB/s", "diffusers:offload_type=leaf_level,use_stream=true"},
    Case{"rtx-4090", "24GB/s", "diffusers:offload_type=leaf_level,use_stream=true,record_stream=true"},
    Case{"rtx-4090", "24GB/s", "prefetch:depth=0"},
    Case{"rtx-4090", "24GB/s", "prefetch:group=2,depth=2,streams=2,wrap=true"},
    Case{"rtx-4090", "24GB/s", "prefetch:resident=30,flat=true"},
    Case{"rtx-3060", "24GB/s", "diffusers:offload_type=leaf_level,use_stream=true,low_cpu_mem_usage=true"},
    Case{"rtx-3060", "24GB/s", "prefetch:wait=host"},
    Case{"rtx-4090", "24GB/s", "resident"},
};

void replay_accuracy(benchmark::State& state, const Case& tried, std::vector<double>& errors) {
  Workload workload = load_workload("flux-dev/transformer");
  set_steps(workload, 3);
  Machine machine = preset(tried.gpu);
  set_link(machine, tried.link);
  const auto backend = make_host_backend();
  Replayer replayer(*backend, workload, machine, 0.002);
  const Program program = lower(workload, tried.schedule);

  while (state.KeepRunning()) {
    const Replay replay = replayer.replay(program, {.time_groups = false});
    if (!replay.outputs_match) return state.SkipWithError("the output differs from the resident run's");
    const Timing& predicted = replay.prediction.timing;
    const double error = 100 * relative_error({predicted.total, replay.measured});
    errors.push_back(std::abs(error));
    state.SetIterationTime(to_seconds(replay.measured));
    state.counters["predicted_s"] = to_seconds(predicted.total);
    state.counters["error_pct"] = error;
    state.counters["compute_pct"] = 100 * predicted.split.compute.real() / predicted.total.real();
  }
}

void summary(benchmark::State& state, std::vector<double> errors) {
  while (state.KeepRunning()) {
  }
  if (errors.empty()) return state.SkipWithError("no replay ran before the summary");
  std::sort(errors.begin(), errors.end());
  state.counters["replays"] = static_cast<double>(errors.size());
  state.counters["median_error_pct"] = offsim::median(errors);
  state.counters["worst_error_pct"] = errors.back();
}

}  // namespace
}  // namespace offsim

int main(int argc, char** argv) {
  using namespace offsim;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  std::vector<double> errors;
  for (const Case& tried : kCases) {
    const std::string name = std::string(tried.gpu) + " " + tried.link + " " + tried.schedule;
    benchmark::RegisterBenchmark(name.c_str(),
                                 [&](benchmark::State& state) { replay_accuracy(state, tried, errors); })
        ->Iterations(1)
        ->UseManualTime()
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RegisterBenchmark("summary", [&](benchmark::State& state) {
    summary(state, errors);
  })->Iterations(1);
  benchmark::RunSpecifiedBenchmarks();
}
