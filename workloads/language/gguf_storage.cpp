#include "offsim/workloads/language/gguf_storage.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/workloads/language/ggml_names.hpp"
#include "offsim/workloads/language/mixture.hpp"
#include "offsim/workloads/quantization/gguf_mix.hpp"

// As tensor_get_category and tensor_allows_quantization in llama.cpp's src/llama-quant.cpp.
namespace offsim {
namespace {

MatrixRole role_in_layer(std::string_view stem) {
  if (stem == "attn_v" || stem == "attn_qkv" || stem == "attn_kv_b") return MatrixRole::Value;
  if (stem == "attn_k") return MatrixRole::Key;
  if (stem == "attn_q") return MatrixRole::Query;
  if (stem == "attn_output") return MatrixRole::AttentionOutput;
  if (stem == "ffn_gate_inp") return MatrixRole::Router;
  if (stem.starts_with("ffn_up") || stem.starts_with("ffn_gate")) return MatrixRole::Up;
  return stem.starts_with("ffn_down") ? MatrixRole::Down : MatrixRole::Other;
}

bool holds_values(const DecoderLayer& layer) {
  return std::ranges::any_of(layer.weights, [](const DecoderWeight& weight) {
    return role_in_layer(stem_of(weight.name)) == MatrixRole::Value;
  });
}

// Null for a weight that the mix decides.
const GgufType* type_apart_from_mix(const DecoderWeight& weight) {
  const std::string_view stem = stem_of(weight.name);
  const WeightUse use = use_of(weight);
  if (use == WeightUse::Norm || use == WeightUse::Elementwise || stem == "position_embd")
    return find_gguf_type("f32");
  const bool is_spared =
      stem.starts_with("altup") || stem.starts_with("laurel") || stem == "per_layer_model_proj";
  return is_spared ? find_gguf_type("f16") : nullptr;
}

// `name` with `half` in place of gate_up, or after it.
std::string name_of_half(std::string name, std::string_view half) {
  constexpr std::string_view kBoth = "gate_up";
  const std::size_t at = name.rfind(kBoth);
  return at == std::string::npos ? fmt::format("{}.{}", name, half) : name.replace(at, kBoth.size(), half);
}

// Leaves `up` in its place, and returns the gate.
DecoderWeight split_off_gate(Workload& workload, DecoderWeight& up) {
  Tensor half = workload.tensors[up.tensor];
  half.elements /= 2;
  half.bytes = Bytes(half.bytes.count() / 2);
  workload.tensors[up.tensor] = half;
  workload.tensors[up.tensor].name = name_of_half(half.name, "up");
  half.name = name_of_half(half.name, "gate");
  std::int64_t& outputs = up.rows > 1 ? up.rows : up.columns;  // a bias is one row
  outputs /= 2;
  DecoderWeight gate{workload.tensors.add(std::move(half)), name_of_half(up.name, "gate"), up.rows,
                     up.columns};
  up.name = name_of_half(up.name, "up");
  workload.components.front().tensors.push_back(gate.tensor);
  return gate;
}

}  // namespace

void split_gate_and_up(Workload& workload) {
  if (!workload.mixture) return;
  const auto decoder = std::make_shared<Decoder>(*workload.decoder);
  const auto mixture = std::make_shared<Mixture>(*workload.mixture);
  for (DecoderLayer& layer : decoder->layers) {
    for (auto weight = layer.weights.begin(); weight != layer.weights.end(); ++weight) {
      if (stem_of(weight->name) != "ffn_gate_up_exps") continue;
      const TensorId up = weight->tensor;
      const DecoderWeight gate = split_off_gate(workload, *weight);
      const auto add_before_up = [&](std::vector<TensorId>& list) {
        if (const auto at = std::ranges::find(list, up); at != list.end()) list.insert(at, gate.tensor);
      };
      for (Module& module : workload.modules) add_before_up(module.tensors);
      for (ExpertLayer& experts : mixture->layers) add_before_up(experts.fused);
      weight = layer.weights.insert(weight, gate);
    }
  }
  workload.decoder = decoder;
  workload.mixture = mixture;
}

bool store_as_gguf(Workload& workload, std::string_view type) {
  const GgufMix* mix = find_gguf_mix(type);
  if (mix == nullptr) return false;
  const Decoder& decoder = *workload.decoder;
  if (!decoder.file.empty() && workload.components.front().quantization.type == mix->name) return true;
  ModelOutline model{.layers = std::ssize(decoder.layers)};
  if (workload.mixture && !workload.mixture->layers.empty())
    model.experts = workload.mixture->layers.front().experts;
  if (const LayerCache& first = decoder.layers.front().cache; first.key_heads > 0)
    model.queries_per_key = first.heads / first.key_heads;

  const auto store = [&](const DecoderWeight& weight, Matrix matrix, const ModelOutline& outline) {
    matrix.columns = weight.columns;
    const GgufType* stored = type_apart_from_mix(weight);
    if (stored == nullptr) stored = &type_in_text_model(*mix, matrix, outline);
    Tensor& tensor = workload.tensors[weight.tensor];
    tensor.dtype = stored->dtype();
    tensor.bytes = stored->row_bytes(tensor.elements);
  };
  for (const DecoderWeight& weight : decoder.input) {
    const bool is_table = &weight == &decoder.input.front() || stem_of(weight.name).ends_with("token_embd");
    store(weight, {.role = is_table ? MatrixRole::Embedding : MatrixRole::Other}, model);
  }
  // The rules count values among the layers that have them.
  ModelOutline of_values = model;
  of_values.layers = std::ranges::count_if(decoder.layers, holds_values);
  std::int64_t values = 0;
  for (std::int64_t index = 0; index < model.layers; ++index) {
    for (const DecoderWeight& weight : decoder.layers[index].weights) {
      const std::string_view stem = stem_of(weight.name);
      const MatrixRole role = role_in_layer(stem);
      const bool is_value = role == MatrixRole::Value;
      const std::int64_t experts = part_of(stem) == LayerPart::Experts ? model.experts : 0;
      store(weight, {.role = role, .layer = is_value ? values : index, .experts = experts},
            is_value ? of_values : model);
    }
    values += holds_values(decoder.layers[index]) ? 1 : 0;
  }
  for (const DecoderWeight& weight : decoder.output)
    store(weight, {.role = &weight == &decoder.output.back() ? MatrixRole::Output : MatrixRole::Other},
          model);

  if (!decoder.file.empty()) {
    auto of_another_file = std::make_shared<Decoder>(decoder);
    of_another_file->file.clear();
    workload.decoder = std::move(of_another_file);
  }
  Component& component = workload.components.front();
  component.quantization = {.type = std::string(mix->name)};
  component.checkpoint_storage.reset();
  workload.description += fmt::format("; weights stored as {}", mix->name);
  workload.settings["weights"] = mix->name;
  return true;
}

}  // namespace offsim
