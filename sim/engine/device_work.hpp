#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "offsim/sim/engine/state_walk.hpp"
#include "offsim/sim/simulate.hpp"

// What the two models of the device have in common.
namespace offsim {

inline constexpr Nanoseconds kNever{std::numeric_limits<std::int64_t>::max()};

inline bool has_threads(const Program& program) {
  return !program.threads.empty() || program.signal_count > 0;
}

struct TimeRange {
  Nanoseconds start;
  Nanoseconds end;
};

// A point in a stream, which only the device that gave it can read. The default has been reached.
struct Mark {
  std::int64_t code = 0;
};

// Also the engine that the work takes, unless both directions share one. The last two share the reader.
enum class Work : std::uint8_t { Kernel, Upload, Download, CpuKernel, RamRead, DiskRead };

// An upload or a kernel on the CPU, in a program where they compete for the RAM's bandwidth; or a copy by the
// reader.
struct RamWork {
  Work work = Work::Upload;
  Nanoseconds duration;  // with the RAM to itself
  Nanoseconds ram;       // what its bytes take at the RAM's full rate
  SpanId span;
  // A GPU kernel that reads the upload in place. It ends no sooner, and holds the engine until then.
  Nanoseconds kernel;
  SpanId kernel_span;
};

// What a stream's next TimedWork counts from.
struct TimedPlacement {
  Nanoseconds
      held_until;  // the latest of the events that it has waited for, and of its work that is not timed
  TimeRange previous{{}, kNever};

  TimeRange place(const TimedWork& work, Nanoseconds issued, Nanoseconds origin) {
    Nanoseconds start = std::max({issued + work.latency, origin + work.not_before, previous.start});
    if (held_until > origin) start = std::max(start, held_until + std::max(work.gap, Nanoseconds()));
    if (previous.end != kNever) start = std::max(start, previous.end + work.gap);
    return previous = {start, start + work.duration};
  }
};

// How far a simulation has come between two passes.
struct RunProgress {
  Nanoseconds host;
  Nanoseconds floor;  // no work starts before it: the host's time, unless the host runs ahead unchecked
  TimeSplit split;
  Nanoseconds copy_time;
  Nanoseconds hidden_copy_time;
};

// The passes since `from` are about to happen `turns` more times.
struct Cycle {
  RunProgress from;
  RunProgress to;
  std::int64_t passes = 0;
  std::int64_t turns = 0;

  [[nodiscard]] std::size_t skipped_passes() const { return static_cast<std::size_t>(passes * turns); }
};

}  // namespace offsim
