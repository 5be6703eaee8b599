#pragma once

#include <functional>
#include <vector>

#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/workload.hpp"

// How much device memory one component takes from PyTorch's allocator, cuBLAS's workspace included.
namespace offsim::planning {

struct Activations {
  Bytes least;  // if the allocator has to give up its cached blocks
  Bytes roomy;  // if it never has to, given `block`
  Bytes block;  // for ComponentPlan::activations; 0 where that saves nothing
};

// With no bytes, it frees the slot.
struct PoolRequest {
  std::int32_t slot = 0;
  Bytes bytes;
};
using PoolRequests = std::vector<PoolRequest>;

// Slots from this one down are free for a caller's own requests.
inline constexpr std::int32_t kFirstOwnSlot = -4;

// Those of each pass twice, since the second call meets the blocks that the first has cached. `at_marker` may
// add its own.
PoolRequests requests_of(const Workload& workload, ComponentId component, const Machine& machine,
                         const std::function<void(PassId, std::int32_t, PoolRequests&)>& at_marker = {});

Activations memory_for(const PoolRequests& requests, const Machine& machine, bool may_take_block);

struct LeastMemory {
  Bytes memory;
  Bytes block;
};

// A longer search, which tries blocks and giving up the cache together.
LeastMemory least_memory_for(const PoolRequests& requests, const Machine& machine, bool may_take_block);

}  // namespace offsim::planning
