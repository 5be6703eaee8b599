#pragma once

#include <vector>

#include "offsim/workloads/workload.hpp"

namespace offsim {

// The passes of the components that `is_wanted` accepts, each once, in the order of their first use.
template <class Predicate>
std::vector<PassId> distinct_passes(const Workload& workload, Predicate is_wanted) {
  std::vector<PassId> passes;
  Table<PassId, bool> seen(workload.passes.size(), false);
  for (const Stage& stage : workload.stages) {
    if (!is_wanted(stage.component)) continue;
    for (const PassId pass : stage.passes) {
      if (!seen[pass]) passes.push_back(pass);
      seen[pass] = true;
    }
  }
  return passes;
}

}  // namespace offsim
