#include "offsim/workloads/quantization/matrices.hpp"

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <optional>

#include "offsim/core/text.hpp"
#include "offsim/workloads/language/decoder.hpp"

namespace offsim {
namespace {

std::optional<std::int64_t> list_position(std::string_view part) {
  std::int32_t number = 0;
  const auto [end, error] = std::from_chars(part.data(), part.data() + part.size(), number);
  if (error != std::errc() || end != part.data() + part.size() || number < 0) return std::nullopt;
  return number;
}

// By the habits of transformers and diffusers.
MatrixRole role_of_name(std::string name) {
  if (name.ends_with(".weight")) name.resize(name.rfind('.'));
  name.insert(0, ".");
  const auto ends = [&](std::initializer_list<std::string_view> endings) {
    return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
  };
  const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  if (has(".vis") || has("multi_modal_projector") || has(".audio_tower")) return MatrixRole::Vision;
  if (ends({".lm_head", ".embed_out"})) return MatrixRole::Output;
  if (ends({".gate", ".router", ".router.layer", ".shared_expert_gate"})) return MatrixRole::Router;
  if (ends({".q_proj", ".q", ".to_q"})) return MatrixRole::Query;
  if (ends({".k_proj", ".k", ".to_k"})) return MatrixRole::Key;
  if (ends({".v_proj", ".v", ".to_v", ".qkv_proj", ".query_key_value", ".c_attn", ".kv_b_proj"}))
    return MatrixRole::Value;
  if (ends({".o_proj", ".o", ".out_proj", "attn.c_proj", "attention.dense"}))
    return MatrixRole::AttentionOutput;
  if (ends({".down_proj", ".wo", ".w2", ".fc2", "mlp.c_proj", ".dense_4h_to_h", ".net.2"}))
    return MatrixRole::Down;
  if (ends({"up_proj", ".gate_proj", ".wi", ".wi_0", ".wi_1", ".w1", ".w3", ".fc1", ".c_fc"}))
    return MatrixRole::Up;
  return MatrixRole::Other;
}

bool is_token_table(std::string_view name) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"embed_tokens.weight", "shared.weight", "wte.weight",
                                              "embed_in.weight", "token_embedding.weight",
                                              "word_embeddings.weight"},
      [&](std::string_view ending) { return name.ends_with(ending); });
}

void add_owned_matrices(const Workload& workload, const Component& component, Matrices& matrices) {
  for (const ModuleId id : component.modules) {
    const Module& module = workload.modules[id];
    for (const TensorId tensor : module.tensors) {
      if (!workload.tensors[tensor].name.ends_with("weight")) continue;
      if (module.kind == ModuleKind::Linear) matrices.try_emplace(tensor);
      if (module.kind == ModuleKind::Convolution) matrices[tensor].role = MatrixRole::Filter;
      if (module.kind == ModuleKind::Embedding) matrices[tensor].is_looked_up = true;
    }
  }
}

void add_factors_of_products(const Workload& workload, ComponentId component, Matrices& matrices) {
  for (const PassId pass : every_pass_of(workload, component)) {
    for (const Step& step : workload.passes[pass].steps) {
      const auto* run = std::get_if<step::Run>(&step);
      if (run == nullptr) continue;
      const Kernel& kernel = workload.kernels[run->kernel];
      if (kernel.kind != KernelKind::Matmul || kernel.shape.empty()) continue;
      const std::int64_t rows = kernel.shape[2];
      const std::int64_t columns = kernel.shape[3];
      for (const TensorId id : run->reads) {
        const Tensor& tensor = workload.tensors[id];
        if (columns <= 1 || rows == 0 || tensor.elements / columns < rows) continue;
        matrices[id].columns = columns;
        if (tensor.name.find("experts.") != std::string::npos && tensor.elements / columns > rows)
          matrices[id].experts = tensor.elements / columns / rows;
      }
    }
  }
}

// transformers may copy the chosen experts out first, so that no product reads their tensors.
void add_gathered_experts(const Decoder& decoder, Matrices& matrices) {
  for (const DecoderLayer& layer : decoder.layers) {
    for (const DecoderWeight& weight : layer.weights) {
      if (weight.name.ends_with("_exps.weight")) matrices[weight.tensor].columns = weight.columns;
    }
  }
}

void read_names(const Workload& workload, Matrices& matrices) {
  std::int64_t listed_experts = 0;
  std::vector<Matrix*> in_expert_lists;
  for (auto& [id, matrix] : matrices) {
    const std::string& name = workload.tensors[id].name;
    matrix.elements = workload.tensors[id].elements;
    if (matrix.role != MatrixRole::Filter) matrix.role = role_of_name(name);
    if (matrix.is_looked_up && is_token_table(name))
      matrix.role = matrix.columns > 0 ? MatrixRole::Output : MatrixRole::Embedding;
    const std::vector<std::string> parts = split(name, '.');
    for (std::size_t at = 1; at < parts.size(); ++at) {
      const auto position = list_position(parts[at]);
      if (!position) continue;
      // Sequential layers, as in `img_in.0.weight`, are no blocks.
      if (!matrix.is_in_block && at + 2 < parts.size()) {
        matrix.is_in_block = true;
        matrix.layer = *position;
      }
      if (parts[at - 1] != "experts") continue;
      listed_experts = std::max(listed_experts, *position + 1);
      in_expert_lists.push_back(&matrix);
    }
  }
  for (Matrix* matrix : in_expert_lists) matrix->experts = listed_experts;
}

// No product reads a table of tokens, but its rows are as long as those of the first query projection.
void find_width_of_embeddings(Matrices& matrices) {
  const auto first = std::ranges::find_if(matrices, [](const auto& entry) {
    return entry.second.role == MatrixRole::Query || entry.second.role == MatrixRole::Value;
  });
  if (first == matrices.end()) return;
  for (auto& [id, matrix] : matrices) {
    if (matrix.role == MatrixRole::Embedding) matrix.columns = first->second.columns;
  }
}

}  // namespace

bool is_plain_float(const Tensor& tensor) {
  const std::int64_t width = tensor.dtype == "float32" ? 4 : tensor.dtype.ends_with("float16") ? 2 : 0;
  return width > 0 && tensor.elements > 0 && tensor.bytes == Bytes(tensor.elements) * width;
}

Matrices find_matrices(const Workload& workload, ComponentId component) {
  Matrices matrices;
  add_owned_matrices(workload, workload.components[component], matrices);
  add_factors_of_products(workload, component, matrices);
  if (workload.decoder) add_gathered_experts(*workload.decoder, matrices);
  for (const TensorId id : workload.components[component].tensors) {
    const Tensor& tensor = workload.tensors[id];
    if (tensor.shares.valid()) matrices.erase(tensor.shares);
    if (tensor.shares.valid() || tensor.kind != TensorKind::Parameter || !is_plain_float(tensor))
      matrices.erase(id);
  }
  std::erase_if(matrices, [&](const auto& entry) {
    return entry.second.is_looked_up && !is_token_table(workload.tensors[entry.first].name);
  });
  read_names(workload, matrices);
  find_width_of_embeddings(matrices);
  return matrices;
}

}  // namespace offsim
