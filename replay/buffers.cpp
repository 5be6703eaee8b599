#include "offsim/replay/buffers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "offsim/schedules/traffic.hpp"

namespace offsim {
namespace {

constexpr Bytes kWrittenState{64};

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
      pageable_(backend, Memory::Pageable, bounds_.pageable),
      absent_on_host_(program.cpu_stream.valid() ? largest_absent_.count() : 0, kPoison) {}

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
  state.written = {};
  if (buffer.place == Place::Disk) return disk_.remove(allocation.buffer.index);
  if (is_in_ring(buffer)) {
    state.data = state.block.data = take_from_ring(buffer);
    return;
  }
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
  const bool is_read = !described.tensors.empty() || described.contents != Contents::Listed;
  if (poison_stream_.valid() && described.place == Place::Device && is_read) poison(state);
  if (described.place != Place::Disk && !is_in_ring(described))
    pool_for(buffer).give_back(state.block, state.hold_for);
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

  Transfer transfer{.direction = upload ? Direction::Upload : Direction::Download,
                    .to = alive(copy.to).block.data,
                    .from = alive(copy.from).data,
                    .bytes = copied_bytes(program_, copy),
                    .pinned = host_place != Place::Pageable};
  const Buffer& on_device = device_side(program_, copy);
  if (on_device.contents != Contents::Listed) {
    states_[copy.to].written = std::min(states_[copy.from].written, transfer.bytes);
  } else if (!on_device.slices.valid()) {
    Bytes held;
    for (const TensorId tensor : program_.buffers[copy.from].tensors) held += workload_.tensors[tensor].bytes;
    transfer.bytes = std::min(held, program_.buffers[copy.to].bytes);
  } else if (const std::optional<Bytes> whole = layout_.offset(host, on_device.tensors.front())) {
    const std::int64_t start = (*whole + start_of(on_device.tensors.front(), on_device.slices)).count();
    transfer.from += upload ? start : 0;
    transfer.to += upload ? 0 : start;
  } else {  // into memory that only stands for the range's home
    transfer.bytes = std::min(transfer.bytes, program_.buffers[host].bytes);
  }
  return transfer;
}

Bytes Buffers::start_of(TensorId tensor, SlicesId range) const {
  const Slices slices = range_of(program_, range);
  return Slices{0, slices.first, slices.of}.share_of(workload_.tensors[tensor].bytes);
}

std::span<std::byte> Buffers::update(const Read& read, StreamId stream) {
  if (!can_reach(program_, read, stream)) return {};
  State& state = alive(read.buffer);
  state.written = std::min(kWrittenState, program_.buffers[read.buffer].bytes);
  return {state.block.data, static_cast<std::size_t>(state.written.count())};
}

WeightView Buffers::view(const Read& read, StreamId stream) {
  const Bytes bytes = weight_bytes_read(workload_, program_, read);
  if (!can_reach(program_, read, stream))
    return {read.tensor, stream == kComputeStream ? absent_.data : absent_on_host_.data(), bytes};
  const Buffer& buffer = program_.buffers[read.buffer];
  State& state = alive(read.buffer);
  add_once(buffer.place == Place::Device ? state.used_on : state.hold_for, stream);
  if (read.kind == ReadKind::Update && state.block.poisoned.valid())
    backend_.stream_wait(stream, state.block.poisoned);
  const bool over_link = read.kind == ReadKind::OverLink;
  if (!read.tensor.valid()) return {read.tensor, state.data, state.written, over_link};
  const Bytes start =
      start_of(read.tensor, range_read(program_, read)) - start_of(read.tensor, buffer.slices);
  // A view of shared storage may be in the buffer only as the tensor that it views.
  for (TensorId held = read.tensor; held.valid(); held = workload_.tensors[held].shares) {
    if (const std::optional<Bytes> offset = layout_.offset(read.buffer, held)) {
      return {read.tensor, state.data + (*offset + start).count(),
              std::clamp(workload_.tensors[held].bytes - start, Bytes(0), bytes), over_link};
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

std::byte* Buffers::take_from_ring(const Buffer& view) {
  State& ring = alive(view.inside);
  if (ring.head + view.bytes > program_.buffers[view.inside].bytes) ring.head = {};
  return ring.block.data + std::exchange(ring.head, ring.head + view.bytes).count();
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
  const auto work = [=, this] {
    if (program_.buffers[copy.from].place == Place::Disk) {
      disk_.read(copy.from.index, from, target + to.count(), bytes);
    } else if (program_.buffers[copy.to].place == Place::Disk) {
      disk_.write(copy.to.index, to, source + from.count(), bytes);
    } else {
      backend_.host_copy(target + to.count(), source + from.count(), bytes);
    }
  };
  if (!copy.stream.valid()) return work();
  backend_.run_on_cpu(work, Nanoseconds(), copy.stream);
}

}  // namespace offsim
