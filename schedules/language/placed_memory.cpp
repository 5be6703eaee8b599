#include "offsim/schedules/language/placed_memory.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace offsim {
namespace {

// A GGUF file that is made from a checkpoint holds only these.
std::vector<TensorId> tensors_of_decoder(const Decoder& decoder) {
  std::set<TensorId> tensors;
  const auto add = [&](const std::vector<DecoderWeight>& weights) {
    for (const DecoderWeight& weight : weights) tensors.insert(weight.tensor);
  };
  add(decoder.input);
  for (const DecoderLayer& layer : decoder.layers) add(layer.weights);
  add(decoder.output);
  return {tensors.begin(), tensors.end()};
}

}  // namespace

PlacedMemory::PlacedMemory(Builder& builder, Weights& weights, ComponentId component,
                           const Placement& placement)
    : builder_(builder),
      workload_(builder.workload()),
      placement_(placement),
      tensors_(placement.micro_batch ? tensors_of_decoder(*workload_.decoder)
                                     : workload_.components[component].tensors),
      host_(workload_.tensors.size()),
      device_(workload_.tensors.size()) {
  for (const TensorId tensor : tensors_) host_[tensor] = std::move(weights.variable(tensor)->data);
  if (!placement.pins_handover) handover_.kind.place = Place::Pageable;
  if (placement.micro_batch || has_ggml_passes(workload_)) {
    builder.load_as_stored(component);
  } else {
    builder.load_on_host(component);
  }
}

void PlacedMemory::set_up() {
  for (const TensorId tensor : tensors_) set_up_weight(tensor);
  const auto hold = [&](Buffer buffer) {
    if (buffer.bytes == Bytes(0)) return BufferId();
    const BufferId id = builder_.declare(std::move(buffer));
    builder_.emit(op::Allocate{id});
    return id;
  };
  const Place host = placement_.home == Place::Disk ? Place::Pageable : Place::PinnedPacked;
  for (const PlacedCache& each : placement_.caches) {
    caches_.push_back(hold({.name = fmt::format("cache of layer {}", caches_.size()),
                            .place = each.on_host ? host : Place::Device,
                            .bytes = each.bytes,
                            .contents = Contents::State}));
  }
  hold({.name = "the runtime's buffers", .place = Place::Pageable, .bytes = placement_.other_host_memory});
}

void PlacedMemory::set_up_weight(TensorId tensor) {
  const bool stays = placement_.prefill.placings[tensor] == Placing::Resident &&
                     placement_.decode.placings[tensor] == Placing::Resident;
  if (stays || is_duplicated(tensor)) device_[tensor] = builder_.upload(host_[tensor], kComputeStream, true);
  const auto other = placement_.other_homes.find(tensor);
  const Place home = other != placement_.other_homes.end() ? other->second : placement_.home;
  if (stays) {
    host_[tensor] = nullptr;
  } else if (home != Place::Disk) {
    host_[tensor] = builder_.host_copy(host_[tensor], {tensor}, home);
  }
}

bool PlacedMemory::arrange(const Phase& phase, Sizes sizes) {
  if (sizes.streamed <= sizes.working) sizes.streamed = Bytes(0);
  const bool has_new_pool = experts_.bytes != sizes.experts;
  const auto is_wanted = [&](TensorId tensor) {
    return phase.placings[tensor] == Placing::Resident || is_duplicated(tensor);
  };
  const std::array pools{std::pair(&working_, sizes.working), std::pair(&streamed_, sizes.streamed),
                         std::pair(&experts_, sizes.experts)};
  // All that goes is freed before anything comes.
  bool has_freed = false;
  for (const auto& [pool, bytes] : pools) {
    if (pool->bytes == bytes || !pool->buffer.valid()) continue;
    resize(*pool, Bytes(0));
    has_freed = true;
  }
  for (const TensorId tensor : tensors_) {
    if (!is_wanted(tensor) && std::exchange(device_[tensor], nullptr)) has_freed = true;
  }
  if (has_freed) builder_.emit(op::EmptyCache{});
  for (const auto& [pool, bytes] : pools) resize(*pool, bytes);
  for (const TensorId tensor : tensors_) {
    if (is_wanted(tensor) && !device_[tensor])
      device_[tensor] = builder_.upload(host_[tensor], kComputeStream, false);
  }
  return has_new_pool && sizes.experts > Bytes(0);
}

bool PlacedMemory::is_duplicated(TensorId tensor) const {
  return std::ranges::count(placement_.duplicated, tensor) > 0;
}

BufferId PlacedMemory::cache(std::int32_t layer) const {
  return layer != kNoCache && layer < std::ssize(caches_) ? caches_[layer] : BufferId();
}

BufferId PlacedMemory::view(const Block& pool, TensorId tensor, SlicesId range, Bytes bytes) {
  BufferId& id = views_[{pool.buffer, tensor, range}];
  if (id.valid()) return id;
  return id = builder_.declare({.name = workload_.tensors[tensor].name,
                                .bytes = bytes,
                                .tensors = {tensor},
                                .inside = pool.buffer,
                                .anywhere = pool.buffer.valid(),
                                .slices = range});
}

BufferId PlacedMemory::streamed_view(TensorId tensor, SlicesId range, Bytes bytes) {
  return view(stream_pool(), tensor, range, bytes);
}

BufferId PlacedMemory::cached_view(TensorId tensor, SlicesId range, Bytes bytes) {
  return view(experts_, tensor, range, bytes);
}

BufferId PlacedMemory::streamed_cache(std::int32_t layer, Bytes bytes) {
  BufferId& id = streamed_caches_[{working_.buffer, layer, bytes}];
  if (id.valid()) return id;
  const bool has_room = bytes <= working_.bytes;
  return id = builder_.declare({.name = fmt::format("cache of layer {}", layer),
                                .bytes = bytes,
                                .inside = has_room ? working_.buffer : BufferId(),
                                .contents = Contents::State});
}

BufferId PlacedMemory::device_handover(Bytes bytes) {
  BufferId& id = device_handovers_[{working_.buffer, bytes}];
  if (id.valid()) return id;
  return id = builder_.declare({.name = "handover",
                                .bytes = bytes,
                                .inside = bytes <= working_.bytes ? working_.buffer : BufferId(),
                                .contents = Contents::Handover});
}

void PlacedMemory::resize(Block& block, Bytes bytes) {
  if (block.bytes == bytes) return;
  if (block.buffer.valid()) builder_.emit(op::Free{std::exchange(block.buffer, BufferId())});
  block.bytes = block.kind.bytes = bytes;
  if (bytes == Bytes(0)) return;
  BufferId& id = blocks_[{&block, bytes}];
  if (!id.valid()) id = builder_.declare(block.kind);
  builder_.emit(op::Allocate{block.buffer = id});
}

BufferId PlacedMemory::at_least(Block& block, Bytes bytes) {
  resize(block, std::max({block.bytes, bytes, Bytes(1)}));
  return block.buffer;
}

void PlacedMemory::describe(State& state) const {
  for (const Block* block : {&working_, &streamed_, &experts_, &handover_, &swap_})
    state.push_back(block->buffer.index);
}

}  // namespace offsim
