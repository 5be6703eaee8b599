#pragma once

#include <vector>

#include "offsim/sim/plan/profile.hpp"
#include "offsim/sim/plan/supply.hpp"

namespace offsim::planning {

// What each component has on the device for its items, if no other keeps any there, and the buffer that it
// should be left with.
struct MemoryDemand {
  Bytes room;
  Bytes buffer;
};

// The component that runs most gets the best host memory, so it comes first.
std::vector<std::size_t> by_calls(const std::vector<Profile>& profiles);

// How many bytes of each component stay on the device through the whole run. They save an upload in each of
// its stages, and take that much room from every other component.
std::vector<Bytes> lasting_shares(const std::vector<Profile>& profiles,
                                  const std::vector<MemoryDemand>& demands, const Machine& machine,
                                  const HostRoom& host);

}  // namespace offsim::planning
