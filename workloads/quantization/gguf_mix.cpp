#include "offsim/workloads/quantization/gguf_mix.hpp"

#include <algorithm>
#include <utility>

#include "offsim/core/text.hpp"

namespace offsim {
namespace {

using Role = MatrixRole;

// Whether `name` is one of the words of `list`.
bool is_among(std::string_view name, std::string_view list) {
  for (std::size_t start = 0; start < list.size();) {
    const std::size_t end = std::min(list.find(' ', start), list.size());
    if (list.substr(start, end - start) == name) return true;
    start = end + 1;
  }
  return false;
}

enum class When : std::uint8_t {
  Always,
  FirstTwo,
  FirstFour,
  FirstSixteenth,
  FirstEighth,
  Sensitive,  // the first and last eighth of the layers, and every third between them
  Middle,
  SharedKeys,  // four or more query heads to a key head
  SharedKeysOrExperts,
  EightExperts,
  SensitiveOfEightExperts,
};

// The first rule that matches decides.
struct MixRule {
  Role role;
  std::string_view mixes;  // empty for all
  When when;
  std::string_view type;
};

constexpr std::string_view kTwoBitMixes = "iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq2_m";

// The outcomes of llama.cpp's src/llama-quant.cpp. Falcon's exceptions are left out.
constexpr MixRule kTextRules[] = {
    {Role::Output, "q8_0", When::Always, "q8_0"},
    {Role::Output, kTwoBitMixes, When::Always, "q5_k"},
    {Role::Output, "iq3_xxs", When::Always, "q5_k"},
    {Role::Output, "", When::Always, "q6_k"},

    {Role::Embedding, "iq1_s iq1_m iq2_xxs iq2_xs", When::Always, "q2_k"},
    {Role::Embedding, "iq2_s iq2_m iq3_xxs", When::Always, "iq3_s"},
    {Role::Embedding, "tq1_0 tq2_0", When::Always, "q4_k"},

    {Role::Value, kTwoBitMixes, When::SharedKeysOrExperts, "q4_k"},
    {Role::Value, "iq2_s iq2_m", When::Always, "iq3_s"},
    {Role::Value, kTwoBitMixes, When::Always, "q2_k"},
    {Role::Value, "", When::EightExperts, "q8_0"},
    {Role::Value, "q2_k q2_k_s iq3_xxs iq3_xs iq3_s", When::SharedKeys, "q4_k"},
    {Role::Value, "q2_k", When::Always, "q3_k"},
    {Role::Value, "q3_k_m", When::FirstTwo, "q5_k"},
    {Role::Value, "q3_k_m iq3_m", When::Always, "q4_k"},
    {Role::Value, "q3_k_l", When::Always, "q5_k"},
    {Role::Value, "iq4_nl iq4_xs", When::SharedKeys, "q5_k"},
    {Role::Value, "q4_k_m q5_k_m", When::Sensitive, "q6_k"},
    {Role::Value, "q4_k_s", When::FirstFour, "q5_k"},

    {Role::Key, kTwoBitMixes, When::EightExperts, "q4_k"},
    {Role::Key, "", When::EightExperts, "q8_0"},
    {Role::Key, "iq3_xs", When::Always, "iq3_xxs"},
    {Role::Key, "iq3_xxs", When::Always, "iq2_s"},
    {Role::Query, "iq3_xs", When::Always, "iq3_xxs"},
    {Role::Query, "iq3_xxs", When::Always, "iq2_s"},

    {Role::AttentionOutput, kTwoBitMixes, When::EightExperts, "q5_k"},
    {Role::AttentionOutput, "q2_k iq3_xs iq3_xxs iq3_s iq3_m q3_k_s q3_k_m iq4_nl iq4_xs q4_k_s q4_k_m",
     When::EightExperts, "q5_k"},
    {Role::AttentionOutput, "q3_k_l", When::EightExperts, "q3_k"},
    {Role::AttentionOutput, "iq1_s iq1_m", When::Always, "iq2_xxs"},
    {Role::AttentionOutput, "iq2_s iq2_m iq3_xxs", When::Always, "iq3_s"},
    {Role::AttentionOutput, "q2_k", When::Always, "q3_k"},
    {Role::AttentionOutput, "q3_k_m iq3_m", When::Always, "q4_k"},
    {Role::AttentionOutput, "q3_k_l", When::Always, "q5_k"},

    {Role::Down, "iq2_s iq2_m", When::FirstEighth, "iq3_s"},
    {Role::Down, kTwoBitMixes, When::FirstEighth, "q2_k"},
    {Role::Down, "q2_k", When::Always, "q3_k"},
    {Role::Down, "q2_k_s iq3_m", When::FirstEighth, "q4_k"},
    {Role::Down, "iq3_m", When::SensitiveOfEightExperts, "q4_k"},
    {Role::Down, "q3_k_m", When::FirstSixteenth, "q5_k"},
    {Role::Down, "q3_k_m", When::Always, "q4_k"},
    {Role::Down, "q3_k_l", When::Always, "q5_k"},
    {Role::Down, "q4_k_m q5_k_m", When::Sensitive, "q6_k"},
    {Role::Down, "q4_k_s iq4_nl iq4_xs", When::FirstEighth, "q5_k"},

    {Role::Up, "iq3_xs", When::Middle, "iq3_xxs"},
};

// The outcomes of ComfyUI-GGUF's tools/lcpp.patch.
constexpr MixRule kDenoiserRules[] = {
    {Role::Value, "q2_k", When::Always, "q3_k"},         {Role::Value, "q3_k_m", When::Always, "q4_k"},
    {Role::Value, "q3_k_l", When::Always, "q5_k"},       {Role::Value, "q4_k_m q5_k_m", When::Always, "q6_k"},
    {Role::Down, "q3_k_m", When::Always, "q4_k"},        {Role::Down, "q3_k_l q4_k_s", When::Always, "q5_k"},
    {Role::Down, "q4_k_m q5_k_m", When::Always, "q6_k"}, {Role::Down, "q4_0", When::Always, "q4_1"},
    {Role::Down, "q5_0", When::Always, "q5_1"},
};

bool holds(When when, std::int64_t layer, const ModelOutline& model) {
  const std::int64_t eighth = model.layers / 8;
  const bool is_middle = layer >= eighth && layer < 7 * model.layers / 8;
  const bool is_sensitive = !is_middle || (layer - eighth) % 3 == 2;
  switch (when) {
    case When::Always:
      return true;
    case When::FirstTwo:
      return layer < 2;
    case When::FirstFour:
      return layer < 4;
    case When::FirstSixteenth:
      return layer < model.layers / 16;
    case When::FirstEighth:
      return layer < eighth;
    case When::Sensitive:
      return is_sensitive;
    case When::Middle:
      return is_middle;
    case When::SharedKeys:
      return model.queries_per_key >= 4;
    case When::SharedKeysOrExperts:
      return model.queries_per_key >= 4 || model.experts >= 4;
    case When::EightExperts:
      return model.experts == 8;
    case When::SensitiveOfEightExperts:
      return model.experts == 8 && is_sensitive;
  }
  return false;
}

std::string_view ruled_type(std::span<const MixRule> rules, const GgufMix& mix, const Matrix& matrix,
                            const ModelOutline& model) {
  for (const MixRule& rule : rules) {
    if (rule.role == matrix.role && (rule.mixes.empty() || is_among(mix.name, rule.mixes)) &&
        holds(rule.when, matrix.layer, model))
      return rule.type;
  }
  return mix.usual_type;
}

std::string_view wanted_type(const GgufMix& mix, const Matrix& matrix, const ModelOutline& model) {
  constexpr std::int64_t kLayersOf70B = 80;
  if (matrix.role == Role::Router) return "f32";
  if (mix.usual_type == "mxfp4") {
    const bool is_table = matrix.role == Role::Output || matrix.role == Role::Embedding;
    const bool is_dense = model.experts == 0 && mix.name == "mxfp4";
    return matrix.experts > 0 || (is_dense && !is_table) ? "mxfp4" : "q8_0";
  }
  const std::string_view type = ruled_type(kTextRules, mix, matrix, model);
  const bool is_value_of_70b = matrix.role == Role::Value && model.layers == kLayersOf70B &&
                               model.queries_per_key > 1 && !is_among(mix.name, kTwoBitMixes);
  return is_value_of_70b && is_among(type, "q3_k q4_k") ? "q5_k" : type;
}

// What stands in where a row is no whole number of blocks.
std::string_view with_short_blocks(std::string_view type) {
  if (type == "q4_k") return "q5_0";
  if (type == "q5_k") return "q5_1";
  if (type == "q6_k") return "q8_0";
  return type.starts_with("tq") ? "q4_0" : "iq4_nl";
}

bool suits(const Matrix& matrix, std::string_view type) {
  return matrix.columns % find_gguf_type(type)->block_elements == 0;
}

}  // namespace

std::span<const GgufMix> gguf_mixes() {
  static constexpr GgufMix kMixes[] = {
      {"q8_0", "q8_0"},       {"q6_k", "q6_k"},   {"q5_k_m", "q5_k"},    {"q5_k_s", "q5_k"},
      {"q5_1", "q5_1"},       {"q5_0", "q5_0"},   {"q4_k_m", "q4_k"},    {"q4_k_s", "q4_k"},
      {"q4_1", "q4_1"},       {"q4_0", "q4_0"},   {"q3_k_l", "q3_k"},    {"q3_k_m", "q3_k"},
      {"q3_k_s", "q3_k"},     {"q2_k", "q2_k"},   {"q2_k_s", "q2_k"},    {"iq4_nl", "iq4_nl"},
      {"iq4_xs", "iq4_xs"},   {"iq3_m", "iq3_s"}, {"iq3_s", "iq3_s"},    {"iq3_xs", "iq3_s"},
      {"iq3_xxs", "iq3_xxs"}, {"iq2_m", "iq2_s"}, {"iq2_s", "iq2_xs"},   {"iq2_xs", "iq2_xs"},
      {"iq2_xxs", "iq2_xxs"}, {"iq1_m", "iq1_m"}, {"iq1_s", "iq1_s"},    {"tq2_0", "tq2_0"},
      {"tq1_0", "tq1_0"},     {"mxfp4", "mxfp4"}, {"mxfp4_moe", "mxfp4"}};
  return kMixes;
}

const GgufMix* find_gguf_mix(std::string_view name) {
  std::string wanted = lowercase(trim(name));
  if (is_among(wanted, "q3_k q4_k q5_k")) wanted += "_m";
  const auto found = std::ranges::find(gguf_mixes(), wanted, &GgufMix::name);
  return found == gguf_mixes().end() ? nullptr : &*found;
}

bool is_gguf_weight_type(std::string_view type) {
  if (find_gguf_mix(type) != nullptr) return true;
  // These two are also the names of checkpoints' formats.
  return type != "bf16" && type != "nvfp4" && find_gguf_type(type) != nullptr;
}

ModelOutline outline_of(const Matrices& matrices) {
  ModelOutline model;
  std::int64_t query = 0;
  std::int64_t value = 0;
  for (const auto& [id, matrix] : matrices) {
    if (matrix.role == Role::Vision) continue;
    model.layers = std::max(model.layers, matrix.layer + 1);
    model.experts = std::max(model.experts, matrix.experts);
    // The output projection has the queries' size even where theirs also holds a gate.
    if (matrix.role == Role::AttentionOutput) query = matrix.elements;
    if (matrix.role == Role::Value) value = matrix.elements;
  }
  if (value > 0) model.queries_per_key = std::max<std::int64_t>(1, query / value);
  return model;
}

const GgufType& type_in_text_model(const GgufMix& mix, const Matrix& matrix, const ModelOutline& model) {
  std::string_view type = wanted_type(mix, matrix, model);
  if (matrix.role == Role::Output && !suits(matrix, mix.usual_type)) type = "q8_0";
  if (!suits(matrix, type)) type = with_short_blocks(type);
  return *find_gguf_type(suits(matrix, type) ? type : "f16");
}

const GgufType* type_in_denoiser(const GgufMix& mix, const Matrix& matrix) {
  if (!matrix.is_in_block || matrix.role == Role::Router) return nullptr;
  const std::string_view type = ruled_type(kDenoiserRules, mix, matrix, {});
  return suits(matrix, type) ? find_gguf_type(type) : nullptr;
}

double bits_in_usual_block(const GgufMix& mix, std::int64_t layer, std::int64_t layers) {
  // Attention of four square matrices, and a feed-forward part of twice that size.
  constexpr std::pair<Role, double> kTwelfths[] = {{Role::Query, 1}, {Role::Key, 1},
                                                   {Role::Value, 1}, {Role::AttentionOutput, 1},
                                                   {Role::Up, 5},    {Role::Down, 3}};
  double bits = 0;
  for (const auto& [role, twelfths] : kTwelfths) {
    const GgufType& type = type_in_text_model(mix, {.role = role, .layer = layer}, {.layers = layers});
    bits +=
        twelfths / 12 * 8 * static_cast<double>(type.block_bytes) / static_cast<double>(type.block_elements);
  }
  return bits;
}

}  // namespace offsim
