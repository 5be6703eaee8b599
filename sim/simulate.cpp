#include "offsim/sim/simulate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "offsim/core/error.hpp"
#include "offsim/schedules/compiled.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/varying/other_paths.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/sim/generation.hpp"
#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"
#include "offsim/workloads/recorded_on.hpp"

namespace offsim {
namespace {

std::vector<StageTime> stage_times(const Workload& workload, const Timing& timing) {
  std::vector<StageTime> stages;
  auto pass = timing.passes.begin();
  for (const Stage& stage : workload.stages) {
    const auto end = pass + std::ssize(stage.passes);
    const std::size_t index = stages.size();
    stages.push_back({stage.name, std::accumulate(pass, end, Nanoseconds()), timing.stage_peak_device[index],
                      timing.stage_peak_allocated[index], timing.stage_peak_host[index],
                      timing.stage_peak_pinned[index], stage.call});
    pass = end;
  }
  return stages;
}

Nanoseconds mean_denoising_pass(const Workload& workload, const std::vector<Nanoseconds>& passes) {
  const std::vector<std::size_t> turns = denoising_stages(workload);
  Nanoseconds sum;
  auto pass = passes.begin();
  for (std::size_t stage = 0; stage <= turns.back(); ++stage) {
    const auto end = pass + std::ssize(workload.stages[stage].passes);
    if (std::ranges::binary_search(turns, stage)) sum = std::accumulate(pass, end, sum);
    pass = end;
  }
  return Nanoseconds(sum.count() / denoising_passes(workload));
}

// What a resident time leaves open, as shares of the kernels' time. Running copies slow kernels by 1% to 3%
// on an H200, and equal passes differ too. The gain from compiling is an estimate, which is 3% to 5% off
// for three published studies.
constexpr double kEagerDoubt = 0.05;
constexpr double kCompiledDoubt = 0.1;

constexpr std::string_view kSetupName = "set-up";

std::vector<Shortfall> find_shortfalls(const Workload& workload, const Timing& timing,
                                       const Machine& machine) {
  std::vector<Shortfall> found;
  const auto check = [&](MemoryPool pool, std::optional<Bytes> limit, Bytes peak, Bytes setup_peak,
                         const std::vector<Bytes>& stage_peaks) {
    if (!limit || peak <= *limit) return;
    const auto first_to_reach = [&](Bytes level) {
      const auto first = std::ranges::find_if(stage_peaks, [&](Bytes each) { return each >= level; });
      const bool in_setup = setup_peak >= level || first == stage_peaks.end();
      return in_setup ? std::string(kSetupName) : workload.stages[first - stage_peaks.begin()].name;
    };
    found.push_back({pool, first_to_reach(*limit + Bytes(1)), *limit, peak - *limit, peak - *limit,
                     first_to_reach(peak)});
  };
  check(MemoryPool::Device, machine.device_memory, timing.peak_device, timing.setup_peak_device,
        timing.stage_peak_device);
  if (!found.empty() && timing.out_of_memory) {
    // An earlier stage may pass the limit only with cached blocks, which a full device gives up.
    Shortfall& device = found.front();
    const OutOfMemory& failure = *timing.out_of_memory;
    device.stage = failure.stage ? workload.stages[*failure.stage].name : kSetupName;
    const Bytes live = machine.context + timing.peak_allocated;
    device.at_least = std::min(device.over, std::max(failure.missing, live - device.limit));
  }
  const RamBudget budget = ram_budget(machine);
  check(MemoryPool::Ram, budget.process, timing.peak_host, timing.setup_peak_host, timing.stage_peak_host);
  if (!found.empty() && found.back().pool == MemoryPool::Ram) {  // the user thinks in installed RAM
    Shortfall& ram = found.back();
    ram.limit = *machine.ram;
    ram.over = ram.at_least = machine.system_ram + timing.peak_host - ram.limit;
  }
  check(MemoryPool::Pinned, budget.pinned, timing.peak_pinned, timing.setup_peak_pinned,
        timing.stage_peak_pinned);
  return found;
}

void add_memory_notes(Prediction& prediction, const Program& program, const Machine& machine) {
  const Timing& timing = prediction.timing;
  std::vector<std::string>& notes = prediction.notes;
  if (timing.peak_deferred > timing.peak_allocated) {
    notes.emplace_back(
        "with record_stream, freed weights pile up while the host runs ahead; PyTorch reclaims them when "
        "memory runs out, so such a schedule may fit a smaller --memory than its device peak");
  }
  if (machine.device_memory && program.loading_device > Bytes(0) &&
      machine.context + program.loading_device > *machine.device_memory) {
    notes.push_back(fmt::format(
        "from_pretrained puts bitsandbytes' weights on the device, {} in all, before anything is offloaded",
        format_bytes(program.loading_device)));
  }
  const auto is_ram = [](const Shortfall& each) { return each.pool == MemoryPool::Ram; };
  if (std::ranges::any_of(prediction.shortfalls, is_ram)) {
    if (machine.system_ram == Bytes(0)) return;
    notes.push_back(
        fmt::format("the system keeps {} of the RAM, and the host peak includes the process's own {}",
                    format_bytes(machine.system_ram), format_bytes(machine.process_ram)));
  } else if (timing.mapped_reads > Bytes(0) && machine.page_cache != PageCache::Cold) {
    notes.push_back(fmt::format(
        "the RAM cannot cache the whole checkpoint, so {} of it is read from the disk during the run",
        format_bytes(timing.mapped_reads)));
  }
}

void widen_ranges(Prediction& prediction, const Workload& workload, const Program& program,
                  const Timing& extreme) {
  prediction.low = std::min(prediction.low, extreme.total);
  prediction.high = std::max(prediction.high, extreme.total);
  if (!prediction.generation) return;
  Generation& generation = *prediction.generation;
  const double rate = generation_of(workload, program, extreme).tokens_per_s;
  generation.least_tokens_per_s = std::min(generation.least_tokens_per_s, rate);
  generation.most_tokens_per_s = std::max(generation.most_tokens_per_s, rate);
}

}  // namespace

std::string_view name_of(MemoryPool pool) {
  return pool == MemoryPool::Device ? "device" : pool == MemoryPool::Ram ? "ram" : "pinned";
}

bool fits(const Timing& timing, const Machine& machine) {
  const RamBudget budget = ram_budget(machine);
  return timing.fits_device && (!budget.process || timing.peak_host <= *budget.process) &&
         (!budget.pinned || timing.peak_pinned <= *budget.pinned);
}

Nanoseconds steady_step(const Workload& workload, const std::vector<Nanoseconds>& passes) {
  constexpr std::ptrdiff_t kLongestCycle = 64;  // in periods of the workload
  // One turn is a single hit or miss of a step cache.
  if (is_decided_at_run_time(workload) && takes_turns(workload)) return mean_denoising_pass(workload, passes);
  auto end = passes.begin();
  for (std::size_t stage = 0; stage <= workload.repeated_stage; ++stage) {
    end += std::ssize(workload.stages[stage].passes);
  }
  const auto period = static_cast<std::ptrdiff_t>(workload.period);
  std::ptrdiff_t count = std::ssize(workload.stages[workload.repeated_stage].passes);
  // Each step of a decoding attends to more than the one before, so none stands for the others.
  if (workload.decoder) return Nanoseconds(std::accumulate(end - count, end, Nanoseconds()).count() / count);
  // The last pass prefetches for no successor and may clean up, so leave it out if that still
  // leaves two passes to warm up in.
  if (count >= period + 3) {
    --end;
    --count;
  }
  const auto mean_of_last = [&](std::ptrdiff_t length) {
    return Nanoseconds(std::accumulate(end - length, end, Nanoseconds()).count() / length);
  };
  // Equal passes can still take turns at being slow, as when two streams share an engine.
  const std::ptrdiff_t later_half = std::max(period, count / 2 / period * period);
  for (std::ptrdiff_t cycle = period; 2 * cycle < count && cycle <= kLongestCycle * period; cycle += period) {
    const std::ptrdiff_t length = std::max(2 * cycle, later_half);
    if (std::equal(end - length + cycle, end, end - length)) return mean_of_last(cycle);
  }
  return mean_of_last(later_half);
}

std::optional<Nanoseconds> mean_later_call(const Prediction& prediction) {
  const std::vector<Nanoseconds>& calls = prediction.calls;
  if (calls.size() < 2) return std::nullopt;
  return Nanoseconds(std::accumulate(calls.begin() + 1, calls.end(), Nanoseconds()).count() /
                     (std::ssize(calls) - 1));
}

Prediction summarize(const Workload& workload, const Program& program, const Machine& machine,
                     Timeline* timeline) {
  return summarize(workload, program, machine, run_engine(workload, program, machine, timeline));
}

Prediction summarize(const Workload& workload, const Program& program, const Machine& machine,
                     Timing as_timed) {
  const Machine as_run = program.native ? as_native(machine, program.in_pytorch) : machine;
  Prediction prediction{.schedule = program.schedule,
                        .notes = program.notes,
                        .timing = std::move(as_timed),
                        .hazards = find_hazards_on_any_path(workload, program),
                        .counts = count_all_passes(program),
                        .policy = program.policy,
                        .looked_ahead = program.looked_ahead,
                        .context = as_run.context};
  const Timing& timing = prediction.timing;
  prediction.step = steady_step(workload, without_compile_time(workload, program, timing.passes));
  prediction.stages = stage_times(workload, timing);
  for (const StageTime& stage : prediction.stages) {
    prediction.calls.resize(stage.call + 1);
    prediction.calls.back() += stage.time;
  }
  prediction.fits = fits(timing, machine);
  prediction.shortfalls = find_shortfalls(workload, timing, as_run);
  prediction.fit_is_known =
      !prediction.fits || !machine.device_memory || workload.recorded_on != kRecordedInTrace;
  add_memory_notes(prediction, program, as_run);
  prediction.expert_hit_rate = expert_hit_rate_of(workload, program);
  if (workload.decoder) prediction.generation = generation_of(workload, program, timing);
  prediction.low = prediction.high = timing.total;
  if (!has_range(machine)) return prediction;
  for (const Outlook outlook : {Outlook::Fast, Outlook::Slow}) {
    Machine extreme = at_extreme(machine, outlook);
    if (!timing.fits_device) extreme.device_memory.reset();
    widen_ranges(prediction, workload, program, run_engine(workload, program, extreme));
  }
  return prediction;
}

Prediction simulate(const Workload& workload, const Program& program, const Machine& machine,
                    Timeline* timeline) {
  Prediction prediction = summarize(workload, program, machine, timeline);
  prediction.passes = count_operations(program).passes;
  return prediction;
}

void match_resident_time(Machine& machine, const Workload& given, Nanoseconds target) {
  const Workload& workload = eager_workload(given);  // the user measured the eager run
  const Program program = lower(workload, "resident");
  Machine trial = machine;
  trial.device_memory.reset();
  const auto run_at = [&](double scale) {
    trial.compute_scale.value = scale;
    return run_engine(workload, program, trial);
  };
  // The setting between `low` and `high` at which the run takes the target.
  const auto solve = [&](double low, double high, const auto& total_at) {
    constexpr double kPrecision = 1e-6;
    while (high - low > kPrecision * high) {
      const double middle = (low + high) / 2;
      if (total_at(middle) < target) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return high;
  };
  const Nanoseconds compute = run_at(1).split.compute;
  if (compute == Nanoseconds(0)) throw InputError("--resident-time: the workload has no compute to scale");

  // A run that beats a typical host's launches had a faster host, which is then what the time measures.
  Figure& launch = trial.launch_cost;
  const double typical_launch = launch.value;
  const auto total_with_launch = [&](double seconds) {
    launch.value = seconds;
    return run_at(1).total;
  };
  const bool had_faster_host = target <= run_at(0).total;
  double scale = 1;
  if (had_faster_host && total_with_launch(launch.fast) < target) {
    launch.value = solve(launch.fast, typical_launch, total_with_launch);
  } else {
    const Nanoseconds host_alone = run_at(0).total;
    if (target <= host_alone) {
      throw InputError(fmt::format(
          "--resident-time is {}, but launching the kernels alone takes at least {} on {}; give the time of "
          "the whole run",
          format_duration(target), format_duration(host_alone), machine.name));
    }
    // The total lies between the compute time and that plus the host's, which brackets the scale.
    scale = solve((target - host_alone).real() / compute.real(), target.real() / compute.real(),
                  [&](double each) { return run_at(each).total; });
  }
  if (had_faster_host)
    machine.launch_cost = {launch.value, launch.value, launch.fast, Basis::Given, "--resident-time"};
  const double doubt = !has_range(machine) ? 0 : &workload == &given ? kEagerDoubt : kCompiledDoubt;
  machine.compute_scale = {scale, scale * (1 + doubt), scale * (1 - doubt), Basis::Given, "--resident-time"};
  // The measurement settles what these figures left uncertain.
  for (Figure* figure :
       {&machine.matmul_rate, &machine.attention_rate, &machine.convolution_rate, &machine.fp32_rate,
        &machine.memory_rate, &machine.strided_rate, &machine.kernel_latency}) {
    figure->slow = figure->fast = figure->value;
  }
}

}  // namespace offsim
