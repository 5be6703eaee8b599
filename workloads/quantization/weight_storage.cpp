#include "offsim/workloads/quantization/weight_storage.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/conversion.hpp"
#include "offsim/workloads/language/decoder.hpp"
#include "offsim/workloads/quantization/gguf_mix.hpp"
#include "offsim/workloads/quantization/unpacking.hpp"

namespace offsim {
namespace {

// A type of --weights: one format for every matrix, or a mix.
struct Storage {
  std::string name;
  std::optional<WeightFormat> format;
  const GgufMix* mix = nullptr;

  // The others need calibration or a converter, so they come as checkpoints.
  [[nodiscard]] bool is_made_while_loading() const {
    return name == "fp8" || name == "int8" || name == "4bit" || name == "w8a8";
  }
};

Storage find_storage(std::string_view text) {
  static const std::map<std::string, std::string> kOtherNames{{"4-bit", "4bit"},  {"nf4", "4bit"},
                                                              {"int4", "4bit"},   {"q3_k", "q3_k_m"},
                                                              {"q4_k", "q4_k_m"}, {"q5_k", "q5_k_m"}};
  std::string name = lowercase(text);
  if (kOtherNames.contains(name)) name = kOtherNames.at(name);
  if (const auto format = find_format(name)) return {name, format};
  std::vector<std::string> names = format_names();
  for (const GgufMix& mix : gguf_mixes()) {
    if (mix.name == name) return {.name = name, .mix = &mix};
    names.emplace_back(mix.name);
  }
  throw unknown_name("type for --weights", text, names);
}

bool is_layer_table(const Workload& workload) {
  return std::ranges::any_of(workload.kernels, [](const Kernel& kernel) { return kernel.shape.empty(); });
}

// A layer table has sizes and times alone. Its weights are taken to be 16-bit, and its times stay.
void resize_layers(Workload& workload, ComponentId component, const Storage& storage) {
  if (storage.name == "bf16") return;
  const std::vector<TensorId>& tensors = workload.components[component].tensors;
  for (std::int64_t layer = 0; layer < std::ssize(tensors); ++layer) {
    Tensor& tensor = workload.tensors[tensors[layer]];
    tensor.bytes = storage.format
                       ? storage.format->bytes(tensor.bytes.count() / 2 + tensor.bytes.count() % 2, 0)
                       : Bytes::rounded(tensor.bytes.real() *
                                        bits_in_usual_block(*storage.mix, layer, std::ssize(tensors)) / 16);
  }
  for (const PassId pass : every_pass_of(workload, component)) {
    for (const Step& step : workload.passes[pass].steps) {
      const auto* run = std::get_if<step::Run>(&step);
      if (run != nullptr && run->reads.size() == 1 && workload.kernels[run->kernel].shape.empty())
        workload.kernels[run->kernel].bytes = workload.tensors[run->reads.front()].bytes;
    }
  }
}

bool is_mostly_16_bit(const Workload& workload, ComponentId component) {
  Bytes all;
  Bytes wide;
  for (const TensorId id : workload.components[component].tensors) {
    all += workload.tensors[id].bytes;
    if (workload.tensors[id].dtype == "float32") wide += workload.tensors[id].bytes;
  }
  return all - wide > wide;
}

// The parents of these layers convert their input to the weight's type, which then must not be a narrow one.
bool sets_type_of_its_input(std::string_view tensor) {
  return std::ranges::any_of(
      std::array{"DenseReluDense.wo.", "time_embedder.", "t_embedder.", "time_embedding.", "patch_embed"},
      [&](std::string_view part) {
        const std::size_t at = tensor.find(part);
        return at != std::string_view::npos && (at == 0 || tensor[at - 1] == '.');
      });
}

// What the libraries leave alone: embeddings, and the float32 layers of a 16-bit model. Quantisers also leave
// convolutions, routers, the output layer, and T5's `wo`, which that class keeps in full precision.
StoredMatrices stored_alike(const Workload& workload, ComponentId component, const Matrices& matrices,
                            const Storage& storage) {
  const bool keeps_float32 = is_mostly_16_bit(workload, component);
  const bool is_cast = storage.format->unpacking == Unpacking::Cast;
  const bool is_calibrated = storage.name == "awq" || storage.name == "gptq";
  StoredMatrices stored;
  for (const auto& [id, matrix] : matrices) {
    const Tensor& tensor = workload.tensors[id];
    if (matrix.is_looked_up || (keeps_float32 && tensor.dtype == "float32")) continue;
    const bool is_spared = matrix.role == MatrixRole::Filter || matrix.role == MatrixRole::Output ||
                           matrix.role == MatrixRole::Router ||
                           tensor.name.ends_with("DenseReluDense.wo.weight") ||
                           (is_calibrated && matrix.role == MatrixRole::Vision);
    if (is_cast && storage.format->bits < 16 && sets_type_of_its_input(tensor.name)) continue;
    if (is_cast || !is_spared) stored[id] = {*storage.format, matrix.columns};
  }
  return stored;
}

// llama.cpp holds norms and biases in float32.
void widen_vectors(Workload& workload, ComponentId component, const Matrices& matrices) {
  for (const TensorId id : workload.components[component].tensors) {
    Tensor& tensor = workload.tensors[id];
    const bool is_vector = tensor.name.ends_with("bias") || tensor.name.ends_with("norm.weight");
    if (!is_vector || matrices.contains(id) || !is_plain_float(tensor)) continue;
    tensor.dtype = "float32";
    tensor.bytes = Bytes(tensor.elements) * 4;
  }
}

StoredMatrices stored_in_mix(Workload& workload, ComponentId component, const Matrices& matrices,
                             const GgufMix& mix) {
  const bool has_tokens =
      std::ranges::any_of(matrices, [](const auto& entry) { return entry.second.is_looked_up; });
  const bool is_denoiser = !has_tokens && workload.libraries.contains("diffusers");
  const bool is_in_llama_cpp = has_tokens && !workload.libraries.contains("diffusers");
  const Unpacking unpacking = is_in_llama_cpp ? Unpacking::InProduct : Unpacking::Operators;
  const ModelOutline model = outline_of(matrices);
  StoredMatrices stored;
  std::set<std::string> unsupported;
  for (const auto& [id, matrix] : matrices) {
    if (matrix.role == MatrixRole::Filter || matrix.role == MatrixRole::Vision) continue;
    const GgufType* type =
        is_denoiser ? type_in_denoiser(mix, matrix) : &type_in_text_model(mix, matrix, model);
    if (type == nullptr || (type->block_elements == 1 && !is_in_llama_cpp)) continue;
    stored[id] = {gguf_format(*type, unpacking), matrix.columns};
    if (!is_in_llama_cpp && !has_unpacking_operators(type->name)) unsupported.emplace(type->name);
  }
  if (is_in_llama_cpp && !stored.empty()) widen_vectors(workload, component, matrices);
  if (!unsupported.empty()) {
    workload.assumptions.push_back(fmt::format(
        "diffusers cannot unpack {} in {}; that is taken to cost what iq4_nl does.",
        join({unsupported.begin(), unsupported.end()}, " or "), workload.components[component].name));
  }
  return stored;
}

// False if the component has no weight to store.
bool store_component(Workload& workload, ComponentId component, const Storage& storage) {
  if (is_layer_table(workload)) {
    resize_layers(workload, component, storage);
    return true;
  }
  const Matrices matrices = find_matrices(workload, component);
  StoredMatrices stored = storage.format ? stored_alike(workload, component, matrices, storage)
                                         : stored_in_mix(workload, component, matrices, *storage.mix);
  if (stored.empty()) return false;
  if (storage.name == "bf16") {
    std::erase_if(stored,
                  [&](const auto& entry) { return workload.tensors[entry.first].dtype != "float32"; });
  }
  store_matrices(workload, component, stored);
  return true;
}

bool is_autoencoder_or_vocoder(std::string_view name) {
  return name.starts_with("vae") || name.ends_with("_vae") || name == "vocoder" || name == "movq" ||
         name == "vqvae";
}

std::map<ComponentId, Storage> storage_of_components(const Workload& workload, std::string_view spelling) {
  std::vector<std::string> names;
  for (const Component& component : workload.components) names.push_back(component.name);
  std::map<ComponentId, Storage> chosen;
  for (const std::string& item : split(spelling, ',')) {
    const std::size_t equals = item.find('=');
    if (equals == std::string::npos) {
      const Storage storage = find_storage(item);
      for (const ComponentId id : workload.components.ids()) {
        if (names.size() == 1 || !is_autoencoder_or_vocoder(workload.components[id].name))
          chosen.try_emplace(id, storage);
      }
      continue;
    }
    const std::string name(trim(item.substr(0, equals)));
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) throw unknown_name("component for --weights", name, names);
    chosen[ComponentId(found - names.begin())] = find_storage(trim(item.substr(equals + 1)));
  }
  return chosen;
}

void describe_storage(Workload& workload, std::string_view phrase) {
  workload.description += fmt::format("{}{}", workload.description.empty() ? "" : "; ", phrase);
}

}  // namespace

void set_weight_storage(Workload& workload, std::string_view spelling) {
  bool found = false;
  for (const auto& [id, storage] : storage_of_components(workload, spelling)) {
    if (convert_to_gguf(workload, storage.name)) return;
    if (has_ggml_passes(workload)) {
      throw InputError(
          fmt::format("--weights {}: {} has GGUF weights; give a GGUF type such as q8_0, or its config",
                      spelling, workload.name));
    }
    const Bytes before = totals(workload, id).weight_bytes;
    if (!store_component(workload, id, storage)) continue;
    found = true;
    Component& component = workload.components[id];
    component.checkpoint_storage.reset();
    Quantization& stored = component.quantization;
    const Bytes saved = stored.while_loading ? stored.checkpoint_bytes : before;
    if (storage.is_made_while_loading()) {
      stored = {storage.name, true, saved};
    } else if (storage.name != "bf16") {
      stored = {.type = storage.name};
    } else if (totals(workload, id).weight_bytes != before) {
      stored = {stored.type, true, saved};
    }
  }
  if (!found) {
    throw InputError(
        fmt::format("--weights {}: {} has no such weights in 16 or 32 bits; record it unquantised, or leave "
                    "the option out",
                    spelling, workload.name));
  }
  describe_storage(workload, fmt::format("weights stored as {}", spelling));
  workload.settings["weights"] = spelling;
  workload.assumptions.emplace_back(
      "The storage of --weights is modelled, not recorded, and code shown quantises only where it says so.");
}

void store_as_checkpoints_do(Workload& workload) {
  for (const ComponentId id : workload.components.ids()) {
    Component& component = workload.components[id];
    const auto storage = std::exchange(component.checkpoint_storage, nullptr);
    if (!storage) continue;
    const Matrices matrices = find_matrices(workload, id);
    StoredMatrices stored;
    for (const TensorId tensor : component.tensors) {
      const auto format = storage->formats.find(workload.tensors[tensor].name);
      if (format == storage->formats.end() || !is_plain_float(workload.tensors[tensor])) continue;
      stored[tensor] = {format->second, matrices.contains(tensor) ? matrices.at(tensor).columns : 0};
    }
    store_matrices(workload, id, stored);
    component.quantization = {.type = storage->type};
    describe_storage(workload,
                     fmt::format("{} stored as {}", workload.pipeline.empty() ? "weights" : component.name,
                                 storage->type));
    workload.assumptions.push_back(fmt::format(
        "The {} storage of {} follows its quantization_config, and its kernels are modelled, not recorded.",
        storage->type, component.name));
  }
}

}  // namespace offsim
