// The engine beside other simulators on one schedule, and the cost of sweeps and plans in their terms.
#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "offsim/api/load.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/engine/engine.hpp"
#include "offsim/sim/plan/generation_bound.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/sim/sweep.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/machines/ram_rate.hpp"
#include "peers/peers.hpp"

namespace offsim {
namespace {

// The peers' schedule as a Program. On its link a byte takes a nanosecond.
class PeerProgram {
 public:
  explicit PeerProgram(const peers::Schedule& schedule)
      : layers_(schedule.layers), work_(2 * static_cast<std::size_t>(layers_)) {
    machine_.pinned_upload_rate.value = 1e9;
    machine_.copy_call_cost.value = peers::kCopyCall * 1e-9;
    machine_.launch_cost.value = peers::kKernelCall * 1e-9;
    machine_.event_cost.value = peers::kEventCall * 1e-9;
    program_.streams = {"compute", "copy"};
    program_.event_count = 2 * layers_;
    for (int layer = 0; layer < layers_; ++layer) {
      for (const peers::Ns time : schedule.copies[layer]) {
        const BufferId from = allocate(Place::PinnedPacked, Bytes(time));
        work_[ready(layer).index].emplace_back(
            op::Copy{from, allocate(Place::Device, Bytes(time)), kCopyStream, false});
      }
      for (const peers::Ns time : schedule.kernels[layer]) {
        work_[done(layer).index].emplace_back(
            op::Launch{workload_.kernels.add({.measured = Nanoseconds(time)})});
      }
    }
    workload_.stages.emplace_back();
    program_.stages = {
        {{add_step(true, false)}, {add_step(false, false), schedule.steps - 2}, {add_step(false, true)}}};
  }

  [[nodiscard]] peers::Ns run(ShortCuts short_cuts) const {
    return run_engine(workload_, program_, machine_, short_cuts).total.count();
  }

 private:
  static constexpr StreamId kCopyStream{1};

  [[nodiscard]] EventId ready(int layer) const { return EventId((layer + layers_) % layers_); }
  [[nodiscard]] EventId done(int layer) const { return EventId(layers_ + ready(layer).index); }

  BufferId allocate(Place place, Bytes bytes) {
    const BufferId buffer = program_.buffers.add({.place = place, .bytes = bytes});
    program_.setup.ops.emplace_back(op::Allocate{buffer});
    return buffer;
  }

  BodyId add_step(bool first, bool last) {
    std::vector<Op> ops;
    const auto issue = [&](StreamId stream, EventId after, EventId signal) {
      if (after.valid()) ops.emplace_back(op::StreamWait{stream, after});
      ops.insert(ops.end(), work_[signal.index].begin(), work_[signal.index].end());
      ops.emplace_back(op::RecordEvent{signal, stream});
    };
    if (first) issue(kCopyStream, {}, ready(0));
    for (int layer = 0; layer < layers_; ++layer) {
      if (!last || layer + 1 < layers_)
        issue(kCopyStream, first && layer == 0 ? EventId() : done(layer - 1), ready(layer + 1));
      issue(kComputeStream, ready(layer), done(layer));
    }
    ops.emplace_back(op::HostWaitEvent{done(-1)});
    return program_.bodies.add({ops});
  }

  int layers_;
  std::vector<std::vector<Op>> work_;  // by the event that follows it
  Workload workload_;
  Program program_;
  Machine machine_;
};

Workload with_steps(Workload workload, std::int64_t steps) {
  set_steps(workload, steps);
  return workload;
}

Workload table_of(int layers) {
  std::string csv = "name,bytes,compute_ms\nembed,1MB,0.1\n";
  for (int layer = 0; layer < layers; ++layer) {
    csv += fmt::format("blocks.{},{}KB,{}\n", layer, 4000 + layer * 7919 % 9973, 0.1 * (1 + layer % 7));
  }
  return with_steps(parse_layer_table(csv, "layers.csv"), 50);
}

double heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

void add(const std::string& name, const std::function<void(benchmark::State&)>& once) {
  benchmark::RegisterBenchmark(name.c_str(),
                               [once](benchmark::State& state) {
                                 while (state.KeepRunning()) once(state);
                               })
      ->Unit(benchmark::kMillisecond)
      ->UseRealTime()
      ->MeasureProcessCPUTime();
}

void add_simulators() {
  static const peers::Schedule schedule;
  static const PeerProgram program(schedule);
  const auto add_simulator = [](const std::string& name, const std::function<peers::Ns()>& run) {
    add(name, [run, makespan = peers::run_recurrence(schedule)](benchmark::State& state) {
      if (run() != makespan) state.SkipWithError("the makespan differs from the recurrence's");
    });
  };
  add_simulator("offsim", [] { return program.run({.skip_steady = false}); });
  add_simulator("offsim_events", [] { return program.run({.direct_device = false, .skip_steady = false}); });
  add_simulator("recurrence", [] { return peers::run_recurrence(schedule); });
  add_simulator("heap", [] { return peers::run_on_heap(schedule); });
#ifdef OFFSIM_SIMGRID
  add_simulator("simgrid", [] { return peers::run_on_simgrid(schedule); });
#endif
}

// As the command does, with the sweep that finds its rivals.
void plan_with_rivals(benchmark::State& state, const Workload& workload, const Machine& machine) {
  const Sweep rivals = sweep_rivals(workload, machine, default_margin(machine));
  if (!find_plan(workload, machine, {.rivals = rivals_in(rivals, machine)}).plan)
    state.SkipWithError("there is no plan");
}

// A tensor for each row, on a device that holds two fifths of them.
void add_long_tables() {
  for (const int tensors : {4000, 40'000}) {
    const Workload table = table_of(tensors);
    Machine machine = preset("rtx-4090");
    machine.ram.reset();
    machine.device_memory = machine.context + Bytes::rounded(0.4 * totals(table).weight_bytes.real());
    add(fmt::format("plan_{}_tensors", tensors),
        [=](benchmark::State& state) { plan_with_rivals(state, table, machine); });
    add(fmt::format("sweep_{}_tensors", tensors),
        [=](benchmark::State&) { sweep_with_plan(table, machine); });
  }
}

void add_commands() {
  static const Machine gpu = preset("rtx-4090");
  static const Workload flux = load_workload("flux-dev");
  static Machine small = gpu;
  small.device_memory = kGiB * 12;
  add("flux_sweep", [](benchmark::State&) { sweep_with_plan(flux, small); });
  add("flux_plan", [](benchmark::State& state) { plan_with_rivals(state, flux, small); });
  add("flux_frontier", [](benchmark::State&) { find_frontier(flux, gpu, default_margin(gpu), 9); });
  for (const int steps : {100, 10'000}) {
    add(fmt::format("flux_sweep_{}_steps", steps),
        [workload = with_steps(flux, steps)](benchmark::State&) { sweep_with_plan(workload, small); });
  }
  for (const int layers : {1000, 10'000}) {
    add(fmt::format("simulate_{}_layers", layers), [workload = table_of(layers)](benchmark::State& state) {
      const double before = heap_bytes();
      const Program program = lower(workload, "diffusers:offload_type=leaf_level,use_stream=true");
      const Prediction prediction = simulate(workload, program, gpu);
      state.counters["heap_bytes"] = heap_bytes() - before;
    });
  }
}

// These include the loading, which draws the routing and grows the cache.
void add_language_models() {
  const auto load_model = [](const WorkloadRequest& request) {
    Context context;
    return load(request, context);
  };
  static Machine desktop = preset("rtx-4070");
  set_ram_rate(desktop, parse_ram_rate("ddr5-6000x2", "the RAM"));
  add("qwen_sweep", [=](benchmark::State&) {
    const Workload qwen = load_model(
        {.source = "qwen3-30b-a3b", .shape = {{"tokens", "8192"}}, .weights = "q4_k_m", .steps = 512});
    sweep_with_plan(qwen, desktop);
    generation_bound(qwen, desktop);
  });
  for (const int steps : {1000, 100'000}) {
    add(fmt::format("llama_{}_tokens", steps), [=](benchmark::State&) {
      const Workload llama = load_model({.source = "llama-3-8b", .steps = steps});
      simulate(llama, lower(llama, "resident"), preset("h100"));
    });
  }
}

// Prints the ratios that docs/appendix/performance.md gives, from each benchmark's fastest repetition.
class RatioReporter : public benchmark::ConsoleReporter {
 public:
  RatioReporter() : ConsoleReporter(OO_None) {}

  void ReportRuns(const std::vector<Run>& runs) override {
    ConsoleReporter::ReportRuns(runs);
    for (const Run& run : runs) {
      if (run.run_type != Run::RT_Iteration || run.real_accumulated_time == 0) continue;
      keep_least(run.run_name.function_name, run.GetAdjustedRealTime());
      keep_least(run.run_name.function_name + " cpu", run.GetAdjustedCPUTime());
      for (const auto& counter : run.counters)
        keep_least(run.run_name.function_name + " " + counter.first, counter.second);
    }
  }

  void Finalize() override {
    GetOutputStream() << fmt::format("\n{:<68} {:>8} {:>8}  {}\n", "Ratio", "Time", "CPU", "Target");
    print("simgrid", "offsim", "at least 100");
    print("heap", "offsim", "at least 3");
    print("heap", "recurrence", "the limit");
    print("offsim", "recurrence", "below 8");
    print("flux_sweep", "simgrid", "below 1");
    print("flux_plan", "simgrid", "below 5");
    print("flux_frontier", "simgrid", "none");
    print("flux_sweep_10000_steps", "flux_sweep_100_steps", "at most 2");
    print("qwen_sweep", "simgrid", "at most 15");
    print("llama_100000_tokens", "llama_1000_tokens", "at most 3");
    print("plan_40000_tensors", "plan_4000_tensors", "at most 12");
    print("plan_40000_tensors", "flux_plan", "at most 10");
    print("sweep_40000_tensors", "sweep_4000_tensors", "at most 12");
    print("sweep_40000_tensors", "flux_sweep", "at most 10");
    print("simulate_10000_layers", "simulate_1000_layers", "at most 12");
    print("simulate_10000_layers heap_bytes", "simulate_1000_layers heap_bytes", "about 10");
  }

 private:
  void keep_least(const std::string& name, double value) {
    double& least = least_.try_emplace(name, value).first->second;
    least = std::min(least, value);
  }
  void print(const std::string& top, const std::string& bottom, const char* target) {
    const auto ratio = [&](const std::string& suffix) {
      const bool ran = least_.contains(top + suffix) && least_.contains(bottom + suffix);
      return ran ? fmt::format("{:.2f}", least_[top + suffix] / least_[bottom + suffix]) : "-";
    };
    GetOutputStream() << fmt::format("{:<68} {:>8} {:>8}  {}\n", top + " / " + bottom, ratio(""),
                                     ratio(" cpu"), target);
  }

  std::map<std::string, double> least_;
};

}  // namespace
}  // namespace offsim

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  offsim::add_simulators();
  offsim::add_commands();
  offsim::add_long_tables();
  offsim::add_language_models();
  offsim::RatioReporter reporter;
  benchmark::RunSpecifiedBenchmarks(&reporter);
}
