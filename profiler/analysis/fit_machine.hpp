#pragma once

#include <string>

#include "offsim/profiler/analysis/activity.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim::recorded {

// The name of the run's GPU; empty if the run does not say.
std::string gpu_name(const Timeline& run);

// `base`, with every figure that the run shows measured from it.
Machine fit_machine(const Activity& activity, Machine base);
// Whether it measured this figure, since presets have measured ones too.
bool is_fitted(const Figure& figure);

}  // namespace offsim::recorded
