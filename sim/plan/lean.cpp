#include "offsim/sim/plan/lean.hpp"

#include <map>

namespace offsim::planning {
namespace {

// What a stage returns stays in its block, and would keep the block from the next stage.
bool ends_each_call(const Workload& workload, ComponentId component) {
  for (std::size_t index = 0; index + 1 < workload.stages.size(); ++index) {
    const Stage& stage = workload.stages[index];
    if (stage.component == component && workload.stages[index + 1].call == stage.call) return false;
  }
  return true;
}

// For each marker of each pass, the items that it frees and then those that it takes.
std::map<PassId, std::vector<PoolRequests>> item_requests(const Workload& workload, const Profile& profile) {
  const std::vector<std::int32_t> item_of = item_of_each_tensor(workload, profile.items);
  std::map<PassId, std::vector<PoolRequests>> passes;
  for (const PassId id : every_pass_of(workload, profile.component)) {
    PassReadings found = readings_of(workload, workload.passes[id]);
    for (Reading& reading : found.readings) reading.item = item_of[reading.item];
    std::erase_if(found.readings, [](const Reading& reading) { return reading.item < 0; });
    std::vector<PoolRequests>& markers = passes[id] = std::vector<PoolRequests>(found.markers);
    std::int32_t slot = kFirstOwnSlot;
    for (const Use& use : streamed_uses(found.readings, profile.items)) {
      markers[use.need].push_back({slot, use.bytes});
      markers[use.release].push_back({slot--});
    }
  }
  return passes;
}

}  // namespace

Lean lean_with_buffer(const Profile& profile, const Machine& machine) {
  const Activations& own = profile.activations;
  const Bytes buffer = machine.caching_allocators ? arena_size(profile.least_buffer) : profile.least_buffer;
  return {std::min(own.least, own.roomy) + buffer, own.roomy <= own.least ? own.block : Bytes()};
}

Lean leanest_way(const Workload& workload, const Profile& profile, const Machine& machine) {
  const std::map<PassId, std::vector<PoolRequests>> items = item_requests(workload, profile);
  const PoolRequests requests = requests_of(
      workload, profile.component, machine, [&](PassId pass, std::int32_t marker, PoolRequests& all) {
        all.insert(all.end(), items.at(pass)[marker].begin(), items.at(pass)[marker].end());
      });
  const LeastMemory pooled = least_memory_for(requests, machine, ends_each_call(workload, profile.component));
  const Lean buffered = lean_with_buffer(profile, machine);
  return pooled.memory < buffered.memory ? Lean{pooled.memory, pooled.block, true} : buffered;
}

}  // namespace offsim::planning
