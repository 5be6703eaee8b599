#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "offsim/profiler/analysis/critical_path.hpp"

// Where a run's time went, from its recorded times.
namespace offsim::recorded {

// The copies of one direction and kind of host memory.
struct CopyGroup {
  SpanKind kind = SpanKind::Upload;
  Memory host_memory = Memory::Unknown;
  std::int64_t count = 0;
  Bytes bytes;
  Nanoseconds time;
  std::optional<double> rate;        // bytes a second, over those whose size is known
  std::optional<double> large_rate;  // the median of the large ones
};

// The host's waits in calls of one name.
struct HostSyncs {
  std::string call;
  WaitKind kind = WaitKind::None;
  std::int64_t count = 0;
  Nanoseconds time;
};

// All the calls of one layer, with the layers inside it.
struct LayerRow {
  std::string name;
  int depth = 0;
  std::int64_t calls = 0;
  std::int64_t kernels = 0;
  Nanoseconds kernel_time;
  Bytes h2d_bytes;
  Nanoseconds h2d_time;
};

struct StepRow {
  std::string name;
  Nanoseconds time;  // until its GPU work has ended
  Nanoseconds host_time;
};

// Times are summed over devices. Copies are uploads and downloads.
struct Overlap {
  std::int64_t devices = 0;
  Nanoseconds busy;
  Nanoseconds copy_time;         // while any copy runs
  Nanoseconds hidden_copy_time;  // while a kernel runs on that device too
};

Overlap overlap_of(const Activity& activity);

struct Diagnosis {
  Nanoseconds span;
  Overlap overlap;
  Nanoseconds upload_time;  // summed over devices too
  Nanoseconds upload_time_in_compute_streams;
  std::vector<CopyGroup> copies;
  std::vector<HostSyncs> syncs;  // the longest first
  std::vector<LayerRow> layers;  // those with GPU work, in order of first call
  std::vector<StepRow> steps;
  CriticalPath path;
  Unknowns unknowns;

  [[nodiscard]] double busy_share() const {
    return span > Nanoseconds() ? overlap.busy.real() / (span * overlap.devices).real() : 0;
  }
};

Diagnosis diagnose(const Activity& activity);

// What to change, in plain words, the largest gain first.
std::vector<std::string> advise(const Diagnosis& diagnosis);

}  // namespace offsim::recorded
