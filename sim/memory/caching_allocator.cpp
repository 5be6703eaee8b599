#include "offsim/sim/memory/caching_allocator.hpp"

#include <algorithm>
#include <utility>

namespace offsim {
namespace {

constexpr Bytes kBlockGrain{512};
constexpr Bytes kLargestSmall = kMiB;
constexpr Bytes kSegmentGrain = kMiB * 2;
constexpr Bytes kSharedLargeSegment = kMiB * 20;
constexpr Bytes kLeastWithOwnSegment = kMiB * 10;

// The grain is a power of two.
Bytes round_up(Bytes bytes, Bytes grain) {
  return Bytes(std::max(grain.count(), (bytes + grain - Bytes(1)).count() & -grain.count()));
}

bool is_small(Bytes bytes) { return bytes <= kLargestSmall; }

std::int32_t pool_of(Bytes bytes, StreamId stream) { return 2 * stream.index + is_small(bytes); }

}  // namespace

Bytes CachingAllocator::segment_for(Bytes bytes) {
  if (is_small(bytes) || round_up(bytes, kBlockGrain) >= kLeastWithOwnSegment)
    return round_up(bytes, kSegmentGrain);
  return kSharedLargeSegment;
}

BlockId CachingAllocator::take_best_fit(Bytes bytes, StreamId stream) {
  const BlockId best = pools_[pool_of(bytes, stream)].take_from(round_up(bytes, kBlockGrain));
  return best.valid() ? cut(best, bytes) : best;
}

BlockId CachingAllocator::take_from_new_segment(Bytes bytes, StreamId stream) {
  const BlockId segment = create(segment_for(bytes), next_address_, pool_of(bytes, stream));
  next_address_ += size_of(segment);
  return cut(segments_.emplace_back(segment), bytes);
}

void CachingAllocator::give_back(BlockId id) {
  if (const BlockId after = blocks_[id].after; after.valid() && blocks_[after].free) {
    leave_pool(after);
    absorb_next(id);
  }
  if (const BlockId before = blocks_[id].before; before.valid() && blocks_[before].free) {
    leave_pool(before);
    absorb_next(before);
    id = before;
  }
  Block& block = blocks_[id];
  block.free = true;
  pools_[block.pool].insert(block.size, block.address, id);
  if (!block.before.valid() && !block.after.valid() && !std::exchange(block.was_emptied, true))
    emptied_.push_back(id);
}

std::vector<Bytes> CachingAllocator::release_free_segments() {
  Bytes lowest = next_address_;
  for (const BlockId id : emptied_) {
    blocks_[id].was_emptied = false;
    if (is_free_segment(id)) lowest = std::min(lowest, blocks_[id].address);
  }
  emptied_.clear();
  // A full device does this for each allocation, and the old segments that hold the model are then many.
  const auto first =
      std::ranges::lower_bound(segments_, lowest, {}, [&](BlockId id) { return blocks_[id].address; });
  std::vector<Bytes> sizes;
  const auto kept_end = std::remove_if(first, segments_.end(), [&](BlockId id) {
    if (!is_free_segment(id)) return false;
    leave_pool(id);
    sizes.push_back(blocks_[id].size);
    spare_ids_.push_back(id);
    return true;
  });
  segments_.erase(kept_end, segments_.end());
  return sizes;
}

Table<BlockId, std::int32_t> CachingAllocator::walk(StateWalk& walk) const {
  Table<BlockId, std::int32_t> places(blocks_.size());
  std::int32_t place = 0;
  for (const BlockId first : segments_) {
    walk.value(blocks_[first].pool);
    for (BlockId id = first; id.valid(); id = blocks_[id].after) {
      places[id] = place++;
      walk.value(-blocks_[id].size.count());  // a block is free unless a buffer names its place
    }
  }
  walk.end_list();
  return places;
}

BlockId CachingAllocator::create(Bytes size, Bytes address, std::int32_t pool) {
  if (spare_ids_.empty()) spare_ids_.push_back(blocks_.add({}));
  const BlockId id = spare_ids_.back();
  spare_ids_.pop_back();
  blocks_[id] = {.size = size, .address = address, .pool = pool, .free = true};
  return id;
}

// Takes the block, and returns its tail to the pool if that is large enough to be of use there.
BlockId CachingAllocator::cut(BlockId id, Bytes bytes) {
  blocks_[id].free = false;
  const Bytes used = round_up(bytes, kBlockGrain);
  const Bytes rest = blocks_[id].size - used;
  if (is_small(bytes) ? rest < kBlockGrain : is_small(rest)) return id;
  const Bytes address = blocks_[id].address + used;
  const BlockId tail = create(rest, address, blocks_[id].pool);
  Block& head = blocks_[id];
  blocks_[tail].before = id;
  blocks_[tail].after = head.after;
  if (head.after.valid()) blocks_[head.after].before = tail;
  head.after = tail;
  head.size = used;
  pools_[head.pool].insert(rest, address, tail);
  return id;
}

void CachingAllocator::absorb_next(BlockId id) {
  const BlockId next = blocks_[id].after;
  blocks_[id].size += blocks_[next].size;
  blocks_[id].after = blocks_[next].after;
  if (blocks_[id].after.valid()) blocks_[blocks_[id].after].before = id;
  spare_ids_.push_back(next);
}

}  // namespace offsim
