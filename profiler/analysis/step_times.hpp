#pragma once

#include <vector>

#include "offsim/core/timeline.hpp"

namespace offsim::recorded {

struct StepTime {
  RangeId range;
  Nanoseconds time;
};

// A host may run far ahead of its GPU, so a step's range alone times only the launches. A step ends once the
// work that its process has issued is done too, and it begins by the same rule. In order of start.
// Empty if the run does not show which step issued what.
std::vector<StepTime> time_steps(const Timeline& run);

}  // namespace offsim::recorded
