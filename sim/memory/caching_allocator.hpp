#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "offsim/schedules/program.hpp"
#include "offsim/sim/engine/state_walk.hpp"
#include "offsim/sim/memory/free_blocks.hpp"

namespace offsim {

// PyTorch's CUDA caching allocator with its default settings (c10/cuda/CUDACachingAllocator.cpp):
// segments from cudaMalloc, cut into blocks by best fit, in a small and a large pool for each stream.
class CachingAllocator {
 public:
  explicit CachingAllocator(std::size_t streams) : pools_(2 * streams) {}

  // What cudaMalloc is asked for when no cached block can hold `bytes`.
  static Bytes segment_for(Bytes bytes);

  std::optional<BlockId> take_cached(Bytes bytes, StreamId stream) {
    const BlockId block = take_best_fit(bytes, stream);
    return block.valid() ? std::optional(block) : std::nullopt;
  }
  BlockId take_from_new_segment(Bytes bytes, StreamId stream);
  void give_back(BlockId id);
  // Drops each segment that is wholly free, and returns their sizes.
  std::vector<Bytes> release_free_segments();

  [[nodiscard]] Bytes size_of(BlockId id) const { return blocks_[id].size; }

  // Addresses matter only by their order, so this returns each block's place in that.
  Table<BlockId, std::int32_t> walk(StateWalk& walk) const;

 private:
  struct Block {
    Bytes size;
    Bytes address;
    std::int32_t pool = 0;
    BlockId before;
    BlockId after;
    bool free = false;
    bool was_emptied = false;  // it is in `emptied_`
  };

  void leave_pool(BlockId id) { pools_[blocks_[id].pool].take_from(blocks_[id].size, blocks_[id].address); }
  [[nodiscard]] bool is_free_segment(BlockId first) const {
    return blocks_[first].free && !blocks_[first].after.valid();
  }
  BlockId take_best_fit(Bytes bytes, StreamId stream);
  BlockId create(Bytes size, Bytes address, std::int32_t pool);
  BlockId cut(BlockId id, Bytes bytes);
  void absorb_next(BlockId id);

  Table<BlockId, Block> blocks_;
  std::vector<BlockId> spare_ids_;
  std::vector<BlockId> segments_;  // their first blocks, in order of address
  std::vector<BlockId> emptied_;   // those that have been wholly free since the last release
  std::vector<FreeBlocks> pools_;
  Bytes next_address_;
};

}  // namespace offsim
