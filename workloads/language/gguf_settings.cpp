#include "offsim/workloads/language/gguf_settings.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"

// From src/llama-hparams.cpp and each load_arch_hparams in src/models/, at llama.cpp's commit f5e6915c2.
namespace offsim {
namespace {

constexpr std::int64_t kLargestSetting = 1 << 30;
constexpr std::int64_t kGemma3nLayersWithCache = 20;
constexpr std::int64_t kExaone4LayersIfSliding = 64;

// One layer in `period` attends to everything. An architecture that is not listed slides only where its
// file gives a pattern, whatever its window: so Mistral and Phi-3 do not.
struct SlidingRule {
  std::string_view architecture;
  std::int64_t period = 1;  // 0: every layer slides
  bool full_first = false;
  std::int64_t window = 0;  // where the file has none
  bool ignores_file = false;
};

constexpr SlidingRule kSlidingRules[] = {{"afmoe", 4},
                                         {"cohere2", 4},
                                         {"cohere2moe", 4, true},
                                         {"deepseek4", 0},
                                         {"exaone-moe", 4, false, 128},
                                         {"exaone4", 4, false, 4096},
                                         {"gemma2", 2, false, 4096},
                                         {"gemma3", 6},
                                         {"gemma3n", 5},
                                         {"gpt-oss", 2},
                                         {"laguna", 4, true},
                                         {"lfm2", 0},
                                         {"limite", 4},
                                         {"llama4", 4, false, 8192, true},
                                         {"mellum", 4},
                                         {"muse-glimmer", 4},
                                         {"olmo2", 4},
                                         {"plamo3", 8},
                                         {"ricursive", 5},
                                         {"smallthinker", 4, true, 0, true}};
constexpr std::int64_t kSmallThinkerWindow = 4096;

}  // namespace

GgufSettings::GgufSettings(const GgufHeader& header) : header_(header) {
  if (const auto* name = header.find<std::string>("general.architecture")) architecture_ = *name;
}

std::string GgufSettings::full(std::string_view key) const {
  return fmt::format("{}.{}", architecture_, key);
}

std::optional<std::int64_t> GgufSettings::find(std::string_view key, std::int64_t layer) const {
  const std::string name = full(key);
  if (!header_.values.contains(name)) return std::nullopt;
  const auto* value = header_.find<std::int64_t>(name);
  const auto* list = header_.find<std::vector<std::int64_t>>(name);
  if (list != nullptr && layer < std::ssize(*list)) value = &(*list)[layer];
  if (value != nullptr && *value >= 0 && *value <= kLargestSetting) return *value;
  throw InputError(
      fmt::format("{}: damaged GGUF header: {} must be a count up to {}{}; convert the model again",
                  header_.origin, quote(name), kLargestSetting, list != nullptr ? " for each layer" : ""));
}

std::int64_t GgufSettings::get(std::string_view key, std::int64_t layer) const {
  if (const auto value = find(key, layer); value && *value > 0) return *value;
  throw InputError(fmt::format("{}: damaged GGUF header: {} is missing or 0; convert the model again",
                               header_.origin, quote(full(key))));
}

std::int64_t GgufSettings::get_or(std::string_view key, std::int64_t layer, std::int64_t otherwise) const {
  return find(key, layer) ? get(key, layer) : otherwise;
}

std::int64_t GgufSettings::window_of(std::int64_t layer) const {
  constexpr std::string_view kPattern = "attention.sliding_window_pattern";
  const auto* found = std::ranges::find(kSlidingRules, architecture_, &SlidingRule::architecture);
  const SlidingRule rule = found != std::end(kSlidingRules) ? *found : SlidingRule();
  if (architecture_ == "exaone4" && get("block_count") < kExaone4LayersIfSliding) return 0;
  std::int64_t window = find("attention.sliding_window", layer).value_or(rule.window);
  if (rule.ignores_file && window > 0) window = rule.window > 0 ? rule.window : kSmallThinkerWindow;
  if (const auto* slides = header_.find<std::vector<std::int64_t>>(full(kPattern)))
    return layer < std::ssize(*slides) && (*slides)[layer] != 0 ? window : 0;
  const std::int64_t period = find(kPattern).value_or(rule.period);
  return period == 0 || layer % period != (rule.full_first ? 0 : period - 1) ? window : 0;
}

bool GgufSettings::shares_cache(std::int64_t layer) const {
  if (architecture_ == "gemma3n") return layer >= kGemma3nLayersWithCache;
  return layer >= get("block_count") - find("attention.shared_kv_layers").value_or(0) ||
         find("attention.kv_source_map", layer).value_or(layer) != layer;
}

// n_embd_r and n_embd_s together.
std::int64_t GgufSettings::state_elements() const {
  const auto optional = [&](std::string_view key) { return find(key).value_or(0); };
  const Bytes hidden(get("embedding_length"));  // a Quantity, which reports an overflow
  const std::int64_t taps = std::max<std::int64_t>(optional("ssm.conv_kernel") - 1, 0);
  if (const std::int64_t head = optional("wkv.head_size"))
    return (hidden * (find("token_shift_count").value_or(2) + head)).count();
  if (const std::int64_t length = optional("shortconv.l_cache")) return (hidden * (length - 1)).count();
  if (const std::int64_t head = optional("kda.head_dim"))
    return (Bytes(get("attention.head_count")) * head * (head + 3 * (taps > 0 ? taps : 3))).count();
  if (const Bytes inner(optional("ssm.inner_size")); inner > Bytes(0)) {
    const std::int64_t state = optional("ssm.state_size");
    return ((inner + Bytes(2 * optional("ssm.group_count")) * state) * taps + inner * state).count();
  }
  const std::int64_t heads = get("attention.head_count");
  const std::int64_t head = find("attention.key_length").value_or(hidden.count() / heads);
  return (Bytes(heads) * head * head).count();
}

LayerCache GgufSettings::cache_of(std::int64_t layer, Mixers mixers) const {
  const std::int64_t interval = std::max<std::int64_t>(find("full_attention_interval").value_or(1), 1);
  const bool is_listed = find("attention.recurrent_layers", layer).value_or((layer + 1) % interval) != 0;
  LayerCache cache;
  if (is_listed || mixers.recurrence) {
    cache.kind = CacheKind::Recurrent;
    cache.state_elements = state_elements();
  }
  // Lightning attention has the tensors of the usual kind, and Falcon-H1's layers have both kinds.
  const bool is_only_named_so = is_listed && !mixers.recurrence;
  if (is_only_named_so || !mixers.attention) return cache;
  // A count of 0 marks a layer without keys, such as a recurrent one or Nemotron's single projection.
  const bool has_no_key_heads = find("attention.head_count_kv", layer) == 0;
  if (!mixers.keys && (has_no_key_heads || find("attention.head_count", layer) == 0)) return cache;
  const std::int64_t heads = get("attention.head_count", layer);
  if (mixers.recurrence && has_no_key_heads) return cache;
  const std::int64_t key_heads = get_or("attention.head_count_kv", layer, heads);
  if (key_heads > heads) {
    throw InputError(
        fmt::format("{}: damaged GGUF header: it claims {} heads of keys, and only {} of queries; convert "
                    "the model again",
                    header_.origin, key_heads, heads));
  }

  cache.heads = heads;
  cache.key_heads = key_heads;
  cache.window = window_of(layer);
  const auto width = [&](const std::string& key) {
    const std::int64_t usual = get_or(key, 0, std::max<std::int64_t>(get("embedding_length") / heads, 1));
    return cache.window > 0 ? get_or(key + "_swa", 0, usual) : usual;
  };
  cache.key_width = width("attention.key_length");
  cache.value_width = width("attention.value_length");
  if (mixers.indexer) cache.index_width = find("attention.indexer.key_length").value_or(0);
  if (shares_cache(layer)) return cache;
  cache.kind = cache.window > 0 ? CacheKind::Sliding : CacheKind::Full;
  // Without these keys, the file is from before llama.cpp kept the latent vector, and has every head's.
  if (find("attention.key_length_mla").value_or(0) > 0) cache.kind = CacheKind::Latent;
  return cache;
}

}  // namespace offsim
