#include "offsim/sim/caching_allocator.hpp"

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

std::optional<BlockId> CachingAllocator::take_cached(Bytes bytes, StreamId stream) {
  const BlockId best = pools_[pool_of(bytes, stream)].take_from({round_up(bytes, kBlockGrain)});
  return best.valid() ? std::optional(cut(best, bytes)) : std::nullopt;
}

BlockId CachingAllocator::take_from_new_segment(Bytes bytes, StreamId stream) {
  const Block segment{.size = segment_for(bytes), .address = next_address_, .pool = pool_of(bytes, stream)};
  next_address_ += segment.size;
  return cut(segments_.emplace_back(create(segment)), bytes);
}

void CachingAllocator::give_back(BlockId id) {
  FreeBlocks& pool = pools_[blocks_[id].pool];
  if (const BlockId after = blocks_[id].after; after.valid() && blocks_[after].free) {
    pool.take_from(key(after));
    absorb_next(id);
  }
  if (const BlockId before = blocks_[id].before; before.valid() && blocks_[before].free) {
    pool.take_from(key(before));
    absorb_next(before);
    id = before;
  }
  Block& block = blocks_[id];
  block.free = true;
  pool.insert(key(id));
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
    pools_[blocks_[id].pool].take_from(key(id));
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

BlockId CachingAllocator::create(const Block& block) {
  if (spare_ids_.empty()) return blocks_.add(block);
  const BlockId id = spare_ids_.back();
  spare_ids_.pop_back();
  blocks_[id] = block;
  return id;
}

// Takes the block, and returns its tail to the pool if that is large enough to be of use there.
BlockId CachingAllocator::cut(BlockId id, Bytes bytes) {
  blocks_[id].free = false;
  const Block whole = blocks_[id];
  const Bytes used = round_up(bytes, kBlockGrain);
  const Bytes rest = whole.size - used;
  if (is_small(bytes) ? rest < kBlockGrain : is_small(rest)) return id;
  const BlockId tail = create({rest, whole.address + used, whole.pool, id, whole.after, true});
  if (whole.after.valid()) blocks_[whole.after].before = tail;
  blocks_[id].after = tail;
  blocks_[id].size = used;
  pools_[whole.pool].insert(key(tail));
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
