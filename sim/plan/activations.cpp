#include <optional>
#include <unordered_map>

#include "offsim/sim/caching_allocator.hpp"
#include "offsim/sim/plan/profile.hpp"
#include "offsim/workloads/kernel_cost.hpp"

namespace offsim::planning {
namespace {

// Activations alone, in as much memory as they are given.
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

Bytes activation_peak(const Workload& workload, const std::vector<PassId>& passes, const Machine& machine,
                      std::optional<Bytes> limit, Bytes block = Bytes()) {
  constexpr std::int32_t kCublasSlot = -1;
  constexpr std::int32_t kKernelSlot = -2;
  ActivationPool pool(machine, limit);
  if (machine.caching_allocators) pool.take(kCublasSlot, machine.workspace);
  pool.take(kKernelSlot, block);
  pool.give_back(kKernelSlot);
  const Overloaded apply{[&](const step::Allocate& allocate) { pool.take(allocate.slot, allocate.bytes); },
                         [&](const step::Free& free) { pool.give_back(free.slot); },
                         [&](const step::Run& run) {
                           pool.take(kKernelSlot, kernel_workspace(workload.kernels[run.kernel], machine));
                           pool.give_back(kKernelSlot);
                         },
                         [](const auto&) {}};
  for (const PassId pass : passes) {
    for (const Step& each : workload.passes[pass].steps) std::visit(apply, each);
    if (limit && pool.peak() > *limit) break;
  }
  return pool.peak();
}

// Tries blocks from the size of the live activations up, until one holds them all.
void choose_block(const Workload& workload, const std::vector<PassId>& passes, const Machine& machine,
                  Bytes live, Activations& found) {
  constexpr std::int64_t kStridesPerDoubling = 128;
  constexpr Bytes kSegmentStep = kMiB * 2;
  const auto helps = [&](Bytes size) {
    if (size <= kMiB) return false;
    const Bytes block = CachingAllocator::segment_for(size);
    const Bytes peak = activation_peak(workload, passes, machine, std::nullopt, block);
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

}  // namespace

Activations activations_of(const Workload& workload, ComponentId component, const Machine& machine) {
  constexpr int kRounds = 2;  // a second pass meets the blocks that the first has cached
  constexpr int kHalvings = 7;
  std::vector<PassId> passes;
  Table<PassId, int> rounds(workload.passes.size(), 0);
  for (const Stage& stage : workload.stages) {
    if (stage.component != component) continue;
    for (const PassId pass : stage.passes) {
      if (rounds[pass]++ < kRounds) passes.push_back(pass);
    }
  }
  const Bytes roomy = activation_peak(workload, passes, machine, std::nullopt);
  Activations found{roomy, roomy};
  if (!machine.caching_allocators) return found;
  Machine exact_sizes = machine;
  exact_sizes.caching_allocators = false;
  Bytes too_little = activation_peak(workload, passes, exact_sizes, std::nullopt);
  // A stage's output would stay in the block, and keep it from the next stage.
  if (workload.stages.size() == 1) choose_block(workload, passes, machine, too_little, found);
  for (int halving = 0; halving < kHalvings; ++halving) {
    const Bytes limit((too_little + found.least).count() / 2);
    const Bytes peak = activation_peak(workload, passes, machine, limit);
    if (peak <= limit) {
      found.least = peak;
    } else {
      too_little = limit;
    }
  }
  return found;
}

}  // namespace offsim::planning
