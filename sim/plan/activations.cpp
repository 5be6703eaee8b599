#include "offsim/sim/plan/activations.hpp"

#include <optional>
#include <unordered_map>

#include "offsim/schedules/plan/uses.hpp"
#include "offsim/sim/memory/caching_allocator.hpp"
#include "offsim/workloads/kernel_cost.hpp"

namespace offsim::planning {
namespace {

constexpr Bytes kSegmentStep = kMiB * 2;
constexpr std::int32_t kCublasSlot = -1;
constexpr std::int32_t kKernelSlot = -2;
constexpr std::int32_t kBlockSlot = -3;

// The compute stream's pool alone, in as much memory as it is given.
class ActivationPool {
 public:
  ActivationPool(const Machine& machine, std::optional<Bytes> limit)
      : caching_(machine.caching_allocators), limit_(limit) {}

  void take(std::int32_t slot, Bytes bytes) {
    if (bytes == Bytes(0)) return;
    BlockId block;
    if (!caching_) {
      held_ += bytes;
    } else if (const auto cached = cache_.take_cached(bytes, kComputeStream)) {
      block = *cached;
    } else {
      held_ += CachingAllocator::segment_for(bytes);
      if (limit_ && held_ > *limit_) {
        for (const Bytes segment : cache_.release_free_segments()) held_ -= segment;
      }
      block = cache_.take_from_new_segment(bytes, kComputeStream);
    }
    slots_[slot] = {block, bytes};
    peak_ = std::max(peak_, held_);
  }

  void give_back(std::int32_t slot) {
    const auto entry = slots_.find(slot);
    if (entry == slots_.end()) return;
    if (caching_) {
      cache_.give_back(entry->second.first);
    } else {
      held_ -= entry->second.second;
    }
    slots_.erase(entry);
  }

  [[nodiscard]] Bytes peak() const { return peak_; }

 private:
  bool caching_;
  std::optional<Bytes> limit_;
  CachingAllocator cache_{1};
  std::unordered_map<std::int32_t, std::pair<BlockId, Bytes>> slots_;
  Bytes held_;
  Bytes peak_;
};

// It stops once the peak is beyond `enough`.
Bytes pool_peak(const PoolRequests& requests, const Machine& machine, std::optional<Bytes> limit,
                std::optional<Bytes> enough, Bytes block = Bytes()) {
  ActivationPool pool(machine, limit);
  if (machine.caching_allocators) pool.take(kCublasSlot, machine.workspace);
  for (const PoolRequest& request : requests) {
    if (request.slot == kBlockSlot) pool.take(kBlockSlot, block);
    if (request.bytes == Bytes(0)) {
      pool.give_back(request.slot);
      continue;
    }
    pool.take(request.slot, request.bytes);
    if (enough && pool.peak() > *enough) break;
  }
  return pool.peak();
}

Bytes live_peak(const PoolRequests& requests, Machine machine) {
  machine.caching_allocators = false;
  return pool_peak(requests, machine, std::nullopt, std::nullopt);
}

// Bisects for the least memory that is enough if the allocator gives up its cache when it must.
Bytes least_limit(const PoolRequests& requests, const Machine& machine, Bytes block, Bytes too_little,
                  Bytes enough) {
  constexpr int kHalvings = 7;
  for (int halving = 0; halving < kHalvings; ++halving) {
    const Bytes limit((too_little + enough).count() / 2);
    if (const Bytes peak = pool_peak(requests, machine, limit, limit, block); peak <= limit) {
      enough = peak;
    } else {
      too_little = limit;
    }
  }
  return enough;
}

// Tries blocks from the size of the live activations up, until one holds them all.
void choose_block(const PoolRequests& requests, const Machine& machine, Bytes live, Activations& found) {
  constexpr std::int64_t kStridesPerDoubling = 128;
  const auto helps = [&](Bytes size) {
    if (size <= kMiB) return false;
    const Bytes block = CachingAllocator::segment_for(size);
    const Bytes peak = pool_peak(requests, machine, std::nullopt, found.roomy, block);
    if (peak >= found.roomy) return false;
    found.roomy = peak;
    found.block = block;
    return true;
  };
  for (Bytes size = live; size < found.roomy;
       size += std::max(Bytes(size.count() / kStridesPerDoubling), kSegmentStep))
    helps(size);
  while (helps(found.block - kSegmentStep)) {
  }
}

std::vector<PassId> passes_twice(const Workload& workload, ComponentId component) {
  std::vector<PassId> passes;
  Table<PassId, int> rounds(workload.passes.size(), 0);
  for (const Stage& stage : workload.stages) {
    if (stage.component != component) continue;
    for (const PassId pass : stage.passes) {
      if (rounds[pass]++ < 2) passes.push_back(pass);
    }
  }
  return passes;
}

}  // namespace

PoolRequests requests_of(const Workload& workload, ComponentId component, const Machine& machine,
                         const std::function<void(PassId, std::int32_t, PoolRequests&)>& at_marker) {
  PoolRequests requests;
  const Overloaded add{[&](const step::Allocate& allocate) {
                         requests.push_back({allocate.slot, allocate.bytes});
                       },
                       [&](const step::Free& free) { requests.push_back({free.slot}); },
                       [&](const step::Run& run) {
                         const Bytes scratch = kernel_workspace(workload.kernels[run.kernel], machine);
                         if (scratch > Bytes(0))
                           requests.insert(requests.end(), {{kKernelSlot, scratch}, {kKernelSlot}});
                       },
                       [](const auto&) {}};
  // A lone stage gets its block in the set-up, and any other in its first hook.
  bool has_block = workload.stages.size() == 1;
  if (has_block) requests.push_back({kBlockSlot});
  for (const PassId pass : passes_twice(workload, component)) {
    Markers markers(workload);
    std::int32_t marker = 0;
    for (const Step& each : workload.passes[pass].steps) {
      std::visit(add, each);
      if (!markers.take(each)) continue;
      if (!std::exchange(has_block, true)) requests.push_back({kBlockSlot});
      if (at_marker) at_marker(pass, marker++, requests);
    }
  }
  return requests;
}

Activations memory_for(const PoolRequests& requests, const Machine& machine, bool may_take_block) {
  const Bytes roomy = pool_peak(requests, machine, std::nullopt, std::nullopt);
  Activations found{roomy, roomy};
  if (!machine.caching_allocators) return found;
  const Bytes live = live_peak(requests, machine);
  if (may_take_block) choose_block(requests, machine, live, found);
  found.least = least_limit(requests, machine, Bytes(), live, roomy);
  return found;
}

LeastMemory least_memory_for(const PoolRequests& requests, const Machine& machine, bool may_take_block) {
  constexpr std::int64_t kBlocks = 48;  // up to the memory that it needs without one
  const Activations plain = memory_for(requests, machine, may_take_block);
  LeastMemory least =
      plain.roomy <= plain.least ? LeastMemory{plain.roomy, plain.block} : LeastMemory{plain.least};
  if (!may_take_block || !machine.caching_allocators) return least;
  // A block that does not hold everything can still spare the allocator its worst splits.
  const Bytes live = live_peak(requests, machine);
  for (std::int64_t number = kBlocks; number > 0; --number) {
    const Bytes size(plain.least.count() / kBlocks * number);
    const Bytes limit = least.memory - kSegmentStep;
    if (size <= kMiB || size > limit) continue;
    const Bytes block = CachingAllocator::segment_for(size);
    if (const Bytes peak = pool_peak(requests, machine, limit, limit, block); peak <= limit)
      least = {least_limit(requests, machine, block, live, peak), block};
  }
  return least;
}

}  // namespace offsim::planning
