#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <vector>

#include "offsim/schedules/loading.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/policies/mover.hpp"
#include "offsim/schedules/policies/sglang_hosting.hpp"

// SGLang diffusion's layerwise offload: each block list is a ring with a copy stream of its own.
namespace offsim::sglang {
namespace {

// From layerwise_offload.py.
constexpr Bytes kLeastRegistered = kMiB * 64;  // a smaller store comes from PyTorch's pinned cache
constexpr Bytes kLeastTableOnHost = kMiB * 256;

// SGLang has its own code for each model. Its fallback to diffusers has no layerwise offload.
const ModelSupport& support() {
  static const ModelSupport support{
      .runtime = "SGLang",
      .models = {"Cosmos3OmniTransformer",         "ErnieImageTransformer2DModel",
                 "Flux2Transformer2DModel",        "FluxTransformer2DModel",
                 "HeliosTransformer3DModel",       "HunyuanVideo15Transformer3DModel",
                 "HunyuanVideoTransformer3DModel", "Ideogram4Transformer2DModel",
                 "Kandinsky6SRTransformer3DModel", "Kandinsky6Transformer3DModel",
                 "Krea2Transformer2DModel",        "LTX2VideoTransformer3DModel",
                 "LongCatImageTransformer2DModel", "QwenImage21Transformer2DModel",
                 "QwenImageTransformer2DModel",    "SD3Transformer2DModel",
                 "SanaTransformer2DModel",         "SanaVideoTransformer3DModel",
                 "SanaWMTransformer3DModel",       "WanTransformer3DModel",
                 "ZImageTransformer2DModel"},
      .pipelines = {"AnimaModularPipeline",
                    "Cosmos3OmniPipeline",
                    "ErnieImagePipeline",
                    "Flux2KleinPipeline",
                    "Flux2Pipeline",
                    "FluxPipeline",
                    "GlmImagePipeline",
                    "HeliosPipeline",
                    "HeliosPyramidPipeline",
                    "HunyuanVideo15ImageToVideoPipeline",
                    "HunyuanVideo15Pipeline",
                    "HunyuanVideoPipeline",
                    "Ideogram4Pipeline",
                    "JoyImageEditPipeline",
                    "Kandinsky6SRPipeline",
                    "Kandinsky6TI2VAPipeline",
                    "Krea2Pipeline",
                    "LTX2Pipeline",
                    "LongCatImageEditPipeline",
                    "LongCatImagePipeline",
                    "QwenImage21Pipeline",
                    "QwenImageEditPipeline",
                    "QwenImageEditPlusPipeline",
                    "QwenImageLayeredPipeline",
                    "QwenImagePipeline",
                    "SanaPipeline",
                    "SanaVideoPipeline",
                    "SanaWMPipeline",
                    "StableDiffusion3Pipeline",
                    "WanImageToVideoPipeline",
                    "WanPipeline",
                    "ZImagePipeline"},
      .weight_types = {"fp8", "w8a8", "nvfp4", "gguf"},
      .quantizes_only_denoisers = true,
      .never_quantized = {"SanaTransformer2DModel", "SanaVideoTransformer3DModel"}};
  return support;
}

// The `layer_names` of its denoisers, text encoders and VAEs, as diffusers and transformers spell them.
std::vector<BlockList> lists_of(const Workload& workload, ComponentId component) {
  if (!knows_model(support(), workload)) return main_block_lists(workload, component);
  return named_block_lists(
      workload, component,
      {"transformer_blocks", "single_transformer_blocks", "blocks", "layers", "encoder.block", "model.layers",
       "model.language_model.layers", "model.visual.blocks", "encoder.down_blocks", "decoder.up_blocks"});
}

// T5's embedding table stays on the host if it is large, and the CPU looks up its rows.
TensorId table_on_host(const Workload& workload, ComponentId component) {
  if (!model_class(workload, component).ends_with("T5EncoderModel")) return {};
  for (const TensorId id : workload.components[component].tensors) {
    if (workload.tensors[id].name == "shared.weight" && workload.tensors[id].bytes >= kLeastTableOnHost)
      return id;
  }
  return {};
}

struct Config {
  double prefetch = 1;  // below 1, both are fractions of a list
  double resident = 0;
  bool strided = false;
  bool permanent = false;
};

// Python's round() takes a half to the even side too.
std::size_t rounded(double value) { return static_cast<std::size_t>(std::nearbyint(value)); }

struct Ring {
  Ring(const Config& config, std::size_t first_unit, std::size_t blocks) : first(first_unit), size(blocks) {
    const auto real_size = static_cast<double>(size);
    depth = config.prefetch < 1 ? 1 + rounded(config.prefetch * (real_size - 1))
                                : std::min(size, static_cast<std::size_t>(config.prefetch));
    const std::size_t resident = config.resident > 0 && config.resident < 1
                                     ? std::max<std::size_t>(1, rounded(config.resident * real_size))
                                     : std::min(size, static_cast<std::size_t>(config.resident));
    const std::size_t moving = size - resident;
    for (std::size_t index = 0; index < moving; ++index) {
      streamed.push_back(
          first + (config.strided ? rounded(static_cast<double>(index * size) / static_cast<double>(moving))
                                  : resident + index));
    }
  }
  [[nodiscard]] bool streams(std::size_t unit) const { return std::ranges::binary_search(streamed, unit); }

  std::size_t first;
  std::size_t size;
  std::size_t depth;
  std::vector<std::size_t> streamed;
  StreamId stream;
  bool has_run = false;  // until then its resident blocks are not loaded
  std::optional<std::size_t> last_run;
};

std::vector<Ring> rings_of(const std::vector<BlockList>& lists, const Config& config) {
  std::vector<Ring> rings;
  std::size_t first = 0;
  for (const BlockList& list : lists) first += rings.emplace_back(config, first, list.size()).size;
  return rings;
}

Division division_of(const Workload& workload, ComponentId component) {
  return without_buffers(workload, divide(workload, component, end_to_end(lists_of(workload, component))));
}

// The --dit-* flags leave encoders and the VAE at the defaults.
Config config_of(const Options& options, bool is_denoiser) {
  if (!is_denoiser) return {};
  return {options.number("prefetch"), options.number("resident_layers"),
          options.text("residency_policy") == "strided", options.text("residency_lifetime") == "permanent"};
}

bool can_be_mapped(const Workload& workload, ComponentId component) {
  return has_checkpoint(workload) && !pretrained_copies(workload.components[component]);
}

HostedModel hosted_model(const Workload& workload, const Assignment& assignment, bool is_denoiser) {
  const Config config = config_of(assignment.options, is_denoiser);
  HostedModel model{.blocks = division_of(workload, assignment.component),
                    .is_denoiser = is_denoiser,
                    .can_be_mapped = can_be_mapped(workload, assignment.component)};
  for (const Ring& ring : rings_of(lists_of(workload, assignment.component), config)) {
    model.staging += staging_for(workload, model.blocks, ring.first, ring.size);
    model.by_worth.insert(model.by_worth.end(), ring.streamed.begin(), ring.streamed.end());
    for (std::size_t unit = ring.first; !config.permanent && unit < ring.first + ring.size; ++unit) {
      if (!ring.streams(unit)) model.by_worth.push_back(unit);
    }
  }
  return model;
}

// Empty where the RAM holds every weight.
std::vector<bool> blocks_in_files(const Target& target) {
  if (!target.options.has("free_ram")) return {};
  const Workload& workload = target.builder.workload();
  const std::vector<ComponentId> components = components_of(target.peers);
  if (!target.shared.has_value()) {
    const std::vector<ComponentId> denoisers = denoisers_among(workload, components);
    std::vector<HostedModel> models;
    for (const Assignment& peer : target.peers)
      models.push_back(hosted_model(workload, peer, std::ranges::count(denoisers, peer.component) > 0));
    target.shared =
        blocks_left_in_files(models, target.options.size("free_ram"), target.options.flag("pin_cpu_memory"));
  }
  const auto& all = std::any_cast<const std::vector<std::vector<bool>>&>(target.shared);
  return all[std::ranges::find(components, target.component) - components.begin()];
}

class LayerwiseOffload : public Mover {
 public:
  LayerwiseOffload(const Target& target, const Config& config)
      : Mover(target, division_of(target.builder.workload(), target.component)),
        rings_(rings_of(lists_of(workload_, target.component), config)),
        config_(config),
        pinned_(target.options.flag("pin_cpu_memory")),
        is_denoiser_(is_denoiser(target)),
        in_files_(blocks_in_files(target)) {
    if (!in_files_.empty() && can_be_mapped(workload_, target.component))
      builder_.load_mapped(target.component);
    in_files_.resize(count());
    for (std::size_t index = 0; index < rings_.size(); ++index) {
      rings_[index].stream = stream(index == 0 ? "copy" : fmt::format("copy {}", index + 1));
      rings_[index].has_run = config.permanent;
      ring_of_.insert(ring_of_.end(), rings_[index].size, index);
    }
    if (const TensorId table = table_on_host(workload_, target.component); table.valid())
      leave_on_host(table, target.component);
  }

  void set_up() {
    for (std::size_t unit = 0; unit < count(); ++unit) {
      if (in_files_[unit]) continue;
      const Place pinned = bytes(unit) >= kLeastRegistered ? Place::PinnedPacked : Place::Pinned;
      is_permanent(unit) ? keep_for_good(unit)
                         : store(unit, pinned_ ? pinned : Place::Pageable, Packing::EachType);
    }
    keep_for_good(rest());
    load();
  }

  void load() {
    for (Ring& ring : rings_) prepare(ring, false);
  }

  void unload() {
    for (const Ring& ring : rings_) wait_stream(kComputeStream, ring.stream);
    for (std::size_t unit = 0; unit < count(); ++unit) {
      if (!is_permanent(unit)) drop(unit);
    }
    if (is_denoiser_) builder_.emit(op::EmptyCache{});
  }

  void enter(std::size_t unit) {
    Ring& ring = rings_[ring_of_[unit]];
    const std::size_t index = unit - ring.first;
    if (index == 0) {
      ring.has_run = true;
      prepare(ring, true);
    }
    for (std::size_t skipped = ring.last_run.value_or(unit) + 1; skipped < unit; ++skipped)
      release(ring, skipped);
    fetch(ring, unit, true);
    await(unit);
    if (config_.strided) {
      for (const std::size_t next : streamed_from(ring, unit + 1)) fetch(ring, next);
    } else if (index % ring.depth == 0) {
      for (std::size_t ahead = ring.depth; ahead < 2 * ring.depth; ++ahead)
        fetch(ring, ring.first + (index + ahead) % ring.size);
    }
  }

  void leave(std::size_t unit) {
    Ring& ring = rings_[ring_of_[unit]];
    ring.last_run = unit;
    release(ring, unit);
  }

  void describe(State& state) const {
    Mover::describe(state);
    for (const EventId shipped : shipments_) state.push_back(shipped.index);
    for (const Ring& ring : rings_)
      state.insert(state.end(),
                   {ring.has_run ? 1 : 0, static_cast<std::int64_t>(ring.last_run.value_or(count()))});
  }

 private:
  [[nodiscard]] bool is_permanent(std::size_t unit) const {
    return config_.permanent && !rings_[ring_of_[unit]].streams(unit);
  }

  void leave_on_host(TensorId table, ComponentId component) {
    std::vector<Piece>& others = pieces(rest());
    const auto piece = std::ranges::find(others, std::vector{table}, &Piece::tensors);
    if (piece == others.end()) return;
    table_ = piece->host;
    others.erase(piece);
    for (const PassId id : passes_of(workload_, component)) {
      Pass pass = workload_.passes[id];
      for (Step& each : pass.steps) {
        if (auto* run = std::get_if<step::Run>(&each)) std::erase(run->reads, table);
      }
      builder_.replace_pass(id, std::move(pass));
    }
  }

  // Leaves the ring with its resident blocks and the first that it streams.
  void prepare(Ring& ring, bool blocking) {
    ring.last_run.reset();
    std::vector<std::size_t> head = streamed_from(ring, ring.first);
    if (!ring.has_run) {
      head.resize(ring.depth);
      std::iota(head.begin(), head.end(), ring.first);
    }
    for (std::size_t unit = ring.first; unit < ring.first + ring.size; ++unit) {
      if (std::ranges::count(head, unit) == 0) release(ring, unit);
    }
    for (std::size_t unit = ring.first; ring.has_run && unit < ring.first + ring.size; ++unit) {
      if (!ring.streams(unit)) fetch(ring, unit, blocking);
    }
    if (blocking) wait_stream(kComputeStream, ring.stream);
    for (const std::size_t unit : head) fetch(ring, unit);
  }

  void fetch(const Ring& ring, std::size_t unit, bool blocking = false) {
    if (present(unit)) return;
    wait_stream(ring.stream, kComputeStream);
    in_files_[unit] && !blocking ? ship(unit, ring.stream) : upload(unit, ring.stream, blocking);
    record_arrival(unit, ring.stream);
  }

  // A worker thread copies the block from its file into one of two pinned slots, and uploads it from there.
  // Here the main thread does, while the GPU works through the kernels that are queued.
  void ship(std::size_t unit, StreamId stream) {
    std::swap(shipments_[0], shipments_[1]);
    EventId& slot = shipments_[1];
    if (slot.valid()) {
      builder_.emit(op::HostWaitEvent{slot});
    } else {
      slot = builder_.new_event();
    }
    for (Piece& piece : pieces(unit))
      point_at(piece, builder_.upload(builder_.pin(piece.host), stream, false));
    set_present(unit);
    builder_.emit(op::RecordEvent{slot, stream});
  }

  void release(const Ring& ring, std::size_t unit) {
    if (ring.streams(unit) || !ring.has_run) drop(unit);
  }

  static std::vector<std::size_t> streamed_from(const Ring& ring, std::size_t unit) {
    const std::size_t start = std::ranges::lower_bound(ring.streamed, unit) - ring.streamed.begin();
    std::vector<std::size_t> units;
    for (std::size_t ahead = 0; ahead < std::min(ring.depth, ring.streamed.size()); ++ahead)
      units.push_back(ring.streamed[(start + ahead) % ring.streamed.size()]);
    return units;
  }

  std::vector<Ring> rings_;
  std::vector<std::size_t> ring_of_;
  const Config config_;
  const bool pinned_;
  const bool is_denoiser_;
  std::vector<bool> in_files_;
  std::array<EventId, 2> shipments_;  // the last two, the older first
  Storage table_;
};

Hooks hooks(const Target& target) {
  return hooks_of<LayerwiseOffload>(target, config_of(target.options, is_denoiser(target)));
}

void settle(const Workload& workload, const std::vector<ComponentId>&, Options& options,
            std::vector<std::string>&) {
  if (!options.has("free_ram")) return;
  if (!has_checkpoint(workload) || totals(workload).weight_bytes <= room_for_copies(options.size("free_ram")))
    options.unset("free_ram");
}

std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  if (auto reason = why_not_loaded(support(), workload, assignments)) return reason;
  return why_settings_differ("SGLang", assignments);
}

std::string flags(const Workload& workload, const Options& options) {
  std::string text = fmt::format(
      "--dit-layerwise-offload true --dit-offload-prefetch-size {} --dit-layerwise-resident-layers {} "
      "--dit-layerwise-residency-policy {} --pin-cpu-memory {}",
      options.text("prefetch"), options.text("resident_layers"), options.text("residency_policy"),
      options.text("pin_cpu_memory"));
  if (options.text("residency_lifetime") == "permanent")
    text += " --dit-layerwise-residency-lifetime permanent";
  if (workload.components.size() > 1) text += " --layerwise-offload-components all";
  return loads_as_fp8(workload) ? text + " --quantization fp8" : text;
}

std::vector<Dial> dials(const Workload& workload, const Machine&) {
  const std::vector<BlockList> lists = lists_of(workload, main_component(workload));
  const Division division = division_of(workload, main_component(workload));
  std::size_t longest = 0;
  for (const BlockList& list : lists) longest = std::max(longest, list.size());

  const auto dial = [&](int depth, bool strided, const char* more, Dial::Worth worth) {
    const auto at = [=](std::int64_t blocks) {
      // A fraction keeps the same share of every list.
      const double share = std::round(1e4 * static_cast<double>(blocks) / static_cast<double>(longest)) / 1e4;
      const Config config{static_cast<double>(depth),
                          lists.size() > 1 && share < 1 ? share : static_cast<double>(blocks), strided};
      Bytes held = all_bytes(division);
      for (const Ring& ring : rings_of(lists, config)) {
        for (std::size_t index = ring.depth; index < ring.streamed.size(); ++index)
          held -= division.units[ring.streamed[index]].bytes;
      }
      return Setting{fmt::format("sglang:prefetch={},resident_layers={},residency_policy={},{}", depth,
                                 config.resident, strided ? "strided" : "leading", more),
                     held + largest_unit(division)};
    };
    return Dial{static_cast<std::int64_t>(longest), at, worth};
  };
  using enum Dial::Worth;
  // Permanent blocks need no copy in RAM, but in a pipeline they take room from the other stages.
  const char* const permanent = "residency_lifetime=permanent";
  const bool is_alone = workload.components.size() == 1;
  const char* const lifetime = is_alone ? permanent : "residency_lifetime=stage";
  std::vector<Dial> found{
      dial(1, true, lifetime, Always),   dial(2, true, lifetime, Always),
      dial(3, true, lifetime, IfCheap),  dial(1, false, lifetime, IfCheap),
      dial(2, false, lifetime, IfCheap), dial(1, true, "pin_cpu_memory=false", LastResort)};
  if (!is_alone) found.insert(found.begin() + 2, dial(2, true, permanent, Always));
  return found;
}

}  // namespace
}  // namespace offsim::sglang

namespace offsim {

Policy sglang_policy() {
  return {
      .name = "sglang",
      .help = "SGLang diffusion's layerwise offload: a ring of flat blocks for each block list",
      .options = {{.name = "prefetch",
                   .kind = OptionKind::Number,
                   .default_value = "1",
                   .help = "Blocks fetched in one burst; below 1, a fraction of the list",
                   .most = kMaxModulesOrTensors,
                   .aliases = {"dit_offload_prefetch_size", "prefetch_size"}},
                  {.name = "resident_layers",
                   .kind = OptionKind::Number,
                   .default_value = "0",
                   .help = "Blocks of each list that stay on the device; below 1, a fraction of the list",
                   .most = kMaxModulesOrTensors,
                   .aliases = {"dit_layerwise_resident_layers"}},
                  choice_option("residency_policy", {"leading", "strided"},
                                "Whether the resident blocks come first or are evenly spaced",
                                {"dit_layerwise_residency_policy"}),
                  choice_option("residency_lifetime", {"stage", "permanent"},
                                "Whether the resident blocks are loaded for the denoiser's stage, or once",
                                {"dit_layerwise_residency_lifetime"}),
                  switch_option("pin_cpu_memory", true, "Keep the blocks in pinned memory"),
                  {.name = "free_ram",
                   .kind = OptionKind::Size,
                   .help = "The RAM that is free at its start; blocks that do not fit stay in the checkpoint",
                   .from_machine = FromMachine::FreeRam}},
      .settle = sglang::settle,
      .hooks = sglang::hooks,
      .flags = sglang::flags,
      .dials = sglang::dials,
      .runtime = {"SGLang", "1.0.1", true},
      .cannot_run = sglang::cannot_run};
}

}  // namespace offsim
