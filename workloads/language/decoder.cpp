#include "offsim/workloads/language/decoder.hpp"

#include <algorithm>
#include <map>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/quantization/gguf_types.hpp"

namespace offsim {
namespace {

constexpr std::string_view kFp8Cache = "f8_e4m3";
constexpr std::int64_t kGgmlStateBytes = 4;  // llama.cpp keeps recurrent state in f32, whatever --kv-type

// A pass's time is nearly linear in the context, so one group at the mean is nearly exact. More of them
// follow the bend at which the GPU, and no longer the host, sets the pace.
constexpr std::int64_t kStepsOfOneGroup = 2048;
constexpr std::int64_t kStepsOfTwoGroups = 16'384;

// The keys, or the values, of one token.
Bytes cache_row_bytes(const Decoder& decoder, std::int64_t elements) {
  if (decoder.kv_type.empty()) return Bytes(elements) * (decoder.has_ggml_passes ? 2 : decoder.element_bytes);
  if (decoder.kv_type == kFp8Cache) return Bytes(elements);
  const GgufType& type = *find_gguf_type(parse_kv_type(decoder.kv_type));
  return Bytes((elements + type.block_elements - 1) / type.block_elements) * type.block_bytes;
}

}  // namespace

std::string parse_kv_type(std::string_view text, std::string_view what) {
  static const std::vector<std::string> kTypes{"f16",  "bf16", "f32",  "f8_e4m3", "q8_0",
                                               "q5_1", "q5_0", "q4_1", "q4_0",    "iq4_nl"};
  static const std::map<std::string, std::string> kOtherNames{
      {"fp16", "f16"},    {"float16", "f16"}, {"bfloat16", "bf16"},   {"fp32", "f32"},
      {"float32", "f32"}, {"fp8", "f8_e4m3"}, {"fp8_e4m3", "f8_e4m3"}};
  std::string name = lowercase(trim(text));
  if (kOtherNames.contains(name)) return kOtherNames.at(name);
  if (std::ranges::count(kTypes, name) == 0)
    throw unknown_name("type for " + std::string(what), text, kTypes);
  return name;
}

bool is_prefill(const Workload& workload, std::size_t stage) {
  return workload.decoder && (stage == 0 || workload.stages[stage - 1].call != workload.stages[stage].call);
}

TokenSpan tokens_of(const Workload& workload, std::size_t stage, std::size_t pass) {
  auto position = static_cast<std::int64_t>(pass);
  if (!workload.decoder) {
    for (std::size_t earlier = 0; earlier < stage; ++earlier)
      position += std::ssize(workload.stages[earlier].passes);
    return {position, 1};
  }
  const Decoder& decoder = *workload.decoder;
  if (!is_prefill(workload, stage)) return {decoder.prompt_tokens + position, 1};
  const std::int64_t chunk = decoder.prefill_chunk > 0 ? decoder.prefill_chunk : decoder.prompt_tokens;
  return {position * chunk, std::min(chunk, decoder.prompt_tokens - position * chunk)};
}

Bytes cache_bytes_per_token(const Decoder& decoder, std::size_t layer) {
  const LayerCache& cache = decoder.layers[layer].cache;
  if (cache.kind == CacheKind::None || cache.kind == CacheKind::Recurrent) return {};
  const Bytes index = cache_row_bytes(decoder, cache.index_width);
  if (cache.kind == CacheKind::Latent) return index + cache_row_bytes(decoder, cache.key_width);
  return index + cache_row_bytes(decoder, cache.key_heads * cache.key_width) +
         cache_row_bytes(decoder, cache.key_heads * cache.value_width);
}

Bytes cache_bytes(const Decoder& decoder, std::size_t layer, std::int64_t tokens) {
  const LayerCache& cache = decoder.layers[layer].cache;
  const std::int64_t held = cache.kind == CacheKind::Sliding ? std::min(tokens, cache.window) : tokens;
  const bool is_as_recorded = !decoder.has_ggml_passes && cache.state_bytes > Bytes();
  const Bytes state = is_as_recorded ? cache.state_bytes : Bytes(cache.state_elements) * kGgmlStateBytes;
  return (cache_bytes_per_token(decoder, layer) * held + state) * decoder.batch;
}

Bytes largest_cache_bytes(const Workload& workload) {
  if (!workload.decoder) return {};
  const std::size_t last = workload.stages.size() - 1;
  const std::int64_t tokens = tokens_of(workload, last, workload.stages[last].passes.size() - 1).end();
  Bytes sum;
  for (std::size_t layer = 0; layer < workload.decoder->layers.size(); ++layer)
    sum += cache_bytes(*workload.decoder, layer, tokens);
  return sum;
}

std::vector<StepGroup> group_steps(std::int64_t prompt_tokens, std::int64_t steps) {
  const std::int64_t shared = steps - 1;
  std::int64_t count = shared <= kStepsOfTwoGroups ? 2 : 3;
  if (shared <= std::max(kStepsOfOneGroup, prompt_tokens / 2)) count = std::min<std::int64_t>(shared, 1);
  std::vector<StepGroup> groups;
  for (std::int64_t group = 0; group < count; ++group) {
    // The step at `first` attends to the prompt, the steps before it, and its own token.
    const std::int64_t first = shared * group / count;
    const std::int64_t end = shared * (group + 1) / count;
    groups.push_back({end - first, prompt_tokens + (first + 1 + end) / 2});
  }
  groups.push_back({1, prompt_tokens + steps});
  return groups;
}

}  // namespace offsim
