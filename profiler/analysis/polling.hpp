#pragma once

#include "offsim/profiler/analysis/dependencies.hpp"

namespace offsim::recorded {

// Finds where a thread waits for the GPU without a call that waits: in a loop of queries, or in pauses that
// end as GPU work ends, more often than chance allows. The step that ends such a wait gets its Poll, and the
// calls inside a loop cease to be steps. The work is chosen by its recorded end.
void find_polling(const Activity& activity, Table<HostStepId, HostStep>& steps);

}  // namespace offsim::recorded
