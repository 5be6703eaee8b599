#pragma once

#include <vector>

#include "offsim/sim/plan/profile.hpp"

namespace offsim::planning {

// What each component has on the device for its items, if no other keeps any there, and the buffer that it
// should be left with.
struct MemoryDemand {
  Bytes room;
  Bytes buffer;
};

// How many bytes of each component stay on the device through the whole run. They save an upload in each of
// its stages, and take that much room from every other component.
std::vector<Bytes> lasting_shares(const std::vector<Profile>& profiles,
                                  const std::vector<MemoryDemand>& demands, const Machine& machine);

}  // namespace offsim::planning
