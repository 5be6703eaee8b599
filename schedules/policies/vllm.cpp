#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/policies/mover.hpp"
#include "offsim/schedules/policies/serving.hpp"
#include "offsim/schedules/policies/vllm_models.hpp"

// vLLM's two offloaders. With prefetch, the last layers of every group take turns in a few device slots. With
// --cpu-offload-gb, the first layers stay in pinned memory, where the kernels read them.
namespace offsim::vllm {
namespace {

bool is_offloaded(std::size_t layer, std::size_t group, std::size_t in_group) {
  return group > 0 && layer % group >= group - in_group;
}

bool reads_in_place(const Options& options) { return options.has("cpu_offload_gb"); }

// GGUF spells experts otherwise.
bool has_segment(const Tensor& tensor, const std::string& segment) {
  if (segment == "experts" && tensor.name.find("_exps.") != std::string::npos) return true;
  return ("." + tensor.name + ".").find("." + segment + ".") != std::string::npos;
}

bool passes_filter(const Tensor& tensor, const Options& options, const std::string& filter) {
  return !options.has(filter) || std::ranges::any_of(options.names(filter), [&](const std::string& segment) {
    return has_segment(tensor, segment);
  });
}

Division division_of(const Workload& workload, ComponentId component, const Options& options) {
  BlockList offloaded;
  const BlockList layers = main_blocks(workload, component);
  const std::size_t group = options.count("offload_group_size");
  const std::size_t in_group = options.count("offload_num_in_group");
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    if (is_offloaded(layer, group, in_group)) offloaded.push_back(layers[layer]);
  }
  Division division = without_buffers(workload, divide(workload, component, offloaded));
  if (!options.has("offload_params")) return division;
  return without(workload, std::move(division), [&](TensorId tensor) {
    return !passes_filter(workload.tensors[tensor], options, "offload_params");
  });
}

class PrefetchOffloader : public Mover {
 public:
  explicit PrefetchOffloader(const Target& target)
      : Mover(target, division_of(target.builder.workload(), target.component, target.options)),
        copy_(stream("copy")),
        step_(target.options.count("offload_prefetch_step")),
        slots_(std::min(step_, count())) {}

  void set_up() {
    for (std::size_t unit = 0; unit < count(); ++unit) store(unit, Place::Pinned);
  }

  void load() {
    keep(rest());
    for (std::size_t unit = 0; unit < slots_.size(); ++unit) fill_slot(unit);
  }

  void enter(std::size_t unit) { await(unit); }

  // Past the end, a shared slot goes back to its own first layer, so that no unread layer is overwritten.
  void leave(std::size_t unit) {
    const bool wraps = step_ < count() && unit + step_ >= count();
    fill_slot(wraps ? unit % step_ : (unit + step_) % count());
  }

 private:
  void fill_slot(std::size_t unit) {
    wait_stream(copy_, kComputeStream);
    if (const auto occupant = std::exchange(slots_[unit % step_], unit)) drop(*occupant);
    prefetch(unit, copy_);
  }

  const StreamId copy_;
  const std::size_t step_;
  std::vector<std::optional<std::size_t>> slots_;
};

// The layers' parameters, in the order in which offloader/uva.py takes them.
std::vector<TensorId> layer_parameters(const Workload& workload, ComponentId component) {
  std::vector<TensorId> tensors;
  const Division layers =
      without_buffers(workload, divide(workload, component, main_blocks(workload, component)));
  for (const Unit& unit : layers.units)
    tensors.insert(tensors.end(), unit.tensors.begin(), unit.tensors.end());
  return tensors;
}

// The parameter that passes the budget still moves.
Hooks in_place_hooks(const Target& target) {
  const Workload& workload = target.builder.workload();
  Placement placement = served_placement(target);
  placement.home = Place::Pinned;
  Bytes left = target.options.size("cpu_offload_gb");
  for (const TensorId id : layer_parameters(workload, target.component)) {
    if (left <= Bytes(0)) break;
    if (!passes_filter(workload.tensors[id], target.options, "cpu_offload_params")) continue;
    placement.prefill.placings[id] = placement.decode.placings[id] = Placing::OverLink;
    left -= workload.tensors[id].bytes;
  }
  return placed_hooks(target, std::move(placement));
}

Hooks hooks(const Target& target) {
  if (reads_in_place(target.options) && is_denoiser(target)) return in_place_hooks(target);
  return denoiser_hooks<PrefetchOffloader>(target);
}

void settle_offloader(Options& options) {
  if (!reads_in_place(options)) {
    if (!options.has("cpu_offload_params")) return;
    throw RejectedOptions("vllm cpu_offload_params does nothing without cpu_offload_gb; give that too");
  }
  const bool prefetches = options.count("offload_group_size") > 1 ||
                          options.count("offload_num_in_group") > 1 ||
                          options.count("offload_prefetch_step") > 1 || options.has("offload_params");
  if (prefetches)
    throw RejectedOptions("vllm uses one offloader; give cpu_offload_gb or the offload_ options, not both");
  options.set("offload_group_size", "1");
}

void settle(const Workload&, const std::vector<ComponentId>&, Options& options, std::vector<std::string>&) {
  settle_offloader(options);
  const std::int64_t group = options.count("offload_group_size");
  if (group > 0 && options.count("offload_num_in_group") > group) {
    throw RejectedOptions("vllm offload_num_in_group is more than offload_group_size; lower it");
  }
  for (const std::string option : {"offload_params", "cpu_offload_params"}) {
    if (!options.has(option)) continue;
    for (const std::string& segment : options.names(option)) {
      if (segment.starts_with('-'))
        throw RejectedOptions(
            fmt::format("vllm {} has {}, which vLLM would take for an option", option, quote(segment)));
    }
  }
}

std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  static const ModelSupport support{.runtime = "vLLM",
                                    .models = {kModels.begin(), kModels.end()},
                                    .weight_types = {"fp8", "w8a8", "awq", "gptq", "nvfp4", "mxfp4"}};
  if (!workload.pipeline.empty()) return "vLLM runs language models, and no pipeline of diffusers";
  if (has_ggml_passes(workload)) return "vLLM does not offload GGUF weights in this mode";
  if (auto reason = why_cache_not_served("vLLM", workload)) return reason;
  return why_not_loaded(support, workload, assignments);
}

// By default vLLM wants a cache for the model's longest context, and keeps a tenth of the GPU unused. It pads
// the caches of unlike layers to one size, so there it is left to count the bytes.
std::string cache_flags(const Workload& workload) {
  constexpr std::int64_t kBlockTokens = 16;
  const Decoder& decoder = *workload.decoder;
  const std::int64_t tokens = served_tokens(workload);
  std::string text = fmt::format(" --max-model-len {} --max-num-seqs {} --max-num-batched-tokens {}",
                                 tokens + 1, decoder.batch, served_chunk(decoder));
  const std::int64_t blocks = tokens / kBlockTokens + 2;  // the last is part full, and one is never used
  Bytes bytes;
  for (std::size_t layer = 0; layer < decoder.layers.size(); ++layer) {
    const CacheKind kind = decoder.layers[layer].cache.kind;
    if (kind != CacheKind::Full && kind != CacheKind::Latent) return text;
    bytes += cache_bytes(decoder, layer, blocks * kBlockTokens);
  }
  return fmt::format("{} --kv-cache-memory-bytes {}", text, bytes.count());
}

std::string flags(const Workload& workload, const Options& options) {
  const bool in_place = reads_in_place(options);
  std::string text =
      in_place ? fmt::format("--cpu-offload-gb {}", options.size("cpu_offload_gb").real() / kGiB.real())
               : fmt::format("--offload-group-size {} --offload-num-in-group {} --offload-prefetch-step {}",
                             options.text("offload_group_size"), options.text("offload_num_in_group"),
                             options.text("offload_prefetch_step"));
  if (in_place && workload.decoder) text += cache_flags(workload);
  if (workload.decoder && has_fp8_cache(*workload.decoder)) text += " --kv-cache-dtype fp8";
  if (loads_as_fp8(workload)) text += " --quantization fp8";
  const std::string filter = in_place ? "cpu_offload_params" : "offload_params";
  if (!options.has(filter)) return text;
  text += in_place ? " --cpu-offload-params" : " --offload-params";
  for (const std::string& segment : options.names(filter)) text += " " + shell_word(segment);
  return text;
}

// For each number of offloaded layers, the smallest group that gives it, because that spreads them best.
Dial dial(const Division& division, std::size_t step, Dial::Worth worth) {
  constexpr std::size_t kLargestGroup = 64;
  const std::size_t layers = division.units.size();
  std::map<std::size_t, std::pair<std::size_t, std::size_t>, std::greater<>> by_count{{0, {0, 1}}};
  for (std::size_t group = 1; group <= std::min(layers, kLargestGroup); ++group) {
    for (std::size_t in_group = 1; in_group <= group; ++in_group) {
      const std::size_t resident =
          layers / group * (group - in_group) + std::min(layers % group, group - in_group);
      const std::size_t offloaded = layers - resident;
      if (offloaded > step) by_count.try_emplace(offloaded, group, in_group);
    }
  }
  const Bytes all = all_bytes(division);
  const Bytes in_flight = largest_unit(division) * static_cast<std::int64_t>(step);
  std::vector<Setting> settings;
  for (const auto& entry : by_count) {
    const auto [group, in_group] = entry.second;
    Bytes held = group > 0 ? all + in_flight : all;
    for (std::size_t layer = 0; layer < layers; ++layer) {
      if (is_offloaded(layer, group, in_group)) held -= division.units[layer].bytes;
    }
    settings.push_back(
        {fmt::format("vllm:offload_group_size={},offload_num_in_group={},offload_prefetch_step={}", group,
                     in_group, group > 0 ? step : 1),
         held});
  }
  return {std::ssize(settings) - 1, [settings](std::int64_t index) { return settings[index]; }, worth};
}

// In quarters of a GiB, from all that the filter lets go down to nothing.
Dial in_place_dial(const Workload& workload, const std::string& segment, Dial::Worth worth) {
  constexpr Bytes kGrain = kMiB * 256;
  Bytes movable;
  for (const TensorId id : layer_parameters(workload, main_component(workload))) {
    const Tensor& tensor = workload.tensors[id];
    if (segment.empty() || has_segment(tensor, segment)) movable += tensor.bytes;
  }
  const std::int64_t last = (movable.count() + kGrain.count() - 1) / kGrain.count();
  const std::string filter = segment.empty() ? "" : ",cpu_offload_params=" + segment;
  const auto at = [=, whole = totals(workload).weight_bytes](std::int64_t index) {
    const Bytes moved = kGrain * (last - index);
    return Setting{"vllm:cpu_offload_gb=" + spell_size(moved, kGiB) + (index < last ? filter : ""),
                   whole - std::min(moved, movable)};
  };
  return {last, at, worth};
}

// An idle expert costs nothing in place, while prefetching moves it for every token.
std::vector<Dial> dials(const Workload& workload, const Machine&) {
  const ComponentId main = main_component(workload);
  const Division division = divide(workload, main, main_blocks(workload, main));
  using enum Dial::Worth;
  if (workload.decoder && workload.mixture)
    return {in_place_dial(workload, "experts", Always), in_place_dial(workload, "", LastResort)};
  std::vector<Dial> found{dial(division, 2, Always), dial(division, 3, Always), dial(division, 1, IfCheap),
                          dial(division, 4, IfCheap)};
  if (workload.decoder) found.push_back(in_place_dial(workload, "", Always));
  return found;
}

}  // namespace
}  // namespace offsim::vllm

namespace offsim {

Policy vllm_policy() {
  constexpr std::int64_t kMost = kMaxModulesOrTensors;
  return {
      .name = "vllm",
      .help = "vLLM's offloaders: layers take turns in fixed slots, or kernels read them in host memory",
      .options =
          {count_option("offload_group_size", "1", 0, kMost, "Layers in a group; 0 offloads nothing",
                        {"group_size"}),
           count_option("offload_num_in_group", "1", 1, kMost,
                        "How many of a group's last layers are offloaded", {"num_in_group"}),
           count_option("offload_prefetch_step", "1", 1, kMost,
                        "Device slots, and so how far ahead layers are fetched", {"prefetch_step"}),
           {.name = "offload_params",
            .kind = OptionKind::Names,
            .help = "Offload only parameters whose names have one of these segments",
            .when_unset = "all"},
           {.name = "cpu_offload_gb",
            .kind = OptionKind::Size,
            .help = "In place of the options above: GiB of the first layers that kernels read over the link",
            .unit = kGiB,
            .when_unset = "off"},
           {.name = "cpu_offload_params",
            .kind = OptionKind::Names,
            .help = "Count only parameters whose names have one of these segments, such as experts",
            .when_unset = "all"}},
      .settle = vllm::settle,
      .hooks = vllm::hooks,
      .flags = vllm::flags,
      .dials = vllm::dials,
      .runtime = {"vLLM", "0.36.0", true},
      .cannot_run = vllm::cannot_run,
      .applies_to = [](const Workload&, const Machine&) { return true; }};  // it loads GGUF files too
}

}  // namespace offsim
