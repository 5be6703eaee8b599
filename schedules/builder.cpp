#include "offsim/schedules/builder.hpp"

#include <algorithm>

#include "offsim/schedules/loading.hpp"

namespace offsim {

Buffer buffer_for(const Workload& workload, std::span<const TensorId> tensors, Place place) {
  Buffer buffer{.name = workload.tensors[tensors.front()].name,
                .place = place,
                .tensors = {tensors.begin(), tensors.end()}};
  if (tensors.size() > 1) buffer.name += " and " + std::to_string(tensors.size() - 1) + " more";
  for (const TensorId tensor : tensors) buffer.bytes += workload.tensors[tensor].bytes;
  return buffer;
}

struct Builder::OwnedBlock : Block {
  OwnedBlock(Builder& owner, Block block) : Block(block), builder(owner) {
    builder.uses_[buffer].alive = true;
  }
  OwnedBlock(const OwnedBlock&) = delete;
  OwnedBlock& operator=(const OwnedBlock&) = delete;
  ~OwnedBlock() {
    builder.uses_[buffer].alive = false;
    builder.emit(op::Free{buffer});
  }

  Builder& builder;
};

Builder::Builder(const Workload& workload) : workload_(workload), first_buffers_(workload.tensors.size()) {
  program_.streams.add("compute");
  // Pageable, pinned and on the device, and room for the activations.
  program_.buffers.reserve(4 * workload.tensors.size());
}

StreamId Builder::stream(const std::string& name) {
  const auto found = std::find(program_.streams.begin(), program_.streams.end(), name);
  if (found == program_.streams.end()) return program_.streams.add(name);
  return StreamId(found - program_.streams.begin());
}

StreamId Builder::cpu_stream() { return program_.cpu_stream = stream("CPU"); }

StreamId Builder::reader_stream() { return program_.reader_stream = stream("reader"); }

SlicesId Builder::slices(Slices range) {
  SlicesId& id = slices_[range];
  if (!id.valid()) id = program_.slices.add(range);
  return id;
}

KernelId Builder::add_kernel(Kernel kernel) {
  program_.kernels.push_back(std::move(kernel));
  return KernelId(workload_.kernels.size() + program_.kernels.size() - 1);
}

void Builder::tally_experts(std::int64_t read, std::int64_t present) {
  body_.experts_read += read;
  body_.experts_present += present;
}

EventId Builder::new_event() { return EventId(program_.event_count++); }

void Builder::note(std::string text) { program_.notes.push_back(std::move(text)); }

void Builder::mark_looked_ahead() {
  program_.looked_ahead = true;
  note("the policy looked ahead at the calls still to come, which a live model may not know");
}

void Builder::work(op::HostWork amount) {
  auto* previous = body_.ops.empty() ? nullptr : std::get_if<op::HostWork>(&body_.ops.back());
  if (previous == nullptr) return emit(amount);
  previous->hooks += amount.hooks;
  previous->tensors += amount.tensors;
  previous->parameters += amount.parameters;
}

void Builder::launch(KernelId kernel, std::span<const Read> reads, StreamId stream) {
  emit(op::Launch{kernel, static_cast<std::int32_t>(body_.reads.size()),
                  static_cast<std::int32_t>(reads.size()), stream});
  body_.reads.insert(body_.reads.end(), reads.begin(), reads.end());
}

BufferId Builder::declare(Buffer buffer) {
  uses_.push_back({.place = buffer.place,
                   .sole_tensor = buffer.tensors.size() == 1 ? buffer.tensors.front() : TensorId()});
  return program_.buffers.add(std::move(buffer));
}

BufferId Builder::activation(std::int32_t slot, Bytes bytes) {
  BufferId& buffer = activations_[{slot, bytes}];
  if (!buffer.valid()) buffer = declare({.name = "activation " + std::to_string(slot), .bytes = bytes});
  return buffer;
}

Storage Builder::acquire(std::span<const TensorId> tensors, Place place) {
  const TensorId first = tensors.front();
  const auto serves = [&](BufferId id) {
    const BufferUse& use = uses_[id];
    if (use.alive || use.place != place) return false;
    return tensors.size() == 1 ? use.sole_tensor.valid()
                               : std::ranges::equal(program_.buffers[id].tensors, tensors);
  };
  BufferId previous;
  BufferId buffer = first_buffers_[first];
  while (buffer.valid() && !serves(buffer)) previous = std::exchange(buffer, uses_[buffer].next);
  if (!buffer.valid()) {
    buffer = declare(buffer_for(workload_, tensors, place));
    (previous.valid() ? uses_[previous].next : first_buffers_[first]) = buffer;
  }
  return std::allocate_shared<OwnedBlock>(std::pmr::polymorphic_allocator<>(&blocks_), *this,
                                          Block{buffer, place});
}

Storage Builder::loaded(TensorId tensor) {
  Storage storage = acquire({&tensor, 1}, Place::Pageable);
  program_.loaded.push_back(storage->buffer);
  return storage;
}

void Builder::map_tensors(const Component& component) {
  if (!has_checkpoint(workload_)) return;
  for (const TensorId tensor : component.tensors) {
    if (workload_.tensors[tensor].kind != TensorKind::TransientBuffer)
      program_.mapped.push_back(first_buffers_[tensor]);
  }
}

void Builder::load_mapped(ComponentId id) {
  const Component& component = workload_.components[id];
  if (!component.quantization.while_loading) map_tensors(component);
}

void Builder::load_as_stored(ComponentId id) { map_tensors(workload_.components[id]); }

void Builder::load_pretrained(ComponentId id) {
  const Component& component = workload_.components[id];
  if (!pretrained_copies(component)) map_tensors(component);
  program_.loading_device += loading_device_bytes(workload_, id);
}

void Builder::load_resident(ComponentId id) {
  const Component& component = workload_.components[id];
  if (!pretrained_copies(component) || is_quantized_on_device(component)) map_tensors(component);
  program_.loading_device += loading_device_bytes(workload_, id);
}

void Builder::load_on_host(ComponentId id) {
  const Component& component = workload_.components[id];
  if (!pretrained_copies(component)) map_tensors(component);
  if (loading_device_bytes(workload_, id) > Bytes(0))
    note(
        R"(load bitsandbytes' weights with device_map="cpu", or from_pretrained puts them all on the device first)");
}

Storage Builder::allocate(const std::vector<TensorId>& tensors, Place place, StreamId pool) {
  Storage storage = acquire(tensors, place);
  emit(op::Allocate{storage->buffer, pool});
  return storage;
}

Storage Builder::copy(const Storage& source, Place place, StreamId stream, bool blocking) {
  const TensorId sole = uses_[source->buffer].sole_tensor;
  Storage target =
      sole.valid() ? acquire({&sole, 1}, place) : acquire(program_.buffers[source->buffer].tensors, place);
  emit(op::Allocate{target->buffer, stream});
  emit(op::Copy{source->buffer, target->buffer, stream, blocking});
  return target;
}

Storage Builder::upload(const Storage& source, StreamId stream, bool blocking) {
  return on_device(source) ? source : copy(source, Place::Device, stream, blocking);
}

Storage Builder::download(const Storage& source, bool blocking) {
  if (!on_device(source)) return source;
  // PyTorch gives a non-blocking download a pinned destination.
  return copy(source, blocking ? Place::Pageable : Place::Pinned, kComputeStream, blocking);
}

Storage Builder::host_copy(const Storage& source, const std::vector<TensorId>& tensors, Place place) {
  Storage target = allocate(tensors, place);
  emit(op::HostCopy{source->buffer, target->buffer});
  return target;
}

Storage Builder::pin(const Storage& source) {
  if (source->place == Place::Pinned) return source;
  const std::vector<TensorId> tensors = program_.buffers[source->buffer].tensors;  // the table may grow
  return host_copy(source, tensors, Place::Pinned);
}

// A copy, so that the next body is written where there is room already.
Body Builder::take_body() {
  Body body = body_;
  body_.ops.clear();
  body_.reads.clear();
  body_.experts_read = body_.experts_present = 0;
  return body;
}

void Builder::describe(State& state) const {
  for (BufferId buffer(0); buffer.index < std::ssize(uses_); ++buffer.index) {
    if (uses_[buffer].alive) state.push_back(buffer.index);
  }
  state.push_back(-1);
}

}  // namespace offsim
