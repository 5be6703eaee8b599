#pragma once

#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "offsim/sim/engine/host_thread.hpp"
#include "offsim/sim/memory/caching_allocator.hpp"

namespace offsim {

// Gives a Program's device buffers their blocks, and charges the host for the driver calls.
template <class Device>
class DeviceMemory {
 public:
  DeviceMemory(const Program& program, const Machine& machine, HostThread<Device>& host);

  // Out of memory, PyTorch waits for deferred frees, empties its cache and tries once more.
  // False if that fails too.
  [[nodiscard]] bool allocate(BufferId buffer, StreamId stream);
  // Allocates on the compute stream and frees again, as an operator does with its workspace.
  [[nodiscard]] bool borrow(Bytes bytes);
  void record_stream(BufferId buffer, StreamId stream);
  void free(BufferId buffer);
  void empty_cache();

  [[nodiscard]] Bytes held() const { return held_; }
  [[nodiscard]] Bytes allocated() const { return allocated_; }
  [[nodiscard]] Bytes borrowed() const { return borrowed_; }  // the block that borrow() last took
  // Each since its last call.
  Bytes take_peak_held() { return std::exchange(peak_held_, held_); }
  Bytes take_peak_allocated() { return std::exchange(peak_allocated_, allocated_); }
  [[nodiscard]] Bytes peak_deferred() const { return peak_deferred_; }
  // What the allocation that failed lacked.
  [[nodiscard]] Bytes missing() const { return missing_; }

  void walk(StateWalk& walk);

 private:
  struct Allocation {
    BlockId block;    // none without the caching allocator
    StreamId stream;  // none once freed
    Bytes bytes;
  };
  // An allocation with several users has one for each, and all but the last are empty.
  struct DeferredFree {
    Allocation allocation;
    Mark mark;
  };

  [[nodiscard]] bool take(Bytes bytes, StreamId stream, Allocation& allocation);
  template <class Visit>
  void for_each_user(BufferId buffer, const Visit& visit) const;
  bool make_room(Bytes bytes);
  void recycle(const Allocation& allocation);
  void recycle_finished();

  const Program& program_;
  const Machine& machine_;
  HostThread<Device>& host_;
  CachingAllocator cache_;
  Table<BufferId, Allocation> live_;
  Table<BufferId, StreamId> first_users_;  // by record_stream
  std::multimap<BufferId, StreamId> further_users_;
  std::deque<DeferredFree> deferred_;
  Bytes held_;
  Bytes peak_held_;
  Bytes allocated_;
  Bytes peak_allocated_;
  Bytes deferred_bytes_;
  Bytes peak_deferred_;
  Bytes borrowed_;
  Bytes missing_;
};

}  // namespace offsim
