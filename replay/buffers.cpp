#include "offsim/replay/buffers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace offsim {
namespace {

void add_once(std::vector<StreamId>& streams, StreamId stream) {
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
}

}  // namespace

Buffers::Buffers(Backend& backend, const Workload& workload, const Program& program,
                 const WeightContents& weights)
    : backend_(backend),
      workload_(workload),
      program_(program),
      weights_(weights),
      layout_(workload, program),
      borrowed_(borrowed_buffers(program)),
      bounds_(checked_footprint(backend, workload, program)),
      largest_absent_(largest_absent_read(workload, program)),
      device_(backend, Memory::Device, bounds_.device),
      pinned_(backend, Memory::Pinned, bounds_.pinned),
      pageable_(backend, Memory::Pageable, bounds_.pageable) {}

void Buffers::begin_run(bool poison) {
  const int streams = static_cast<int>(program_.streams.size()) + (poison ? 1 : 0);
  backend_.begin_run(streams);
  streams_ = streams;
  poison_stream_ = poison ? StreamId(streams_ - 1) : StreamId();
  last_use_ = backend_.create_event(false);
  for (Pool* pool : {&device_, &pinned_, &pageable_}) pool->begin_run(streams_);
  states_.assign(program_.buffers.size(), {});

  absent_ = device_.acquire(largest_absent_, kComputeStream);
  if (absent_.data != nullptr) backend_.poison(absent_.data, absent_.bytes, kComputeStream);
  for (const BufferId buffer : program_.loaded) load(buffer);
  wait_for_device();
}

void Buffers::wait_for_device() {
  for (int stream = 0; stream < streams_; ++stream) backend_.host_wait(StreamId(stream));
}

void Buffers::allocate(const op::Allocate& allocation) {
  const Buffer& buffer = program_.buffers[allocation.buffer];
  State& state = states_[allocation.buffer];
  state.alive = true;
  if (buffer.place == Place::Disk) return disk_.remove(allocation.buffer.index);
  const bool on_device = buffer.place == Place::Device;
  state.block =
      pool_for(allocation.buffer).acquire(buffer.bytes, on_device ? allocation.stream : kComputeStream);
  state.data = state.block.data;
  if (!poison_stream_.valid() || buffer.tensors.empty()) return;
  if (!on_device) {
    std::fill_n(state.block.data, buffer.bytes.count(), kPoison);
  } else if (!state.block.poisoned.valid()) {
    poison(state);
  }
}

void Buffers::free(BufferId buffer) {
  State& state = alive(buffer);
  const Buffer& described = program_.buffers[buffer];
  if (poison_stream_.valid() && described.place == Place::Device && !described.tensors.empty()) poison(state);
  if (described.place != Place::Disk) pool_for(buffer).give_back(state.block, state.hold_for);
  state.alive = false;
  state.block = {};
  state.hold_for.clear();
  state.used_on.clear();
}

void Buffers::record_stream(const op::RecordStream& use) {
  State& state = alive(use.buffer);
  if (use.stream != state.block.stream) add_once(state.hold_for, use.stream);
}

void Buffers::host_copy(const op::HostCopy& copy) {
  const Buffer& from = program_.buffers[copy.from];
  const Buffer& to = program_.buffers[copy.to];
  // Neighbours in both buffers move together, so that a whole file is one read.
  struct {
    Bytes from, to, bytes;
  } piece;
  for (const TensorId tensor : (from.tensors.size() < to.tensors.size() ? from : to).tensors) {
    const std::optional<Bytes> source = layout_.offset(copy.from, tensor);
    const std::optional<Bytes> target = layout_.offset(copy.to, tensor);
    if (!source || !target) continue;
    if (*source != piece.from + piece.bytes || *target != piece.to + piece.bytes) {
      copy_piece(copy, piece.from, piece.to, piece.bytes);
      piece = {*source, *target, Bytes()};
    }
    piece.bytes += workload_.tensors[tensor].bytes;
  }
  copy_piece(copy, piece.from, piece.to, piece.bytes);
}

Transfer Buffers::transfer(const op::Copy& copy) {
  const bool upload = program_.buffers[copy.to].place == Place::Device;
  const BufferId host = upload ? copy.from : copy.to;
  const Place host_place = program_.buffers[host].place;
  if (host_place == Place::Disk || host_place == Place::Device) {
    throw std::logic_error(
        fmt::format("a copy of {} has no end in host memory", program_.buffers[host].name));
  }
  State& device = alive(upload ? copy.to : copy.from);
  if (!copy.blocking) add_once(alive(host).hold_for, copy.stream);
  add_once(device.used_on, copy.stream);
  if (device.block.poisoned.valid()) backend_.stream_wait(copy.stream, device.block.poisoned);

  Bytes bytes;
  for (const TensorId tensor : program_.buffers[copy.from].tensors) bytes += workload_.tensors[tensor].bytes;
  return {.direction = upload ? Direction::Upload : Direction::Download,
          .to = alive(copy.to).block.data,
          .from = alive(copy.from).data,
          .bytes = std::min(bytes, program_.buffers[copy.to].bytes),
          .pinned = host_place != Place::Pageable};
}

WeightView Buffers::view(const Read& read) {
  const Bytes bytes = workload_.tensors[read.tensor].bytes;
  if (!read.buffer.valid()) return {read.tensor, absent_.data, bytes};
  State& state = alive(read.buffer);
  add_once(state.used_on, kComputeStream);
  // A view of shared storage may be in the buffer only as the tensor that it views.
  for (TensorId held = read.tensor; held.valid(); held = workload_.tensors[held].shares) {
    if (const std::optional<Bytes> offset = layout_.offset(read.buffer, held)) {
      return {read.tensor, state.data + offset->count(), std::min(bytes, workload_.tensors[held].bytes)};
    }
  }
  throw std::logic_error(fmt::format("{} is read from buffer {}, which does not hold it",
                                     workload_.tensors[read.tensor].name,
                                     program_.buffers[read.buffer].name));
}

Pool& Buffers::pool_for(BufferId buffer) {
  const Memory memory = memory_for(program_.buffers[buffer].place);
  if (memory == Memory::Device) return device_;
  return memory == Memory::Pinned ? pinned_ : pageable_;
}

Buffers::State& Buffers::alive(BufferId buffer) {
  if (!states_[buffer].alive) {
    throw std::logic_error(
        fmt::format("buffer {} is used while it is not allocated", program_.buffers[buffer].name));
  }
  return states_[buffer];
}

void Buffers::load(BufferId buffer) {
  const std::vector<TensorId>& tensors = program_.buffers[buffer].tensors;
  if (borrowed_[buffer] != 0) {
    states_[buffer] = {.alive = true, .data = weights_.of(tensors.front())};
    return;
  }
  allocate({buffer});
  if (program_.buffers[buffer].place == Place::Disk) {
    for (const TensorId tensor : tensors) {
      disk_.write(buffer.index, layout_.offset(buffer, tensor).value(), weights_.of(tensor),
                  workload_.tensors[tensor].bytes);
    }
    return;
  }
  std::byte* to = states_[buffer].block.data;
  for (const TensorId tensor : tensors)
    to = std::copy_n(weights_.of(tensor), workload_.tensors[tensor].bytes.count(), to);
}

void Buffers::poison(State& state) {
  PoolBlock& block = state.block;
  if (block.data == nullptr) return;
  for (const StreamId stream : state.used_on) {
    backend_.record(last_use_, stream);
    backend_.stream_wait(poison_stream_, last_use_);
  }
  backend_.poison(block.data, block.bytes, poison_stream_);
  if (!block.poisoned.valid()) block.poisoned = backend_.create_event(false);
  backend_.record(block.poisoned, poison_stream_);
}

void Buffers::copy_piece(const op::HostCopy& copy, Bytes from, Bytes to, Bytes bytes) {
  if (bytes == Bytes()) return;
  const std::byte* source = alive(copy.from).data;
  std::byte* target = alive(copy.to).block.data;
  if (program_.buffers[copy.from].place == Place::Disk) {
    disk_.read(copy.from.index, from, target + to.count(), bytes);
  } else if (program_.buffers[copy.to].place == Place::Disk) {
    disk_.write(copy.to.index, to, source + from.count(), bytes);
  } else {
    backend_.host_copy(target + to.count(), source + from.count(), bytes);
  }
}

}  // namespace offsim
