#include "offsim/sim/host_memory.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "offsim/sim/direct_device.hpp"
#include "offsim/sim/event_device.hpp"

namespace offsim {

template <class Device>
HostMemory<Device>::HostMemory(const Workload& workload, const Program& program, const Machine& machine,
                               HostThread<Device>& host)
    : program_(program),
      machine_(machine),
      host_(host),
      state_(program.buffers.size()),
      files_(workload, machine) {
  for (const BufferId id : program.loaded) {
    if (program.buffers[id].place == Place::Disk) continue;
    for (const TensorId tensor : program.buffers[id].tensors) {
      if (!workload.tensors[tensor].shares.valid()) state_[id].counted += workload.tensors[tensor].bytes;
    }
    pageable_ += state_[id].counted;
  }
  note_level();
  if (machine.page_cache == PageCache::Cold) return;
  for (const BufferId id : program.loaded) {
    if (program.buffers[id].place == Place::Disk) files_.access(program.buffers[id]);
  }
}

template <class Device>
void HostMemory<Device>::allocate(BufferId id) {
  const Buffer& buffer = program_.buffers[id];
  state_[id] = {};
  if (buffer.place == Place::Pageable) {
    state_[id] = {.counted = buffer.bytes, .untouched = true};
    pageable_ += buffer.bytes;
  } else if (buffer.place != Place::Disk) {
    allocate_pinned(buffer);
  }
  note_level();
}

template <class Device>
void HostMemory<Device>::free(BufferId id) {
  const Buffer& buffer = program_.buffers[id];
  const State state = std::exchange(state_[id], {});
  if (buffer.place == Place::Pageable) {
    pageable_ -= state.counted;
    if (!state.untouched) {
      work(SpanKind::HostWork, "free host memory", seconds_at(machine_.host_free_rate, state.counted.real()),
           state.counted);
    }
  } else if (is_cached(buffer)) {
    free_pinned_[pinned_size(buffer)].push_back(state.last_use);
  } else if (buffer.place != Place::Disk) {
    pinned_ -= buffer.bytes;
  }
  note_level();
}

template <class Device>
void HostMemory<Device>::copy(const op::HostCopy& copy) {
  const Buffer& from = program_.buffers[copy.from];
  const Buffer& to = program_.buffers[copy.to];
  const Buffer& part = from.bytes < to.bytes ? from : to;
  const Bytes bytes = part.bytes;
  if (to.place == Place::Disk) {
    files_.access(part);
    work(SpanKind::Disk, "write file", seconds_at(machine_.disk_write_rate, bytes.real()), bytes);
  } else if (from.place == Place::Disk) {
    const Bytes missed = files_.access(part);
    // safetensors maps a file, so cached pages cost nothing unless they must go to pinned memory.
    const Bytes copied = to.place == Place::Pageable ? Bytes() : bytes - missed;
    work(SpanKind::Disk, missed > Bytes(0) ? "read file" : "read cached file",
         seconds_at(machine_.disk_read_rate, missed.real()) +
             seconds_at(machine_.host_copy_rate, copied.real()),
         bytes);
  } else {
    work(to.place == Place::Pageable ? SpanKind::HostWork : SpanKind::Pin, "copy in host memory",
         seconds_at(machine_.host_copy_rate, bytes.real()) + first_touch(copy.to), bytes);
  }
}

template <class Device>
void HostMemory<Device>::end_setup() {
  if (machine_.page_cache == PageCache::Cold) files_.clear();
}

template <class Device>
void HostMemory<Device>::walk(StateWalk& walk) {
  for (BufferId id(0); id.index < std::ssize(state_); ++id.index) {
    const Buffer& buffer = program_.buffers[id];
    State& state = state_[id];
    if (buffer.place == Place::Pageable) {
      walk.value(state.untouched ? -1 : state.counted.count());
    } else if (is_cached(buffer)) {
      host_.device().walk(walk, state.last_use);
    }
  }
  for (auto& entry : free_pinned_) {
    walk.value(entry.first.count());
    for (Mark& mark : entry.second) host_.device().walk(walk, mark);
    walk.end_list();
  }
  walk.end_list();
  walk.value(pageable_.count());
  walk.value(pinned_.count());
  files_.walk(walk);
}

template <class Device>
void HostMemory<Device>::work(SpanKind kind, std::string_view name, double seconds, Bytes bytes) {
  host_.work_unlocked(kind, name, from_seconds(seconds), bytes);
}

template <class Device>
void HostMemory<Device>::note_level() {
  peak_held_ = std::max(peak_held_, held());
  peak_pinned_ = std::max(peak_pinned_, pinned_);
  files_.set_process_memory(held());
}

template <class Device>
double HostMemory<Device>::first_touch(BufferId id) {
  if (!std::exchange(state_[id].untouched, false)) return 0;
  return seconds_at(machine_.first_touch_rate, program_.buffers[id].bytes.real());
}

template <class Device>
bool HostMemory<Device>::is_cached(const Buffer& buffer) const {
  return machine_.caching_allocators && buffer.place == Place::Pinned && buffer.bytes > Bytes(0);
}

template <class Device>
Bytes HostMemory<Device>::pinned_size(const Buffer& buffer) const {
  if (!is_cached(buffer)) return buffer.bytes;
  return Bytes::rounded(static_cast<double>(std::bit_ceil(static_cast<std::uint64_t>(buffer.bytes.count()))));
}

template <class Device>
void HostMemory<Device>::allocate_pinned(const Buffer& buffer) {
  const Bytes size = pinned_size(buffer);
  if (is_cached(buffer)) {
    std::deque<Mark>& blocks = free_pinned_[size];
    const auto idle = std::ranges::find_if(blocks, [&](Mark mark) { return host_.device().reached(mark); });
    if (idle != blocks.end()) {
      blocks.erase(idle);
      return;
    }
  }
  pinned_ += size;
  work(SpanKind::Pin, "cudaHostAlloc", seconds_at(machine_.pin_rate, size.real()), size);
}

template class HostMemory<DirectDevice>;
template class HostMemory<EventDevice>;

}  // namespace offsim
