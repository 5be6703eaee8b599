#pragma once

#include <vector>

#include "offsim/core/timeline.hpp"
#include "offsim/profiler/journal.hpp"

namespace offsim::recorded {

// Puts the records of all processes in time order, and joins work to its call and layer, and each
// wait to its event. Leaves `source`, `command` and `exit_status` empty.
Timeline assemble_run(const std::vector<journal::Journal>& journals);

}  // namespace offsim::recorded
