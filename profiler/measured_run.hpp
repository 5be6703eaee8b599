#pragma once

#include "offsim/core/timeline.hpp"

namespace offsim::recorded {

// A replay's timeline shows its prediction beside its measurement. This leaves the prediction out of a
// completed one, so that nothing is counted twice. Any other run stays as it is.
Timeline measured_run(Timeline run);

}  // namespace offsim::recorded
