#include "offsim/sim/memory/host_memory.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "offsim/schedules/traffic.hpp"
#include "offsim/sim/engine/direct_device.hpp"
#include "offsim/sim/engine/event_device.hpp"

namespace offsim {
namespace {

constexpr double kUnmapOverMap = 2.6;  // the rates for cached pages of a file, on one EPYC
// Less than one part in this many is a few rows of an embedding. They cost nothing to speak of, and counting
// them would make each token's state differ from the last.
constexpr std::int64_t kLeastShareThatCounts = 1024;

}  // namespace

template <class Device>
HostMemory<Device>::HostMemory(const Workload& workload, const Program& program, const Machine& machine,
                               HostThread<Device>& host)
    : program_(program),
      machine_(machine),
      host_(host),
      state_(program.buffers.size()),
      files_(workload, program, machine),
      mapped_(workload, program) {
  const auto is_file = [&](BufferId id) {
    return program.buffers[id].place == Place::Disk || mapped_.holds(id);
  };
  for (const BufferId id : program.loaded) {
    if (is_file(id)) continue;
    for (const TensorId tensor : program.buffers[id].tensors) {
      if (!workload.tensors[tensor].shares.valid()) state_[id].counted += workload.tensors[tensor].bytes;
    }
    pageable_ += state_[id].counted;
  }
  note_level();
  if (machine.page_cache == PageCache::Cold) return;
  for (const BufferId id : program.loaded) {
    if (is_file(id)) files_.access(program.buffers[id]);
  }
}

template <class Device>
void HostMemory<Device>::allocate(BufferId id, bool in_stream_order) {
  const Buffer& buffer = program_.buffers[id];
  state_[id] = {};
  if (buffer.place == Place::Pageable) {
    state_[id] = {.counted = buffer.views_file ? Bytes() : buffer.bytes, .untouched = true};
    pageable_ += state_[id].counted;
    // The system reclaims a view's pages as it goes, but a RAM smaller than one tensor is not trusted to
    // work.
    peak_held_ = std::max(peak_held_, machine_.process_ram + buffer.bytes);
  } else if (buffer.place != Place::Disk) {
    allocate_pinned(buffer, in_stream_order);
  }
  note_level();
}

template <class Device>
void HostMemory<Device>::free(BufferId id) {
  const Buffer& buffer = program_.buffers[id];
  const State state = std::exchange(state_[id], {});
  if (mapped_.holds(id)) {
    release_mapped(id);
  } else if (buffer.place == Place::Pageable) {
    pageable_ -= state.counted;
    if (!state.untouched) free_pageable(state.counted);
  } else if (is_cached(buffer)) {
    free_pinned_[pinned_size(buffer)].push_back(state.last_use);
  } else if (buffer.place != Place::Disk) {
    pinned_ -= buffer.bytes;
  }
  note_level();
}

// glibc unmaps a large block at once. It keeps small ones, until they add up to twice that limit
// (mallopt(3)).
template <class Device>
void HostMemory<Device>::free_pageable(Bytes bytes) {
  if (bytes < machine_.heap_block_limit) {
    free_heap_ += bytes;
    if (free_heap_ <= machine_.heap_block_limit * 2) return;
    bytes = std::exchange(free_heap_, {});
  }
  work(SpanKind::HostWork, "free host memory", seconds_at(machine_.host_free_rate, bytes.real()), bytes);
}

template <class Device>
void HostMemory<Device>::copy(const op::HostCopy& copy) {
  const Buffer& from = program_.buffers[copy.from];
  const Buffer& to = program_.buffers[copy.to];
  const Buffer& part = from.bytes < to.bytes ? from : to;
  if (from.place == Place::Disk && to.place != Place::Disk) return read_file(copy, part);
  if (mapped_.holds(copy.from)) read_mapped(copy.from, from.bytes, copy.stream);
  const Bytes bytes = part.bytes;
  if (to.place == Place::Disk) {
    if (!to.is_uncached) files_.access(part);
    work(SpanKind::Disk, "write file", seconds_at(machine_.disk_write_rate, bytes.real()), bytes);
    return;
  }
  const double seconds = seconds_at(machine_.host_copy_rate, bytes.real()) + first_touch(copy.to);
  if (copy.stream.valid())
    return host_.queue_read(program_.reader_stream, SpanKind::Pin, "copy in host memory", seconds, bytes);
  work(to.place == Place::Pageable ? SpanKind::HostWork : SpanKind::Pin, "copy in host memory", seconds,
       bytes);
}

// safetensors maps a file, so cached pages are only faulted in, unless they must go to pinned memory.
template <class Device>
void HostMemory<Device>::read_file(const op::HostCopy& copy, const Buffer& part) {
  const Bytes missed = program_.buffers[copy.from].is_uncached ? part.bytes : files_.access(part);
  if (mapped_.holds(copy.from)) {
    mapped_.read(copy.from, program_.buffers[copy.from].bytes);
    note_level();
  }
  const Bytes cached = part.bytes - missed;
  if (copy.stream.valid()) {
    host_.queue_read(program_.reader_stream, SpanKind::Disk, "read file",
                     seconds_at(machine_.disk_read_rate, missed.real()), missed);
    host_.queue_read(program_.reader_stream, SpanKind::Pin, "read cached file",
                     seconds_at(machine_.host_copy_rate, cached.real()), cached);
    return;
  }
  const bool is_view = program_.buffers[copy.to].place == Place::Pageable;
  if (missed > Bytes(0))
    work(SpanKind::Disk, "read file", seconds_at(machine_.disk_read_rate, missed.real()), missed);
  if (cached > Bytes(0)) {
    work(is_view ? SpanKind::HostWork : SpanKind::Pin, "read cached file",
         seconds_at(is_view ? machine_.map_rate : machine_.host_copy_rate, cached.real()), cached);
  }
}

template <class Device>
void HostMemory<Device>::page_in_on_cpu(const Read& read) {
  if (mapped_.holds(read.buffer)) read_mapped(read.buffer, bytes_read(program_, read), program_.cpu_stream);
}

template <class Device>
void HostMemory<Device>::read_mapped(BufferId id, Bytes bytes, StreamId stream) {
  const Buffer& buffer = program_.buffers[id];
  if (bytes * kLeastShareThatCounts < buffer.bytes) return;
  const Bytes fresh = mapped_.read(id, bytes);
  if (fresh > Bytes(0)) note_level();
  const Bytes missed = files_.access(buffer, bytes);
  const double seconds = missed > Bytes(0) ? seconds_at(machine_.disk_read_rate, missed.real())
                                           : seconds_at(machine_.map_rate, fresh.real());
  const bool on_reader = stream.valid() && stream == program_.reader_stream;
  if (stream.valid() && !on_reader && seconds > 0)
    host_.wait(host_.device().end_of(stream), "wait for the CPU's kernels");
  if (missed > Bytes(0)) {
    // A range stands for all of its tensor.
    if (!in_setup_ && !std::exchange(state_[id].missed, true))
      mapped_reads_ +=
          bytes < buffer.bytes ? Bytes::rounded(missed.real() / bytes.real() * buffer.bytes.real()) : missed;
    if (on_reader)
      return host_.queue_read(program_.reader_stream, SpanKind::Disk, "read checkpoint", seconds, missed);
    host_.work(SpanKind::Disk, "read checkpoint", from_seconds(seconds), missed);
  } else if (seconds > 0) {
    if (on_reader)
      return host_.queue_read(program_.reader_stream, SpanKind::Pin, "fault in mapped pages", seconds, fresh);
    host_.work(SpanKind::HostWork, "fault in mapped pages", from_seconds(seconds), fresh);
  }
}

template <class Device>
void HostMemory<Device>::release_mapped(BufferId id) {
  const Bytes unmapped = mapped_.release(id);
  files_.retire(program_.buffers[id]);
  if (const double seconds = seconds_at(machine_.map_rate, unmapped.real()) / kUnmapOverMap; seconds > 0)
    work(SpanKind::HostWork, "unmap checkpoint", seconds, unmapped);
}

template <class Device>
void HostMemory<Device>::end_setup() {
  in_setup_ = false;
  files_.end_setup(machine_.page_cache == PageCache::Cold);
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
  walk.value(free_heap_.count());
  files_.walk(walk);
  mapped_.walk(walk);
}

template <class Device>
void HostMemory<Device>::work(SpanKind kind, std::string_view name, double seconds, Bytes bytes) {
  host_.work_unlocked(kind, name, from_seconds(seconds), bytes);
}

template <class Device>
void HostMemory<Device>::note_level() {
  peak_held_ = std::max(peak_held_, held());
  peak_pinned_ = std::max(peak_pinned_, pinned_);
  files_.set_weights_held(pageable_ + pinned_);
  const Bytes mapped = files_.within_room(mapped_.resident());
  peak_mapped_ = std::max(peak_mapped_, mapped);
  peak_resident_ = std::max(peak_resident_, held() + mapped);
}

template <class Device>
double HostMemory<Device>::first_touch(BufferId id) {
  if (!std::exchange(state_[id].untouched, false)) return 0;
  const Bytes bytes = program_.buffers[id].bytes;
  if (bytes < machine_.heap_block_limit && bytes <= free_heap_) {
    free_heap_ -= bytes;
    return 0;
  }
  return seconds_at(machine_.first_touch_rate, bytes.real());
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
void HostMemory<Device>::allocate_pinned(const Buffer& buffer, bool in_stream_order) {
  const Bytes size = pinned_size(buffer);
  if (is_cached(buffer)) {
    std::deque<Mark>& blocks = free_pinned_[size];
    const auto idle = std::ranges::find_if(
        blocks, [&](Mark mark) { return in_stream_order || host_.device().reached(mark); });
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
