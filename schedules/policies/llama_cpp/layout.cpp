#include "offsim/schedules/policies/llama_cpp/layout.hpp"

#include <algorithm>

#include "offsim/schedules/language/expert_cache.hpp"
#include "offsim/workloads/language/ggml_names.hpp"

// As src/llama-model.cpp, src/llama-context.cpp and src/llama-kv-cache-iswa.cpp have it.
namespace offsim::llama_cpp {
namespace {

constexpr std::int64_t kCellPadding = 256;

bool overflows(std::string_view stem, Overflow overflow) {
  if (stem.starts_with("ffn_down")) return true;
  if (stem.starts_with("ffn_gate")) return overflow != Overflow::Down;
  return stem.starts_with("ffn_up") && overflow == Overflow::FeedForward;
}

std::int64_t streams_of(const Settings& settings) { return settings.is_unified ? 1 : settings.slots; }

}  // namespace

std::int64_t padded_cells(std::int64_t cells) {
  return (cells + kCellPadding - 1) / kCellPadding * kCellPadding;
}

Layout::Layout(const Workload& workload, const std::vector<Override>& overrides)
    : workload_(workload), decoder_(*workload.decoder) {
  constexpr std::string_view kGate = "gate_";
  std::vector<std::string> names;
  const auto add = [&](const DecoderWeight& weight, std::int64_t layer) {
    const std::string_view stem = stem_of(weight.name);
    const LayerPart part = part_of(stem);
    weights_.push_back({weight.tensor, workload.tensors[weight.tensor].bytes, layer, stem,
                        part == LayerPart::Experts, part < LayerPart::FeedForwardNorm});
    const bool is_tied = weight.tensor == decoder_.input.front().tensor;
    std::string& name = names.emplace_back(is_tied ? decoder_.input.front().name : weight.name);
    // A recording's fused gate and up would be two tensors in a file. They go where the second would.
    if (stem == "ffn_gate_up_exps" && !decoder_.has_ggml_passes) name.erase(name.find(kGate), kGate.size());
  };
  for (const DecoderWeight& weight : decoder_.input)
    add(weight, &weight == &decoder_.input.front() || use_of(weight) == WeightUse::Rows ? kInput : 0);
  for (std::int64_t layer = 0; layer < layers(); ++layer) {
    for (const DecoderWeight& weight : decoder_.layers[layer].weights) add(weight, layer);
  }
  for (const DecoderWeight& weight : decoder_.output) add(weight, layers());
  const std::vector<std::optional<bool>> matches = match_overrides(overrides, names);
  for (std::size_t at = 0; at < weights_.size(); ++at) weights_[at].overridden_to_host = matches[at];
  const auto list = std::ranges::find(workload.modules, "blk", &Module::name);
  if (list != workload.modules.end())
    unused_layers_ = std::max<std::int64_t>(std::ssize(list->children) - layers(), 0);
}

bool Layout::is_overridden() const {
  return std::ranges::any_of(weights_,
                             [](const Weight& weight) { return weight.overridden_to_host.has_value(); });
}

std::int64_t Layout::tokens_of_sequence() const {
  const std::size_t last = workload_.stages.size() - 1;
  return tokens_of(workload_, last, workload_.stages[last].passes.size() - 1).end();
}

std::int64_t Layout::context_of_run(const Settings& settings) const {
  if (settings.is_unified) return padded_cells(tokens_of_sequence() * decoder_.batch);
  return padded_cells(tokens_of_sequence()) * settings.slots;
}

std::int64_t cells_of_sequence(const Settings& settings) {
  return padded_cells(padded_cells(settings.context) / streams_of(settings));
}

std::int64_t sliding_cells(const Settings& settings, std::int64_t window) {
  const std::int64_t all = cells_of_sequence(settings);
  const std::int64_t windows = window * (settings.is_unified ? settings.slots : 1);
  return settings.has_full_sliding_cache ? all
                                         : padded_cells(std::min(all, windows + settings.largest_batch()));
}

bool Layout::is_layer_on_host(std::int64_t layer, const Settings& settings) const {
  if (layer == layers()) return settings.gpu_layers == 0;
  return layer == kInput || layer < counted_layers() - settings.gpu_layers;
}

bool Layout::is_on_host(const Weight& weight, const Settings& settings) const {
  if (weight.overridden_to_host) return *weight.overridden_to_host;
  if (is_layer_on_host(weight.layer, settings)) return true;
  if (weight.layer == settings.first_overflowing && settings.overflow != Overflow::Experts)
    return overflows(weight.stem, settings.overflow);
  if (weight.is_expert)
    return weight.layer < settings.cpu_moe_layers || weight.layer >= settings.first_overflowing;
  return weight.layer < settings.cpu_ffn_layers &&
         (weight.stem == "ffn_up" || weight.stem == "ffn_gate" || weight.stem == "ffn_down");
}

// For a large batch. Rows are looked up on the host, and the output has one token of each sequence.
bool Layout::is_uploaded(const Weight& weight, const Settings& settings) const {
  const bool is_for_many = weight.layer < layers() || decoder_.batch >= kLeastOffloadedBatch;
  return settings.offloads_operators && settings.largest_batch() >= kLeastOffloadedBatch &&
         weight.layer != kInput && is_for_many && is_on_host(weight, settings);
}

std::vector<PlacedCache> Layout::caches(const Settings& settings) const {
  std::vector<PlacedCache> placed;
  for (std::int64_t layer = 0; layer < layers(); ++layer) {
    const LayerCache& cache = decoder_.layers[layer].cache;
    const std::int64_t cells = cache.kind == CacheKind::Sliding ? sliding_cells(settings, cache.window)
                                                                : cells_of_sequence(settings);
    placed.push_back({ggml_cell_bytes(decoder_, cache, settings.cache_types) * cells * streams_of(settings) +
                          kGgmlActivationBytes * cache.state_elements * settings.slots,
                      settings.has_cache_on_host || is_layer_on_host(layer, settings)});
  }
  return placed;
}

GgmlExtent Layout::extent(const Settings& settings) const {
  GgmlExtent extent{.tokens = settings.largest_batch(),
                    .cells = cells_of_sequence(settings),
                    .types = settings.cache_types};
  for (const DecoderLayer& layer : decoder_.layers) {
    if (layer.cache.kind == CacheKind::Sliding)
      extent.sliding_cells = std::max(extent.sliding_cells, sliding_cells(settings, layer.cache.window));
  }
  const std::vector<PlacedCache> placed = caches(settings);
  Bytes with_bias;
  for (std::size_t at = 0; at < weights_.size(); ++at) {
    const Weight& weight = weights_[at];
    if (at > 0 && weights_[at - 1].stem != weight.stem) with_bias = {};
    if (!is_uploaded(weight, settings)) continue;
    with_bias += weight.bytes;
    Bytes& largest = weight.is_in_mixer ? extent.uploaded_in_mixer : extent.uploaded_in_feed_forward;
    largest = std::max(largest, with_bias);
    if (weight.is_in_mixer && weight.layer < layers() && placed[weight.layer].on_host)
      largest = std::max(largest, placed[weight.layer].bytes);
  }
  return extent;
}

Bytes Layout::compute_buffer(const Settings& settings) const {
  const bool uses_gpu = std::ranges::any_of(weights_, [&](const Weight& weight) {
    return !is_on_host(weight, settings) || is_uploaded(weight, settings);
  });
  return uses_gpu ? ggml_working_memory(workload_, extent(settings)) : Bytes();
}

std::vector<bool> Layout::cacheable_layers(const Settings& settings) const {
  if (!has_experts()) return {};
  Table<TensorId, bool> suits(workload_.tensors.size(), false);
  for (const Weight& weight : weights_)
    suits[weight.tensor] = is_on_host(weight, settings) && !is_layer_on_host(weight.layer, settings);
  std::vector<bool> served;
  for (const ExpertLayer& layer : workload_.mixture->layers)
    served.push_back(!layer.fused.empty() &&
                     std::ranges::all_of(layer.fused, [&](TensorId id) -> bool { return suits[id]; }));
  return served;
}

// It has no more slots than there are experts to serve.
Bytes Layout::cached_expert_bytes(const Settings& settings) const {
  if (settings.expert_cache == Bytes(0)) return {};
  const std::vector<bool> served = cacheable_layers(settings);
  Bytes all;
  for (std::size_t layer = 0; layer < served.size(); ++layer) {
    for (const TensorId id : workload_.mixture->layers[layer].fused)
      all += served[layer] ? workload_.tensors[id].bytes : Bytes();
  }
  return std::min(all, settings.expert_cache);
}

Bytes Layout::device_bytes(const Settings& settings) const {
  Bytes sum = compute_buffer(settings) + cached_expert_bytes(settings);
  for (const Weight& weight : weights_) sum += is_on_host(weight, settings) ? Bytes() : weight.bytes;
  for (const PlacedCache& cache : caches(settings)) sum += cache.on_host ? Bytes() : cache.bytes;
  return sum;
}

Bytes Layout::host_bytes(const Settings& settings) const {
  Bytes sum = host_buffer(settings);
  for (const Weight& weight : weights_) sum += is_on_host(weight, settings) ? weight.bytes : Bytes();
  for (const PlacedCache& cache : caches(settings)) sum += cache.on_host ? cache.bytes : Bytes();
  return sum;
}

// The graph's inputs, which are the embedded tokens and the mask, and its logits.
Bytes Layout::host_buffer(const Settings& settings) const {
  const Bytes for_each_token =
      kGgmlActivationBytes * 2 * decoder_.hidden + Bytes(2) * cells_of_sequence(settings);
  return for_each_token * settings.largest_batch() +
         kGgmlActivationBytes * decoder_.vocabulary * settings.slots;
}

void Layout::add_cache_of_experts(Placement& placement, const Settings& settings) const {
  const Bytes size = cached_expert_bytes(settings);
  if (size == Bytes(0)) return;
  const std::vector<bool> served = cacheable_layers(settings);
  for (std::size_t layer = 0; layer < served.size(); ++layer) {
    if (!served[layer]) continue;
    for (const TensorId id : workload_.mixture->layers[layer].fused)
      placement.decode.placings[id] = Placing::Cached;
  }
  add_expert_cache(placement, workload_,
                   {.size = size,
                    .pools = ExpertCacheSettings::Pools::PerExpertSize,
                    .eviction = Eviction::AgedScore,
                    .cpu_share = settings.cpu_share,
                    .overlaps = false,
                    .layers = served});
}

Placement Layout::placement(const Settings& settings) const {
  Phase phase{.placings = Table<TensorId, Placing>(workload_.tensors.size(), Placing::Cpu),
              .working_memory = compute_buffer(settings)};
  Placement placement{.prefill = phase,
                      .decode = std::move(phase),
                      .prefill_from = kLeastOffloadedBatch,
                      .micro_batch = settings.largest_batch(),
                      .cache_types = settings.cache_types,
                      .caches = caches(settings),
                      .home = settings.is_mapped ? Place::Disk : Place::PinnedPacked,
                      .other_host_memory = host_buffer(settings)};
  const Weight& embedding = weights_.front();
  for (const Weight& weight : weights_) {
    const bool is_tied = &weight != &embedding && weight.tensor == embedding.tensor;
    if (is_uploaded(weight, settings)) placement.prefill.placings[weight.tensor] = Placing::Streamed;
    if (is_on_host(weight, settings)) continue;
    if (is_tied && is_on_host(embedding, settings)) {
      placement.duplicated.push_back(weight.tensor);
    } else {
      placement.prefill.placings[weight.tensor] = placement.decode.placings[weight.tensor] =
          Placing::Resident;
    }
  }
  add_cache_of_experts(placement, settings);
  return placement;
}

}  // namespace offsim::llama_cpp
