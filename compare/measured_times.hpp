#pragma once

#include "offsim/compare/compare.hpp"

namespace offsim::gate {

// Whether two sets of samples, which must not be empty, differ by more than noise. docs/regressions.md states
// the rule. `tests` is how many measured times the whole comparison judges.
Finding judge_measured(const Metric& before, const Metric& after, const Limits& limits,
                       const MeasuredTimes& all);

}  // namespace offsim::gate
