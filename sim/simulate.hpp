#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/core/timeline.hpp"
#include "offsim/schedules/counts.hpp"
#include "offsim/schedules/hazards.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim {

// Each instant counts towards the first of these that is going on, so they add up to the total.
struct TimeSplit {
  Nanoseconds compute;
  Nanoseconds cpu_compute;
  Nanoseconds exposed_upload;
  Nanoseconds copy_back;
  Nanoseconds pinning;
  Nanoseconds disk;
  Nanoseconds host_overhead;
  bool operator==(const TimeSplit&) const = default;
};

// The first allocation that the device could not serve, even with its cache emptied.
struct OutOfMemory {
  std::optional<std::size_t> stage;  // none: the set-up
  Bytes missing;
  bool operator==(const OutOfMemory&) const = default;
};

// What the event engine finds. The set-up is outside every time but `setup`.
struct Timing {
  Nanoseconds setup;
  Nanoseconds total;
  // A pass ends when the host has issued it and the compute stream has run it. The last pass also
  // waits for the copy streams, so the passes add up to the total.
  std::vector<Nanoseconds> passes;
  TimeSplit split;
  Nanoseconds copy_time;         // while any copy runs
  Nanoseconds hidden_copy_time;  // while a kernel runs too
  bool fits_device = true;
  Bytes peak_device;     // the context and all that the allocator holds
  Bytes peak_allocated;  // live buffers, as torch.cuda.max_memory_allocated counts them
  Bytes peak_deferred;   // freed, but held back by record_stream
  Bytes end_allocated;
  std::vector<Bytes> stage_peak_device;
  Bytes peak_host;  // the set-up included
  Bytes peak_pinned;
  Bytes peak_mapped;    // pages of checkpoints, which the system can reclaim; not part of `peak_host`
  Bytes peak_resident;  // of both together, as the process's resident set
  Bytes mapped_reads;   // mapped weights that the passes read from the disk, since they were not cached
  // When the first kernel or copy starts and the last one ends; 0 if there is none.
  Nanoseconds first_device_start;
  Nanoseconds last_device_end;
  std::vector<Bytes> stage_peak_allocated;
  std::vector<Bytes> stage_peak_host;
  std::vector<Bytes> stage_peak_pinned;
  Bytes setup_peak_device;
  Bytes setup_peak_host;
  Bytes setup_peak_pinned;
  std::optional<OutOfMemory> out_of_memory;
  bool operator==(const Timing&) const = default;
};

// In device memory, in RAM and under the limit on pinned memory.
bool fits(const Timing& timing, const Machine& machine);

// None where nothing is copied.
inline std::optional<double> hidden_share(const Timing& timing) {
  if (timing.copy_time == Nanoseconds(0)) return std::nullopt;
  return timing.hidden_copy_time.real() / timing.copy_time.real();
}

// A program that does not fit is timed as if memory were unlimited. Fills `timeline` if given,
// with time 0 at the start of the first pass. Host threads that wait for each other are an InputError.
Timing run_engine(const Workload& workload, const Program& program, const Machine& machine,
                  Timeline* timeline = nullptr);

// For searches: gives up as soon as the device runs out of memory.
std::optional<Timing> run_engine_within(const Workload& workload, const Program& program,
                                        const Machine& machine);

// The mean pass of the repeated stage over one steady period, or over its later half if times never repeat.
Nanoseconds steady_step(const Workload& workload, const std::vector<Nanoseconds>& passes);

struct StageTime {
  std::string name;
  Nanoseconds time;
  Bytes peak_device;
  Bytes peak_allocated;
  Bytes peak_host;
  Bytes peak_pinned;
  std::size_t call = 0;  // of the whole pipeline
};

enum class MemoryPool : std::uint8_t { Device, Ram, Pinned };
std::string_view name_of(MemoryPool pool);

// A pool of memory that is too small.
struct Shortfall {
  MemoryPool pool = MemoryPool::Device;
  std::string stage;  // where it first runs out, or "set-up"
  Bytes limit;
  Bytes over;              // the peak beyond the limit: this much more is enough
  Bytes at_least;          // less than `over` on the device, whose peak includes cached blocks
  std::string peak_stage;  // where it is `over`
};

// What a run that generates text comes to.
struct Generation {
  double tokens_per_s = 0;        // of all sequences together, over the decoding
  double least_tokens_per_s = 0;  // as Prediction::high and low
  double most_tokens_per_s = 0;
  double prompt_tokens_per_s = 0;
  Nanoseconds first_token;
  Bytes cache;  // the key-value cache at its largest
};

struct Prediction {
  std::string schedule;
  std::vector<std::string> notes;
  Timing timing;
  Nanoseconds low;   // the total with every figure of the machine at its fast end
  Nanoseconds high;  // and at its slow end
  Nanoseconds step;
  bool fits = true;          // in every pool of memory, as far as the workload shows
  bool fit_is_known = true;  // false where it seems to fit, but the input hides memory that the run needs
  std::vector<StageTime> stages;
  std::vector<Counts> passes;
  std::vector<Hazard> hazards;
  std::vector<Shortfall> shortfalls;
  Counts counts;                   // of all passes together
  std::vector<Nanoseconds> calls;  // of the whole pipeline
  std::string policy;
  bool looked_ahead = false;
  Bytes context;  // a device peak less this is what torch.cuda.max_memory_reserved gives
  std::optional<Generation> generation;
  std::optional<double> expert_hit_rate;  // of the repeated stage
};

// None where the pipeline is called once.
std::optional<Nanoseconds> mean_later_call(const Prediction& prediction);

Prediction simulate(const Workload& workload, const Program& program, const Machine& machine,
                    Timeline* timeline = nullptr);

// The same with `passes` left empty, which spares a sweep of long runs their memory.
Prediction summarize(const Workload& workload, const Program& program, const Machine& machine,
                     Timeline* timeline = nullptr);
// For a program that has been run on this machine already.
Prediction summarize(const Workload& workload, const Program& program, const Machine& machine,
                     Timing as_timed);

// Sets `compute_scale` so that the workload without offloading takes `target`.
void match_resident_time(Machine& machine, const Workload& given, Nanoseconds target);

}  // namespace offsim
