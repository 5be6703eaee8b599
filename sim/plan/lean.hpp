#pragma once

#include "offsim/sim/plan/profile.hpp"

namespace offsim::planning {

// How a component runs in the least device memory, with every item streamed.
struct Lean {
  Bytes memory;         // for the activations and the items together
  Bytes block;          // for ComponentPlan::activations
  bool pooled = false;  // otherwise it has the least buffer that works
};

// With a buffer of its own, which needs no search.
Lean lean_with_buffer(const Profile& profile, const Machine& machine);

// The better of that and taking each item from the activations' pool just when it is needed.
Lean leanest_way(const Workload& workload, const Profile& profile, const Machine& machine);

}  // namespace offsim::planning
