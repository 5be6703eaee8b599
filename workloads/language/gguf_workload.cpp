#include "offsim/workloads/language/gguf_workload.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/ggml_graph.hpp"
#include "offsim/workloads/language/ggml_names.hpp"
#include "offsim/workloads/language/gguf_settings.hpp"
#include "offsim/workloads/language/mixture.hpp"

namespace offsim {
namespace {

constexpr std::int64_t kMostGgufLayers = 512;     // LLAMA_MAX_LAYERS
constexpr std::int64_t kMostGgufExperts = 4096;   // llama.cpp takes 1,024
constexpr std::size_t kMostTensorsOfLayer = 512;  // real layers have under 100
constexpr std::int64_t kGgufPromptTokens = 512;   // as for a config
constexpr std::int64_t kGgufSteps = 32;
constexpr std::string_view kTokenTable = "token_embd.weight";

// The values of general.file_type whose mix is not named after its commonest type.
constexpr std::pair<std::int64_t, std::string_view> kMixOfFileType[] = {
    {11, "q3_k_s"}, {12, "q3_k_m"}, {13, "q3_k_l"}, {14, "q4_k_s"}, {15, "q4_k_m"}, {16, "q5_k_s"},
    {17, "q5_k_m"}, {21, "q2_k_s"}, {22, "iq3_xs"}, {27, "iq3_m"},  {28, "iq2_s"},  {29, "iq2_m"}};

// Empty if its weights are plain floats.
std::string quantization_in(const GgufHeader& header) {
  std::map<const GgufType*, Bytes> bytes;
  for (const GgufTensor& tensor : header.tensors) {
    if (tensor.type->dtype() == tensor.type->name && tensor.type->name != "i32")
      bytes[tensor.type] += tensor.bytes;
  }
  if (bytes.empty()) return {};
  const auto* given = header.find<std::int64_t>("general.file_type");
  for (const auto& [file_type, mix] : kMixOfFileType) {
    if (given != nullptr && *given == file_type) return std::string(mix);
  }
  return std::string(
      std::ranges::max_element(bytes, {}, [](const auto& entry) { return entry.second; })->first->name);
}

// Of blk.3.ffn_up.weight.
std::optional<std::int64_t> layer_in_name(std::string_view name) {
  if (!name.starts_with("blk.")) return std::nullopt;
  std::uint32_t layer = 0;
  const char* last = name.data() + name.size();
  const auto [end, error] = std::from_chars(name.data() + 4, last, layer);
  return error == std::errc() && end != last && *end == '.' ? std::optional<std::int64_t>(layer)
                                                            : std::nullopt;
}

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> beginnings) {
  return std::ranges::any_of(beginnings,
                             [&](std::string_view beginning) { return name.starts_with(beginning); });
}

void refuse_unless_text_generator(const GgufHeader& header, const GgufSettings& settings) {
  const auto refusal = [&](std::string_view what, std::string_view advice) {
    return InputError(fmt::format("{}: {}; {}", header.origin, what, advice));
  };
  constexpr std::string_view kGiveTheModel = "give the GGUF file of the language model itself";
  const std::string& architecture = settings.architecture();
  const auto* type = header.find<std::string>("general.type");
  if (architecture == "clip" || (type != nullptr && *type == "mmproj"))
    throw refusal("an image or audio encoder (mmproj), and not a language model", kGiveTheModel);
  if (type != nullptr && (*type == "adapter" || *type == "imatrix"))
    throw refusal(fmt::format("an {}, and not a language model", *type), kGiveTheModel);
  if (header.tensors.empty()) throw refusal("the GGUF file has no tensors", kGiveTheModel);
  if (architecture.empty()) {
    throw refusal("the GGUF file has no general.architecture, so it is damaged or not a language model",
                  "for a diffusion model, give its config or catalog name with --weights");
  }
  const bool has_tokens = std::ranges::count(header.tensors, kTokenTable, &GgufTensor::name) > 0;
  if (!has_tokens && settings.find("block_count"))
    throw refusal(fmt::format("damaged, or not a language model: it has no {}", kTokenTable), kGiveTheModel);
  if (!has_tokens || architecture.starts_with("t5") || settings.find("attention.causal") == 0) {
    throw refusal(
        fmt::format("a {} model, and not a language model that generates text", quote(architecture)),
        "give its config or catalog name with --weights, such as --weights q4_k_m");
  }
}

GgufSettings::Mixers mixers_of(const DecoderLayer& layer) {
  const auto has = [&](std::initializer_list<std::string_view> beginnings) {
    return std::ranges::any_of(layer.weights, [&](const DecoderWeight& weight) {
      return weight.rows > 1 && starts_with_any(stem_of(weight.name), beginnings);
    });
  };
  const bool recurs = has({"ssm_", "time_mix_", "shortconv."});
  // A gated delta net's inputs are named as attention's, but its output is not.
  return {.attention = has({recurs ? "attn_output" : "attn_"}),
          .keys = has({"attn_k", "attn_qkv"}),
          .recurrence = recurs,
          .indexer = has({"indexer."})};
}

class GgufModelBuilder {
 public:
  explicit GgufModelBuilder(const GgufHeader& header) : header_(header), settings_(header) {}

  Workload build() {
    refuse_unless_text_generator(header_, settings_);
    const std::int64_t blocks = settings_.get("block_count");
    const std::int64_t layers = blocks - settings_.find("nextn_predict_layers").value_or(0);
    if (blocks > kMostGgufLayers || layers < 1)
      throw damaged(fmt::format("it claims {} layers, and must have 1 to {}", layers, kMostGgufLayers));
    sort_tensors(blocks);
    refuse_too_many(input_.size() + output_.size(), "outside its layers");
    component_.root = add_module({}, {.class_name = settings_.architecture()});
    for (const TensorId id : input_) decoder_.input.push_back(adopt(component_.root, id));
    const ModuleId list =
        add_module(component_.root, {.name = "blk", .class_name = "Layers", .kind = ModuleKind::List});
    for (std::int64_t layer = 0; layer < blocks; ++layer) {
      const ModuleId module = add_module(list, {.name = fmt::format("blk.{}", layer), .class_name = "Layer"});
      if (layer < layers) {
        add_layer(layer, module);
      } else {
        workload_.modules[module].tensors = in_layer_[layer];
      }
    }
    add_output();
    return finish();
  }

 private:
  [[nodiscard]] InputError damaged(std::string_view what) const {
    return InputError(fmt::format("{}: damaged GGUF header: {}; convert or download the model again",
                                  header_.origin, what));
  }

  void refuse_too_many(std::size_t tensors, std::string_view where) const {
    if (tensors > kMostTensorsOfLayer)
      throw damaged(
          fmt::format("it has {} tensors {}, above the limit of {}", tensors, where, kMostTensorsOfLayer));
  }

  [[nodiscard]] const GgufTensor& source(TensorId id) const { return header_.tensors[id.index]; }

  void sort_tensors(std::int64_t blocks) {
    in_layer_.resize(blocks);
    std::set<std::string_view> names;
    for (const GgufTensor& tensor : header_.tensors) {
      const std::string& name = tensor.name;
      if (!names.insert(name).second) throw damaged(fmt::format("the tensor {} appears twice", quote(name)));
      const TensorId id = workload_.tensors.add({.name = name,
                                                 .dtype = std::string(tensor.type->dtype()),
                                                 .elements = tensor.elements,
                                                 .bytes = tensor.bytes});
      component_.tensors.push_back(id);
      if (const auto layer = layer_in_name(name)) {
        if (*layer >= blocks)
          throw damaged(fmt::format("it claims {} layers, and has {}", blocks, quote(name)));
        in_layer_[*layer].push_back(id);
      } else if (starts_with_any(name, {"rope_", "nextn.", "mtp.", "v.", "a.", "mm.", "cls."})) {
        unread_.push_back(id);
      } else if (name.find("embd") != std::string::npos || name.starts_with("per_layer_")) {
        input_.insert(name == kTokenTable ? input_.begin() : input_.end(), id);
      } else {
        output_.push_back(id);
      }
    }
  }

  ModuleId add_module(ModuleId parent, Module module) {
    const ModuleId id = workload_.modules.add(std::move(module));
    component_.modules.push_back(id);
    if (parent.valid()) workload_.modules[parent].children.push_back(id);
    return id;
  }

  [[nodiscard]] DecoderWeight weight_of(TensorId id, std::int64_t experts = 1) const {
    const GgufTensor& tensor = source(id);
    const std::int64_t columns = std::min(tensor.shape.front(), tensor.elements / experts);
    return {id, tensor.name, tensor.elements / experts / columns, columns};
  }

  // A weight and its bias get one module.
  DecoderWeight adopt(ModuleId parent, const DecoderWeight& weight) {
    const std::string& path = workload_.modules[parent].name;
    const std::string name = fmt::format("{}{}{}", path, path.empty() ? "" : ".", stem_of(weight.name));
    const auto [entry, is_new] = leaves_.try_emplace(name);
    if (is_new) entry->second = add_module(parent, {.name = name, .class_name = "Weight"});
    Module& leaf = workload_.modules[entry->second];
    leaf.tensors.push_back(weight.tensor);
    if (use_of(weight) == WeightUse::Product) leaf.kind = ModuleKind::Linear;
    if (use_of(weight) == WeightUse::Rows) leaf.kind = ModuleKind::Embedding;
    return weight;
  }

  DecoderWeight adopt(ModuleId parent, TensorId id) { return adopt(parent, weight_of(id)); }

  void add_layer(std::int64_t index, ModuleId module) {
    std::vector<TensorId>& tensors = in_layer_[index];
    if (tensors.empty()) throw damaged(fmt::format("it has no tensor of the layer blk.{}", index));
    std::ranges::stable_sort(tensors, {}, [&](TensorId id) { return part_of(stem_of(source(id).name)); });
    DecoderLayer layer{.module = module};
    for (const TensorId id : tensors) {
      const std::string_view stem = stem_of(source(id).name);
      if (stem == "ffn_down.0") {
        throw InputError(
            fmt::format("{}: each expert is a tensor of its own, which llama.cpp no longer loads; give a "
                        "newer conversion",
                        header_.origin));
      }
      layer.weights.push_back(part_of(stem) == LayerPart::Experts ? add_to_experts(index, module, id)
                                                                  : adopt(module, id));
    }
    refuse_too_many(tensors.size(), fmt::format("in blk.{}", index));
    layer.cache = settings_.cache_of(index, mixers_of(layer));
    has_indexer_ |= layer.cache.index_width > 0;
    decoder_.layers.push_back(std::move(layer));
  }

  DecoderWeight add_to_experts(std::int64_t index, ModuleId layer, TensorId id) {
    const std::int64_t experts = settings_.get("expert_count");
    const std::int64_t top_k = settings_.get("expert_used_count", index);
    if (experts > kMostGgufExperts || top_k > experts)
      throw damaged(fmt::format("it claims to use {} of {} experts; the limit is {}", top_k, experts,
                                kMostGgufExperts));
    const GgufTensor& tensor = source(id);
    if (tensor.shape.back() != experts && experts > 1)
      throw damaged(fmt::format("it claims {} experts, and {} holds {}", experts, quote(tensor.name),
                                tensor.shape.back()));
    const std::string name = fmt::format("blk.{}.experts", index);
    if (mixture_.layers.empty() || workload_.modules[mixture_.layers.back().module].name != name) {
      mixture_.layers.push_back({.module = add_module(layer, {.name = name, .class_name = "Experts"}),
                                 .experts = static_cast<std::int32_t>(experts),
                                 .top_k = static_cast<std::int32_t>(top_k)});
    }
    mixture_.layers.back().fused.push_back(id);
    workload_.modules[mixture_.layers.back().module].tensors.push_back(id);
    return weight_of(id, experts);
  }

  void add_output() {
    constexpr std::string_view kProjection = "output.weight";
    std::ranges::stable_sort(output_, {}, [&](TensorId id) {
      return std::pair(stem_of(source(id).name) == "output", source(id).name == kProjection);
    });
    for (const TensorId id : output_) decoder_.output.push_back(adopt(component_.root, id));
    if (decoder_.output.empty() || decoder_.output.back().name != kProjection) {
      DecoderWeight tied = decoder_.input.front();
      tied.name = kProjection;
      decoder_.output.push_back(adopt(component_.root, tied));
    }
    if (!unread_.empty())
      add_module(component_.root, {.name = "unread", .class_name = "Weight", .tensors = unread_});
  }

  Workload finish() {
    decoder_.architecture = settings_.architecture();
    decoder_.file = header_.origin;
    decoder_.hidden = settings_.get("embedding_length");
    decoder_.vocabulary = decoder_.output.back().rows;
    decoder_.longest_context = settings_.find("context_length").value_or(0);
    decoder_.prompt_tokens = kGgufPromptTokens;
    component_.name = "model";
    component_.quantization.type = quantization_in(header_);
    workload_.name = std::filesystem::path(header_.origin).stem().string();
    workload_.description = fmt::format("GGUF file of a {} model, {}", decoder_.architecture,
                                        component_.quantization.type.empty()
                                            ? "unquantised"
                                            : "weights stored as " + component_.quantization.type);
    if (!header_.is_whole) {
      workload_.assumptions.emplace_back(
          "The GGUF file is cut off before its last weight. Its header is all that offsim needs, but "
          "llama.cpp needs the rest.");
    }
    if (has_indexer_)
      workload_.assumptions.emplace_back("Sparse attention is taken to read, and keep, every token.");
    workload_.components.add(std::move(component_));
    workload_.decoder = std::make_shared<Decoder>(std::move(decoder_));
    if (!mixture_.layers.empty()) workload_.mixture = std::make_shared<Mixture>(std::move(mixture_));
    use_ggml_passes(workload_, kGgufSteps);
    return std::move(workload_);
  }

  const GgufHeader& header_;
  GgufSettings settings_;
  Workload workload_;
  Component component_;
  Decoder decoder_;
  Mixture mixture_;
  std::vector<TensorId> input_;
  std::vector<std::vector<TensorId>> in_layer_;
  std::vector<TensorId> output_;
  std::vector<TensorId> unread_;  // encoders of images and sound, heads that draft tokens, and rotary tables
  std::map<std::string, ModuleId> leaves_;
  bool has_indexer_ = false;
};

}  // namespace

Workload gguf_workload(const GgufHeader& header) { return GgufModelBuilder(header).build(); }

}  // namespace offsim
