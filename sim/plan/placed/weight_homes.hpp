#pragma once

#include "offsim/schedules/plan/placed_plan.hpp"
#include "offsim/sim/plan/placed/ranking.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim::planning {

// Says where each weight that leaves the device waits. The RAM goes to those that are read most, and pinned
// memory to those that are uploaded most. `buffers` is what the plan needs of both beside its weights.
//
// The page cache evicts what a step will read next, so it is no use to a model that exceeds it. Hence the
// RAM is filled with copies, and only the rest is read from the disk.
void choose_weight_homes(const Workload& workload, const Ranking& ranking, RamBudget budget, Bytes buffers,
                         PlacedPlan& plan);

}  // namespace offsim::planning
