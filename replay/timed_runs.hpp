#pragma once

#include <functional>
#include <vector>

#include "offsim/replay/executor.hpp"

namespace offsim {

// A run is disturbed if its interference is more than this share of its time.
inline constexpr double kMostInterference = 0.05;
// How many more runs may be made for each one that is wanted.
inline constexpr int kRetriesPerRun = 2;

struct TimedRuns {
  std::vector<RunResult> kept;  // the least disturbed, fastest first
  int discarded = 0;
  std::optional<double> interference;  // the largest share among those kept; none if it is not measured

  [[nodiscard]] bool is_disturbed() const { return interference.value_or(0) > kMostInterference; }
};

// Calls `run` until `wanted` runs were undisturbed, or until the retries left are too few for that.
// How long a run took has no say in whether it is kept.
TimedRuns time_undisturbed(int wanted, const std::function<RunResult()>& run);

}  // namespace offsim
