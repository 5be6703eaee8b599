#include "offsim/schedules/policies/comfyui/loaders.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <tuple>
#include <utility>
#include <vector>

#include "offsim/schedules/policies/comfyui/memory.hpp"
#include "offsim/schedules/policies/mover.hpp"

namespace offsim::comfyui {
namespace {

// An operator that is not on the device takes the next stream in turn, and uploads its own weights.
class OperatorLoader : public Mover {
 public:
  OperatorLoader(const Target& target, Layout layout)
      : Mover(target, std::move(layout.operators)), layout_(std::move(layout)), stays_(count(), false) {
    for (std::int64_t index = 0; index < target.options.count("async_offload"); ++index)
      streams_.push_back(stream(index == 0 ? "copy" : fmt::format("copy {}", index + 1)));
    if (streams_.empty()) streams_.push_back(kComputeStream);
    for (const std::size_t unit : layout_.resident) stays_[unit] = true;
  }

  void after_forward(ModuleId module) {
    const auto unit = unit_at(module);
    if (unit && !stays_[*unit]) drop(*unit);
  }

  void describe(State& state) const {
    Mover::describe(state);
    state.push_back(static_cast<std::int64_t>(current_));
  }

 protected:
  [[nodiscard]] bool is_async() const { return streams_.front() != kComputeStream; }
  [[nodiscard]] StreamId current_stream() const { return streams_[current_]; }

  // The stream that it leaves waits for all the kernels so far.
  void take_next_stream() {
    if (is_async()) wait_stream(current_stream(), kComputeStream);
    current_ = (current_ + 1) % streams_.size();
  }

  void await_stream() {
    if (is_async()) wait_stream(kComputeStream, current_stream());
  }

  Storage occupy(BufferId buffer, StreamId pool) {
    builder_.emit(op::Allocate{buffer, pool});
    const auto block = std::make_shared<const Block>(Block{buffer});
    return {block.get(),
            [block, &builder = builder_](const Block*) { builder.emit(op::Free{block->buffer}); }};
  }

  [[nodiscard]] bool may_pin(std::size_t unit) const {
    return !layout_.pin_limit || pinned_ + bytes(unit) <= *layout_.pin_limit;
  }

  const Layout layout_;
  std::vector<bool> stays_;
  std::vector<StreamId> streams_;
  std::size_t current_ = 0;  // of `streams_`
  std::size_t turns_ = 0;    // of this component, that have ended
  Bytes pinned_;
};

// Resident operators are uploaded before the model runs, and copied back when another model needs the room.
class EstimateLoader : public OperatorLoader {
 public:
  using OperatorLoader::OperatorLoader;

  // Registering memory in place pins it at its exact size.
  void set_up() {
    for (const std::size_t unit : layout_.streamed) {
      if (!may_pin(unit)) continue;
      store(unit, Place::PinnedPacked);
      pinned_ += bytes(unit);
    }
  }

  void load() {
    keep_for_good(rest());
    for (const std::size_t unit : layout_.resident) keep_for_good(unit);
  }

  void unload() {
    synchronize();
    in_use_.clear();
    const Bytes kept = layout_.device_kept[turns_++];
    Bytes held = division().rest.bytes;
    for (const std::size_t unit : layout_.resident) held += bytes(unit);
    for (auto unit = layout_.resident.rbegin(); unit != layout_.resident.rend() && held > kept; ++unit) {
      move_to_host(*unit);
      held -= bytes(*unit);
    }
    if (held > kept) move_to_host(rest());
    builder_.emit(op::EmptyCache{});
  }

  void before_forward(ModuleId module) {
    const auto unit = unit_at(module);
    if (!unit || stays_[*unit] || pieces(*unit).empty()) return;
    builder_.work({.hooks = 1});
    take_next_stream();
    in_use_.erase(current_);
    upload(*unit, current_stream());
    await_stream();
  }

  // Kernels still read the block that is freed, and no other stream may take it before this one's next turn.
  void after_forward(ModuleId module) {
    OperatorLoader::after_forward(module);
    const auto unit = unit_at(module);
    if (!unit || stays_[*unit] || pieces(*unit).empty() || streams_.size() < 2) return;
    in_use_.erase(current_);
    BufferId& block = freed_blocks_[{*unit, current_}];
    if (!block.valid()) block = builder_.declare({.name = "freed block", .bytes = bytes(*unit)});
    in_use_[current_] = {*unit, occupy(block, current_stream())};
  }

  void describe(State& state) const {
    OperatorLoader::describe(state);
    for (const auto& [stream, held] : in_use_)
      state.push_back(static_cast<std::int64_t>(held.first * streams_.size() + stream));
  }

 private:
  void move_to_host(std::size_t unit) {
    for (Piece& piece : pieces(unit)) piece.host = builder_.download(piece.device, true);
    drop(unit);
  }

  std::map<std::pair<std::size_t, std::size_t>, BufferId> freed_blocks_;  // by operator and stream
  std::map<std::size_t, std::pair<std::size_t, Storage>> in_use_;  // by stream: the operator, and its block
};

// Each operator has an address in its model's range. Those that stay are uploaded when they are first called,
// and lose their pages with no copy back. The others pass through one cast buffer for each stream.
class DynamicLoader : public OperatorLoader {
 public:
  DynamicLoader(const Target& target, Layout layout)
      : OperatorLoader(target, std::move(layout)),
        has_staging_(is_async() && !target.options.flag("disable_pinned_memory")),
        addresses_(count()),
        unpinned_(count()) {
    if (layout_.is_mapped) builder_.load_as_stored(target.component);
    const Bytes region_bytes(all_bytes(division()).count() / kMostRegions);
    for (const std::size_t unit : layout_.resident) {
      if (regions_.empty() || regions_.back().bytes > region_bytes) regions_.emplace_back();
      regions_.back().units.push_back(unit);
      regions_.back().bytes += bytes(unit);
    }
    for (Region& region : regions_) give_addresses(region);
    for (std::size_t index = 0; index < streams_.size(); ++index)
      buffers_.push_back(
          {builder_.declare({.name = "cast buffer", .bytes = layout_.cast_buffer}), builder_.new_event()});
  }

  // ComfyUI pins an operator at its first call, and a later prompt finds it pinned.
  void set_up() {
    for (const std::size_t unit : layout_.streamed) {
      if (layout_.keeps_pins) pin(unit);
    }
  }

  void load() {
    keep(rest());
    for (Region& region : regions_) {
      if (!region.pages) region.pages = occupy(region.buffer, streams_.front());
    }
    for (std::size_t index = 0; index < buffers_.size() && !layout_.streamed.empty(); ++index)
      buffers_[index].memory = occupy(buffers_[index].cast_buffer, streams_[index]);
    if (workload_.components.size() == 1) finish_warm_up();
  }

  void unload() {
    synchronize();
    const std::size_t turn = turns_++;
    largest_.reset();
    for (StreamBuffers& own : buffers_) own.memory = nullptr;
    Bytes held = division().rest.bytes;
    if (held > layout_.device_kept[turn]) drop(rest());
    for (Region& region : regions_) {
      held += region.bytes;
      if (held <= layout_.device_kept[turn]) continue;
      for (const std::size_t unit : region.units) drop(unit);
      region.pages = nullptr;
    }
    builder_.emit(op::EmptyCache{});
    for (const std::size_t unit : std::views::reverse(layout_.streamed)) {
      if (!layout_.keeps_pins && pinned_ > layout_.pinned_kept[turn]) unpin(unit);
    }
  }

  void before_forward(ModuleId module) {
    const auto unit = unit_at(module);
    if (!unit || pieces(*unit).empty()) return;
    if (present(*unit)) return builder_.work({.tensors = static_cast<std::int32_t>(pieces(*unit).size())});
    builder_.work({.hooks = 1});
    take_next_stream();
    if (!stays_[*unit]) {
      if (unit == largest_) take_next_stream();
      note_size(*unit);
      pin(*unit);
    }
    send(*unit);
    await_stream();
  }

  void describe(State& state) const {
    OperatorLoader::describe(state);
    state.push_back(static_cast<std::int64_t>(largest_.value_or(count())));
    for (const StreamBuffers& own : buffers_) state.push_back(own.is_staging ? 1 : 0);
  }

 private:
  // Pages are taken and given up in runs, which spares the program a buffer for each.
  static constexpr std::int64_t kMostRegions = 32;

  struct Region {
    std::vector<std::size_t> units;
    Bytes bytes;
    BufferId buffer;
    Storage pages;
  };

  struct StreamBuffers {
    BufferId cast_buffer;
    EventId staged;
    bool is_staging = false;
    Storage memory;
  };

  struct Address {
    BufferId buffer;
    Bytes offset;
  };

  void give_addresses(Region& region) {
    region.buffer = builder_.declare({.name = "pages of weights", .bytes = region.bytes});
    Bytes offset;
    for (const std::size_t unit : region.units) {
      addresses_[unit] = {region.buffer, offset};
      offset += bytes(unit);
    }
  }

  // A lone model starts as its first pass leaves it, since every policy loads resident weights in the set-up.
  void finish_warm_up() {
    for (const std::size_t unit : layout_.resident) {
      send(unit);
      if (layout_.is_mapped) continue;
      for (Piece& piece : pieces(unit)) piece.host = nullptr;
    }
    for (const std::size_t unit : layout_.streamed) note_size(unit);
    synchronize();
  }

  void note_size(std::size_t unit) {
    if (!largest_ || bytes(unit) > bytes(*largest_)) largest_ = unit;
  }

  BufferId view_at(Address address, const Piece& piece, Bytes size) {
    BufferId& view = views_[{address.buffer, piece.tensors.front(), piece.tensors.size()}];
    if (view.valid()) return view;
    return view = builder_.declare({.name = workload_.tensors[piece.tensors.front()].name,
                                    .bytes = size,
                                    .tensors = piece.tensors,
                                    .inside = address.buffer,
                                    .offset = address.offset});
  }

  // What is not pinned passes through the stream's pinned buffer, once the last upload from there has ended.
  void send(std::size_t unit) {
    StreamBuffers& own = buffers_[current_];
    const bool is_staged = has_staging_ && !is_pinned(unit);
    if (is_staged && own.is_staging) builder_.emit(op::HostWaitEvent{own.staged});
    Address address = stays_[unit] ? addresses_[unit] : Address{own.cast_buffer};
    for (Piece& piece : pieces(unit)) {
      Storage source = piece.host;
      if (is_staged) {
        source = builder_.allocate(piece.tensors, Place::Pinned, current_stream());
        builder_.emit(op::HostCopy{piece.host->buffer, source->buffer});
      }
      Bytes size;
      for (const TensorId tensor : piece.tensors) size += workload_.tensors[tensor].bytes;
      point_at(piece, occupy(view_at(address, piece, size), current_stream()));
      builder_.emit(op::Copy{source->buffer, piece.device->buffer, current_stream(), false});
      address.offset += size;
    }
    set_present(unit);
    if (!is_staged) return;
    builder_.emit(op::RecordEvent{own.staged, current_stream()});
    own.is_staging = true;
  }

  bool is_pinned(std::size_t unit) { return pieces(unit).front().host->place == Place::PinnedPacked; }

  // An operator's weight and bias are pinned together, and then take one copy.
  void pin(std::size_t unit) {
    if (is_pinned(unit) || !may_pin(unit)) return;
    Piece pinned{.tensors = division().units[unit].tensors};
    pinned.host = builder_.allocate(pinned.tensors, Place::PinnedPacked);
    for (const Piece& piece : pieces(unit))
      builder_.emit(op::HostCopy{piece.host->buffer, pinned.host->buffer});
    unpinned_[unit] = std::exchange(pieces(unit), {pinned});
    if (!layout_.is_mapped) unpinned_[unit].clear();
    pinned_ += bytes(unit);
  }

  void unpin(std::size_t unit) {
    if (unpinned_[unit].empty()) return;
    pieces(unit) = std::exchange(unpinned_[unit], {});
    pinned_ -= bytes(unit);
  }

  const bool has_staging_;
  std::vector<Region> regions_;
  std::vector<StreamBuffers> buffers_;
  std::vector<Address> addresses_;  // of the operators that stay
  std::map<std::tuple<BufferId, TensorId, std::size_t>, BufferId> views_;
  std::vector<std::vector<Piece>> unpinned_;  // a pinned operator's pieces of the checkpoint
  std::optional<std::size_t> largest_;        // that was streamed in this turn; it skips a stream
};

}  // namespace

Hooks hooks(const Target& target) {
  const Workload& workload = target.builder.workload();
  Layout layout = lay_out(workload, target.component, target.options);
  const std::string& name = workload.components[target.component].name;
  const Rework& rework = layout.rework;
  replace_passes(target.builder, target.component, rework, layout.activations);
  if (!rework.type.empty() && !name.starts_with("text_encoder"))
    target.builder.note(fmt::format("ComfyUI computes {} in {} on this GPU", name, rework.type));
  if (rework.is_tiled()) {
    target.builder.note(fmt::format(
        "ComfyUI runs out of memory in {} and starts again in tiles, which is {:.2g} times the work", name,
        rework.times));
  }
  if (is_dynamic(target.options) && is_quantized_while_loading(workload.components[target.component])) {
    target.builder.note(
        "dynamic VRAM moves weights as the checkpoint holds them, so load one that is saved in this type; "
        "it is mapped, and needs less RAM than the copies counted here");
  }
  return is_dynamic(target.options) ? hooks_of<DynamicLoader>(target, std::move(layout))
                                    : hooks_of<EstimateLoader>(target, std::move(layout));
}

}  // namespace offsim::comfyui
