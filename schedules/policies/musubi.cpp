#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/policies/mover.hpp"
#include "offsim/schedules/policies/musubi_models.hpp"

// musubi-tuner's block swap in inference. Each block list has an offloader of its own.
namespace offsim::musubi {
namespace {

std::vector<List> lists_of(const Target& target) {
  const Options& options = target.options;
  return Swappable(target.builder.workload(), target.component, options.flag("block_swap_h2d_only"))
      .split(options.count("blocks_to_swap"));
}

// Only the weights of Linear layers move.
Division division_of(const Workload& workload, ComponentId component) {
  Table<TensorId, bool> moves(workload.tensors.size(), false);
  for (const ModuleId id : workload.components[component].modules) {
    if (workload.modules[id].kind != ModuleKind::Linear) continue;
    for (const TensorId tensor : workload.modules[id].tensors)
      moves[tensor] = !workload.tensors[tensor].name.ends_with("bias");
  }
  return without(workload,
                 divide(workload, component, end_to_end(Swappable(workload, component, false).blocks)),
                 [&](TensorId tensor) { return !moves[tensor]; });
}

std::string stream_name(std::size_t list) { return list == 0 ? "copy" : fmt::format("copy {}", list + 1); }

// A finished block is copied back, and another takes its memory. The runtime does that on a worker thread.
// Here the main thread does the worker's host copies, at the point where it would wait for them.
class BlockSwapper : public Mover {
 public:
  explicit BlockSwapper(const Target& target)
      : Mover(target, division_of(target.builder.workload(), target.component)),
        pinned_(target.options.flag("use_pinned_memory_for_block_swap")),
        staged_(builder_.new_event()) {
    ComponentId previous;
    for (const Stage& stage : workload_.stages) {
      if (std::exchange(previous, stage.component) != target.component && stage.component == target.component)
        ++turns_left_;
    }
    for (const List& list : lists_of(target)) {
      workers_.push_back({list, stream(stream_name(workers_.size()))});
      for (std::size_t block = 0; block < list.size; ++block)
        blocks_.push_back({workers_.size() - 1, builder_.new_event()});
    }
  }

  void set_up() {
    for (std::size_t unit = 0; pinned_ && unit < count(); ++unit) {
      if (starts_on_host(unit)) store(unit, Place::Pinned);
    }
  }

  void load() {
    keep(rest());
    for (Worker& worker : workers_) worker.jobs.clear();
    for (std::size_t unit = 0; unit < count(); ++unit) {
      blocks_[unit].replaces.reset();
      if (starts_on_host(unit)) continue;
      upload(unit, workers_[blocks_[unit].worker].stream, true);
      if (!pinned_) continue;
      for (Piece& piece : pieces(unit)) piece.host = nullptr;
    }
  }

  // The scripts delete a model that has done its work, and otherwise move it to the host.
  void unload() {
    synchronize();
    --turns_left_;
    for (std::size_t unit = 0; unit < count(); ++unit) {
      for (Piece& piece : pieces(unit)) {
        if (!piece.host && turns_left_ > 0) piece.host = builder_.download(piece.device, true);
      }
      drop(unit);
    }
    Mover::unload();
  }

  void enter(std::size_t unit) {
    Block& block = blocks_[unit];
    Worker& worker = workers_[block.worker];
    const auto concerns = [&](const Job& job) { return job.in == unit || job.out == unit; };
    for (; std::ranges::any_of(worker.jobs, concerns); worker.jobs.pop_front()) swap_through_staging(worker);
    if (!block.replaces) return;
    if (pinned_) builder_.emit(op::HostWaitEvent{blocks_[*block.replaces].finished});
    await(unit);
    block.replaces.reset();
  }

  void leave(std::size_t unit) {
    Worker& worker = workers_[blocks_[unit].worker];
    const std::optional<std::size_t> successor = successor_of(worker.list, unit - worker.list.first);
    if (!successor || !present(unit)) return;
    const Job job{unit, worker.list.first + *successor};
    if (present(job.in) && std::ranges::count(worker.jobs, job.in, &Job::out) == 0) return;  // out of order
    builder_.emit(op::RecordEvent{blocks_[unit].finished, kComputeStream});
    blocks_[job.in].replaces = unit;
    pinned_ ? swap_pinned(job, worker.stream) : worker.jobs.push_back(job);
  }

  void describe(State& state) const {
    Mover::describe(state);
    for (const Block& block : blocks_)
      state.push_back(static_cast<std::int64_t>(block.replaces.value_or(count())));
    for (const Worker& worker : workers_) {
      for (const Job& job : worker.jobs) state.push_back(static_cast<std::int64_t>(job.out));
    }
  }

 private:
  struct Job {
    std::size_t out = 0;
    std::size_t in = 0;
  };
  struct Worker {
    List list;
    StreamId stream;
    std::deque<Job> jobs;
  };
  struct Block {
    std::size_t worker = 0;
    EventId finished;
    std::optional<std::size_t> replaces;  // while its swap has not been waited for
  };

  [[nodiscard]] bool starts_on_host(std::size_t unit) const {
    const List& list = workers_[blocks_[unit].worker].list;
    return unit - list.first >= list.size - list.swapped;
  }

  static std::optional<std::size_t> successor_of(const List& list, std::size_t block) {
    const std::size_t staying = list.size - list.swapped;
    if (list.swapped == 0) return std::nullopt;
    if (list.swapped >= list.size / 2 || block < list.swapped) return (block + staying) % list.size;
    return block >= staying ? std::optional(block - staying) : std::nullopt;
  }

  // The pinned buffers of the block that came in last take the one that goes out.
  void swap_pinned(const Job& job, StreamId stream) {
    builder_.emit(op::StreamWait{stream, blocks_[job.out].finished});
    for (Piece& piece : pieces(job.out)) {
      piece.host = builder_.allocate(piece.tensors, Place::Pinned, stream);
      builder_.emit(op::Copy{piece.device->buffer, piece.host->buffer, stream, false});
    }
    drop(job.out);
    prefetch(job.in, stream);
    for (Piece& piece : pieces(job.in)) piece.host = nullptr;
  }

  void swap_through_staging(const Worker& worker) {
    const Job& job = worker.jobs.front();
    std::vector<Piece>& out = pieces(job.out);
    std::vector<Piece>& in = pieces(job.in);
    const bool leaves = present(job.out);
    const bool arrives = !present(job.in);
    builder_.emit(op::HostWaitEvent{blocks_[job.out].finished});
    for (std::size_t index = 0; index < std::max(out.size(), in.size()); ++index) {
      Storage leaving;
      Storage arriving;
      if (leaves && index < out.size()) {
        leaving = builder_.allocate(out[index].tensors, Place::Pinned);
        builder_.emit(op::Copy{out[index].device->buffer, leaving->buffer, worker.stream, false});
        point_at(out[index], nullptr);
      }
      builder_.emit(op::RecordEvent{staged_, worker.stream});
      if (arrives && index < in.size()) arriving = builder_.pin(in[index].host);
      builder_.emit(op::HostWaitEvent{staged_});
      if (arriving) point_at(in[index], builder_.upload(arriving, worker.stream, false));
      if (leaving) builder_.emit(op::HostCopy{leaving->buffer, out[index].host->buffer});
    }
    drop(job.out);
    set_present(job.in);
    record_arrival(job.in, worker.stream);
  }

  const bool pinned_;
  const EventId staged_;
  int turns_left_ = 0;
  std::vector<Worker> workers_;
  std::vector<Block> blocks_;
};

std::vector<std::size_t> evenly_spaced(const List& list) {
  std::vector<std::size_t> units;
  units.reserve(list.swapped);
  for (std::size_t index = 0; index < list.swapped; ++index)
    units.push_back(list.first + (2 * index + 1) * list.size / (2 * list.swapped));
  return units;
}

// Evenly spaced blocks pass through a ring of slots, and nothing is copied back. A block stays in its slot
// until another takes it.
class UploadOnly : public Mover {
 public:
  explicit UploadOnly(const Target& target)
      : Mover(target, division_of(target.builder.workload(), target.component)), ring_of_(count()) {
    const auto slots = static_cast<std::size_t>(target.options.count("block_swap_ring_size"));
    for (const List& list : lists_of(target)) {
      rings_.push_back({evenly_spaced(list), stream(stream_name(rings_.size()))});
      Ring& ring = rings_.back();
      ring.slots.resize(std::min(slots, ring.units.size()));
      for (const std::size_t unit : ring.units) ring_of_[unit] = rings_.size() - 1;
    }
  }

  void set_up() {
    for (std::size_t unit = 0; unit < count(); ++unit) {
      if (ring_of_[unit]) store(unit, Place::Pinned, Packing::EachType);
    }
  }

  void load() {
    for (std::size_t unit = 0; unit <= count(); ++unit) {
      if (unit == rest() || !ring_of_[unit]) keep(unit);
    }
    for (Ring& ring : rings_) fill_from_start(ring);
  }

  void enter(std::size_t unit) {
    if (!ring_of_[unit]) return;
    Ring& ring = rings_[*ring_of_[unit]];
    fill(ring, rank_of(ring, unit));
    await(unit);
  }

  void leave(std::size_t unit) {
    if (!ring_of_[unit]) return;
    Ring& ring = rings_[*ring_of_[unit]];
    const std::size_t rank = rank_of(ring, unit);
    if (rank + ring.slots.size() < ring.units.size()) fill(ring, rank + ring.slots.size());
    if (rank + 1 == ring.units.size()) fill_from_start(ring);
  }

 private:
  struct Ring {
    std::vector<std::size_t> units;
    StreamId stream;
    std::vector<std::optional<std::size_t>> slots;  // the unit that each got last
  };

  static std::size_t rank_of(const Ring& ring, std::size_t unit) {
    return std::ranges::lower_bound(ring.units, unit) - ring.units.begin();
  }

  void fill_from_start(Ring& ring) {
    for (std::size_t rank = 0; rank < ring.slots.size(); ++rank) fill(ring, rank);
  }

  void fill(Ring& ring, std::size_t rank) {
    const std::size_t unit = ring.units[rank];
    if (present(unit)) return;
    if (const auto replaced = std::exchange(ring.slots[rank % ring.slots.size()], unit)) {
      drop(*replaced);
      wait_stream(ring.stream, kComputeStream);
    }
    prefetch(unit, ring.stream);
  }

  std::vector<Ring> rings_;
  std::vector<std::optional<std::size_t>> ring_of_;
};

Hooks hooks(const Target& target) {
  return target.options.flag("block_swap_h2d_only") ? denoiser_hooks<UploadOnly>(target)
                                                    : denoiser_hooks<BlockSwapper>(target);
}

void settle(const Workload& workload, const std::vector<ComponentId>& components, Options& options,
            std::vector<std::string>& notes) {
  const bool upload_only = options.flag("block_swap_h2d_only");
  std::size_t most = kMaxModulesOrTensors;
  for (const ComponentId component : denoisers_among(workload, components))
    most = std::min(most, Swappable(workload, component, upload_only).most());
  if (!options.has("blocks_to_swap")) options.set("blocks_to_swap", std::to_string(most));
  if (static_cast<std::size_t>(options.count("blocks_to_swap")) > most) {
    throw RejectedOptions(
        fmt::format("musubi blocks_to_swap is {}, but this model can swap at most {}; lower it",
                    options.text("blocks_to_swap"), most));
  }
  if (upload_only && !options.flag("use_pinned_memory_for_block_swap")) {
    options.set("use_pinned_memory_for_block_swap", "true");
    notes.emplace_back("musubi block_swap_h2d_only is modelled with pinned memory only");
  }
}

bool has_quantized_encoder(const Workload& workload) {
  const std::string_view denoiser = model_class(workload, main_component(workload));
  return std::ranges::any_of(workload.components.ids(), [&](ComponentId id) {
    return model_class(workload, id) != denoiser && !workload.components[id].quantization.type.empty();
  });
}

std::string flags(const Workload& workload, const Options& options) {
  const ComponentId main = main_component(workload);
  const Model model = Swappable(workload, main, false).model;
  std::string text = "--blocks_to_swap " + options.text("blocks_to_swap");
  if (options.flag("use_pinned_memory_for_block_swap")) text += " --use_pinned_memory_for_block_swap";
  if (options.flag("block_swap_h2d_only"))
    text += " --block_swap_h2d_only --block_swap_ring_size " + options.text("block_swap_ring_size");
  if (!workload.components[main].quantization.type.empty()) text += fmt::format(" {}", model.fp8_flag);
  if (has_quantized_encoder(workload)) text += fmt::format(" {}", model.encoder_fp8_flag);
  return text;
}

std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  const Swappable swappable(workload, main_component(workload), false);
  const Model& model = swappable.model;
  ModelSupport support{.runtime = "musubi-tuner",
                       .weight_types = {"fp8"},
                       .quantizes_only_denoisers = model.encoder_fp8_flag.empty()};
  for (const Model& each : models()) support.models.push_back(each.class_name);
  if (auto reason = why_not_loaded(support, workload, assignments)) return reason;
  if (auto reason = why_settings_differ(support.runtime, assignments)) return reason;
  for (const auto& [flag, is_there] : {std::pair("block_swap_h2d_only", model.can_upload_only),
                                       std::pair("use_pinned_memory_for_block_swap", model.can_pin)}) {
    if (assignments.front().options.flag(flag) && !is_there)
      return fmt::format("musubi-tuner's generate script for {} has no --{}", model.class_name, flag);
  }
  const std::int64_t number = assignments.front().options.count("blocks_to_swap");
  if (number > 0 && model.split != Split::Kandinsky &&
      std::ranges::count(swappable.split(number), 0U, &List::swapped) > 0)
    return "musubi-tuner leaves a list of blocks on the host when it swaps none of them";
  return std::nullopt;
}

std::vector<Dial> dials(const Workload& workload, const Machine&) {
  const ComponentId main = main_component(workload);
  const Division division = division_of(workload, main);
  // No slots: the exchange mode.
  const auto dial = [&](std::size_t slots, bool pinned, Dial::Worth worth) {
    const Swappable swappable(workload, main, slots > 0);
    const auto most = static_cast<std::int64_t>(swappable.most());
    const auto at = [=](std::int64_t index) {
      Bytes held = all_bytes(division);
      for (const List& list : swappable.split(most - index)) {
        held -= division.units[list.first].bytes *
                static_cast<std::int64_t>(list.swapped - std::min(slots, list.swapped));
      }
      const std::string ring =
          slots > 0 ? fmt::format(",block_swap_h2d_only=true,block_swap_ring_size={}", slots) : "";
      return Setting{
          fmt::format("musubi:blocks_to_swap={},use_pinned_memory={}{}", most - index, pinned, ring), held};
    };
    return Dial{most, at, worth};
  };
  using enum Dial::Worth;
  const Model model = Swappable(workload, main, false).model;
  if (!model.can_pin) return {dial(0, false, Always)};
  if (!model.can_upload_only) return {dial(0, true, Always), dial(0, false, LastResort)};
  return {dial(2, true, Always), dial(1, true, IfCheap), dial(3, true, IfCheap), dial(0, true, IfCheap),
          dial(0, false, LastResort)};
}

}  // namespace
}  // namespace offsim::musubi

namespace offsim {

Policy musubi_policy() {
  return {
      .name = "musubi",
      .help =
          "musubi-tuner's block swap: finished blocks are exchanged for later ones, or a ring only uploads",
      .options = {count_option("blocks_to_swap", "", 0, kMaxModulesOrTensors,
                               "Blocks that are off the device; as many as the model allows if left out"),
                  switch_option("use_pinned_memory_for_block_swap", false,
                                "Keep swapped blocks pinned, instead of staging each tensor",
                                {"use_pinned_memory"}),
                  switch_option("block_swap_h2d_only", false,
                                "Stream evenly spaced blocks and copy nothing back", {"h2d_only"}),
                  count_option("block_swap_ring_size", "2", 1, kMaxModulesOrTensors,
                               "Device slots of the upload-only mode", {"ring_size"})},
      .settle = musubi::settle,
      .hooks = musubi::hooks,
      .flags = musubi::flags,
      .dials = musubi::dials,
      .runtime = {"musubi-tuner", "30c658c", true},
      .cannot_run = musubi::cannot_run};
}

}  // namespace offsim
