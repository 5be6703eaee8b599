#pragma once

#include <cstddef>

#include "offsim/sim/simulate.hpp"

namespace offsim {

// The engine's short cuts. None changes a result; tests and benchmarks turn them off.
struct ShortCuts {
  bool direct_device = true;              // work out times without a queue of events, where that is exact
  bool skip_steady = true;                // do not run passes that can only repeat earlier ones
  bool host_may_lead = true;              // even while the host gains on the device without end
  std::size_t* skipped_passes = nullptr;  // if given, is told how many were skipped
  bool* stayed_direct = nullptr;          // if given, is told whether the direct device gave the result
};

// A timeline takes about 200 bytes for each operation while it is written.
inline constexpr double kMostTimelineOperations = 1e7;
// Refuses a run above that.
void check_timeline_size(const Program& program);

Timing run_engine(const Workload& workload, const Program& program, const Machine& machine,
                  ShortCuts short_cuts, Timeline* timeline = nullptr);

}  // namespace offsim
