#pragma once

#include "offsim/sim/plan/candidates.hpp"

namespace offsim::planning {

// Makes random changes to a layout that fits, which may at first make it a little worse. The same arguments
// give the same changes.
void anneal(Candidates& candidates, Layout start, std::size_t steps);

// Looks for layouts whose items take turns being resident, starting from the best without.
void let_items_take_turns(Candidates& candidates, std::size_t steps);

}  // namespace offsim::planning
