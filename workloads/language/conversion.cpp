#include "offsim/workloads/language/conversion.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <string_view>

#include "offsim/workloads/language/cache_growth.hpp"
#include "offsim/workloads/language/gguf_storage.hpp"
#include "offsim/workloads/language/mixture.hpp"
#include "offsim/workloads/quantization/gguf_mix.hpp"
#include "offsim/workloads/quantization/weight_storage.hpp"

namespace offsim {
namespace {

template <class DecoderType, class Visit>
void visit_decoder_weights(DecoderType& decoder, const Visit& visit) {
  std::ranges::for_each(decoder.input, visit);
  for (auto& layer : decoder.layers) std::ranges::for_each(layer.weights, visit);
  std::ranges::for_each(decoder.output, visit);
}

std::set<TensorId> fused_expert_tensors(const Workload& workload) {
  std::set<TensorId> fused;
  if (!workload.mixture) return fused;
  for (const ExpertLayer& layer : workload.mixture->layers)
    fused.insert(layer.fused.begin(), layer.fused.end());
  return fused;
}

// A tensor that was quantised when it was recorded may not show how many elements it stands for.
bool knows_sizes_of_weights(const Workload& workload) {
  bool knows = true;
  visit_decoder_weights(*workload.decoder, [&](const DecoderWeight& weight) {
    const Tensor& tensor = workload.tensors[weight.tensor];
    knows = knows && (is_plain_float(tensor) || tensor.kind != TensorKind::Parameter);
  });
  return knows || workload.decoder->has_ggml_passes || !workload.components.front().quantization.type.empty();
}

// llama.cpp reads no sliding window for these, and Mistral's files are of the first.
constexpr std::string_view kWithoutWindows[] = {"llama",    "phi3",  "phimoe",   "qwen2",
                                                "qwen2moe", "qwen3", "qwen3moe", "starcoder2"};

void drop_ignored_windows(Decoder& decoder) {
  if (std::ranges::count(kWithoutWindows, decoder.architecture) == 0) return;
  for (auto& layer : decoder.layers) {
    if (layer.cache.kind != CacheKind::Sliding) continue;
    layer.cache.kind = CacheKind::Full;
    layer.cache.window = 0;
  }
}

// A GGUF file holds no vision tower and no table of rotary angles. The passes are left to be made anew.
void keep_decoder_weights(Workload& workload) {
  std::set<TensorId> used = fused_expert_tensors(workload);
  const auto decoder = std::make_shared<Decoder>(*workload.decoder);
  visit_decoder_weights(*decoder, [&](const DecoderWeight& weight) { used.insert(weight.tensor); });
  Table<TensorId, Tensor> kept;
  Table<TensorId, TensorId> ids(workload.tensors.size());
  for (const TensorId id : used) {
    ids[id] = kept.add(workload.tensors[id]);
    TensorId& shares = kept.back().shares;
    if (shares.valid()) shares = ids[shares];
  }
  const auto translate = [&](std::vector<TensorId>& list) {
    for (TensorId& id : list) id = ids[id];
    std::erase(list, TensorId());
  };
  workload.tensors = std::move(kept);
  translate(workload.components.front().tensors);
  for (Module& module : workload.modules) translate(module.tensors);
  visit_decoder_weights(*decoder, [&](DecoderWeight& weight) { weight.tensor = ids[weight.tensor]; });
  if (!decoder->has_ggml_passes) drop_ignored_windows(*decoder);
  decoder->growth.reset();
  decoder->has_ggml_passes = true;
  workload.decoder = decoder;
  if (!workload.mixture) return;
  const auto mixture = std::make_shared<Mixture>(*workload.mixture);
  for (ExpertLayer& layer : mixture->layers) translate(layer.fused);
  workload.mixture = mixture;
}

// The converter keeps a checkpoint's MXFP4 as it is, and the quantiser then leaves it alone.
std::vector<TensorId> tensors_in_mxfp4(const Workload& workload) {
  const auto& pending = workload.components.front().checkpoint_storage;
  std::vector<TensorId> found;
  for (const TensorId id : fused_expert_tensors(workload)) {
    const Tensor& tensor = workload.tensors[id];
    const bool is_pending = pending && pending->formats.contains(tensor.name);
    if ((is_pending ? pending->formats.at(tensor.name).dtype : tensor.dtype) == "mxfp4") found.push_back(id);
  }
  return found;
}

}  // namespace

std::optional<std::string> why_no_ggml_passes(const Workload& workload) {
  if (!workload.decoder) return fmt::format("{} does not generate text", workload.name);
  if (workload.decoder->has_ggml_passes) return std::nullopt;
  if (workload.decoder->has_encoder)
    return fmt::format("{} has an encoder before its decoder", workload.name);
  const std::set<TensorId> fused = fused_expert_tensors(workload);
  std::optional<std::string> reason;
  visit_decoder_weights(*workload.decoder, [&](const DecoderWeight& weight) {
    const Tensor& tensor = workload.tensors[weight.tensor];
    const bool is_stack = weight.rows > 1 && weight.rows * weight.columns < tensor.elements;
    if (reason || fused.contains(weight.tensor)) return;
    if (weight.name.find(".experts.") != std::string::npos ||
        (is_stack && tensor.name.ends_with("linear.weight")))
      reason = fmt::format("offsim cannot tell how the experts in {} are chosen", tensor.name);
  });
  return reason;
}

bool gguf_holds_weights(const Workload& workload) {
  const std::string& type = workload.components.front().quantization.type;
  return has_ggml_passes(workload) || type.empty() || is_gguf_weight_type(type);
}

bool convert_to_gguf(Workload& workload, std::string_view type) {
  if (find_gguf_mix(type) == nullptr || why_no_ggml_passes(workload) || !knows_sizes_of_weights(workload))
    return false;
  const bool is_from_checkpoint = !workload.decoder->has_ggml_passes;
  keep_decoder_weights(workload);
  const std::vector<TensorId> kept = tensors_in_mxfp4(workload);
  store_as_gguf(workload, type);
  const GgufType& mxfp4 = *find_gguf_type("mxfp4");
  for (const TensorId id : kept) {
    workload.tensors[id].dtype = mxfp4.dtype();
    workload.tensors[id].bytes = mxfp4.row_bytes(workload.tensors[id].elements);
  }
  if (is_from_checkpoint) split_gate_and_up(workload);
  set_decode_steps(workload, std::ssize(workload.stages.back().passes));
  return true;
}

}  // namespace offsim
