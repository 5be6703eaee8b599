#include "offsim/sim/memory/device_memory.hpp"

#include <algorithm>

#include "offsim/sim/engine/direct_device.hpp"
#include "offsim/sim/engine/event_device.hpp"

namespace offsim {

template <class Device>
DeviceMemory<Device>::DeviceMemory(const Program& program, const Machine& machine, HostThread<Device>& host)
    : program_(program),
      machine_(machine),
      host_(host),
      cache_(program.streams.size()),
      live_(program.buffers.size()),
      first_users_(program.buffers.size()),
      held_(machine.context),
      peak_held_(held_) {
  if (!machine.caching_allocators || machine.workspace == Bytes(0)) return;
  peak_held_ = held_ += CachingAllocator::segment_for(machine.workspace);
  peak_allocated_ = allocated_ =
      cache_.size_of(cache_.take_from_new_segment(machine.workspace, kComputeStream));
}

template <class Device>
bool DeviceMemory<Device>::allocate(BufferId buffer, StreamId stream) {
  if (!take(program_.buffers[buffer].bytes, stream, live_[buffer])) return false;
  allocated_ += live_[buffer].bytes;
  return true;
}

template <class Device>
bool DeviceMemory<Device>::borrow(Bytes bytes) {
  Allocation allocation;
  const bool has_room = take(bytes, kComputeStream, allocation);
  borrowed_ = allocation.bytes;
  if (has_room) recycle(allocation);
  return has_room;
}

// Leaves `allocation` as it is where there is no room.
template <class Device>
bool DeviceMemory<Device>::take(Bytes bytes, StreamId stream, Allocation& allocation) {
  if (!deferred_.empty()) recycle_finished();
  BlockId block;
  if (!machine_.caching_allocators || bytes == Bytes(0)) {
    if (!make_room(bytes)) return false;
  } else if (const auto cached = cache_.take_cached(bytes, stream)) {
    block = *cached;
  } else {
    const Bytes segment = CachingAllocator::segment_for(bytes);
    if (!make_room(segment)) return false;
    block = cache_.take_from_new_segment(bytes, stream);
    host_.work("cudaMalloc",
               machine_.device_malloc_cost.value + seconds_at(machine_.device_malloc_rate, segment.real()),
               segment);
  }
  allocation = {block, stream, block.valid() ? cache_.size_of(block) : bytes};
  peak_allocated_ = std::max(peak_allocated_, allocated_ + allocation.bytes);
  return true;
}

template <class Device>
void DeviceMemory<Device>::record_stream(BufferId buffer, StreamId stream) {
  const StreamId pool = live_[buffer].stream;  // a view has none
  bool is_new = pool.valid() && stream != pool;
  for_each_user(buffer, [&](StreamId user) { is_new = is_new && user != stream; });
  if (!is_new) return;
  if (first_users_[buffer].valid()) {
    further_users_.emplace(buffer, stream);
  } else {
    first_users_[buffer] = stream;
  }
}

template <class Device>
template <class Visit>
void DeviceMemory<Device>::for_each_user(BufferId buffer, const Visit& visit) const {
  if (!first_users_[buffer].valid()) return;
  visit(first_users_[buffer]);
  const auto [first, end] = further_users_.equal_range(buffer);
  std::for_each(first, end, [&](const auto& entry) { visit(entry.second); });
}

template <class Device>
void DeviceMemory<Device>::free(BufferId buffer) {
  const Allocation allocation = std::exchange(live_[buffer], {});
  allocated_ -= allocation.bytes;
  if (!first_users_[buffer].valid()) return recycle(allocation);
  peak_deferred_ = std::max(peak_deferred_, deferred_bytes_ += allocation.bytes);
  for_each_user(buffer, [&](StreamId user) { deferred_.push_back({{}, host_.device().end_of(user)}); });
  deferred_.back().allocation = allocation;
  first_users_[buffer] = {};
  further_users_.erase(buffer);
}

template <class Device>
void DeviceMemory<Device>::empty_cache() {
  for (const DeferredFree& deferred : deferred_) host_.wait(deferred.mark, "deferred frees");
  recycle_finished();
  for (const Bytes segment : cache_.release_free_segments()) {
    host_.wait_for_device("cudaFree waits for the device");
    host_.work("cudaFree",
               machine_.device_free_cost.value + seconds_at(machine_.device_free_rate, segment.real()),
               segment);
    held_ -= segment;
  }
}

template <class Device>
bool DeviceMemory<Device>::make_room(Bytes bytes) {
  const auto is_full = [&] { return machine_.device_memory && held_ + bytes > *machine_.device_memory; };
  if (is_full()) empty_cache();
  if (is_full()) {
    missing_ = held_ + bytes - *machine_.device_memory;
    return false;
  }
  peak_held_ = std::max(peak_held_, held_ += bytes);
  return true;
}

template <class Device>
void DeviceMemory<Device>::recycle(const Allocation& allocation) {
  if (allocation.block.valid()) {
    cache_.give_back(allocation.block);
  } else {
    held_ -= allocation.bytes;
  }
}

template <class Device>
void DeviceMemory<Device>::recycle_finished() {
  for (; !deferred_.empty() && host_.device().reached(deferred_.front().mark); deferred_.pop_front()) {
    deferred_bytes_ -= deferred_.front().allocation.bytes;
    recycle(deferred_.front().allocation);
  }
}

template <class Device>
void DeviceMemory<Device>::walk(StateWalk& walk) {
  const Table<BlockId, std::int32_t> places = cache_.walk(walk);
  const auto identify = [&](const Allocation& allocation) {
    walk.value(allocation.block.valid() ? -1 - places[allocation.block] : allocation.bytes.count());
  };
  for (BufferId buffer(0); buffer.index < std::ssize(live_); ++buffer.index) {
    if (!live_[buffer].stream.valid()) continue;
    walk.value(buffer.index);
    walk.value(live_[buffer].stream.index);
    identify(live_[buffer]);
    for_each_user(buffer, [&](StreamId user) { walk.value(user.index); });
    walk.end_list();
  }
  walk.end_list();
  walk.value(std::ssize(deferred_));
  for (DeferredFree& deferred : deferred_) {
    identify(deferred.allocation);
    host_.device().walk(walk, deferred.mark);
  }
  walk.value(held_.count());
  walk.value(allocated_.count());
}

template class DeviceMemory<DirectDevice>;
template class DeviceMemory<EventDevice>;

}  // namespace offsim
