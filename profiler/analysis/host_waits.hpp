#pragma once

#include "offsim/profiler/analysis/latencies.hpp"
#include "offsim/profiler/analysis/wait_guess.hpp"

namespace offsim::recorded {

// By how much the estimated ends of awaited work miss the returns of the calls that waited.
struct Misfit {
  Nanoseconds early;   // a dependency may be missing
  Nanoseconds late;    // a dependency must be wrong, since a call cannot return before its work ends
  Nanoseconds at_end;  // between the estimated and the recorded end of the last work; no part of the total

  void add(Nanoseconds lateness) {
    if (lateness > Nanoseconds()) {
      late += lateness;
    } else {
      early -= lateness;
    }
  }
  [[nodiscard]] Nanoseconds total() const { return early + late; }
};

// Fills in what each step waited for, and the waits between streams that the run names.
Misfit find_host_waits(const Activity& activity, const Latencies& latencies, const UnnamedWaits& unnamed,
                       Dependencies& dependencies);

}  // namespace offsim::recorded
