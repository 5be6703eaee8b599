#include "offsim/api/loading/text_generators.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "offsim/api/loading/recorded_configs.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/cache_growth.hpp"
#include "offsim/workloads/language/conversion.hpp"
#include "offsim/workloads/language/routes.hpp"
#include "offsim/workloads/quantization/gguf_mix.hpp"

namespace offsim {
inline namespace api {
namespace {

constexpr std::int64_t kMostPromptChunks = 512;  // each is a pass of its own
constexpr std::array kPromptSettings{"tokens", "batch", "prefill_chunk"};

// Also as `model=q4_k_m`, since a bare model's one component has that name.
std::string requested_gguf_mix(const WorkloadRequest& request) {
  std::string type = request.weights.value_or("");
  if (type.starts_with("model=")) type.erase(0, type.find('=') + 1);
  return find_gguf_mix(trim(type)) != nullptr ? std::string(trim(type)) : "";
}

bool is_prompt_setting(const ShapeSettings::value_type& setting) {
  return std::ranges::count(kPromptSettings, setting.first) > 0;
}

// A recording's description ends in its prompt, and perhaps then its storage.
void describe_prompt(Workload& workload) {
  std::string& text = workload.description;
  const std::size_t start = std::min(text.find(", batch "), text.find(", prefill of "));
  const std::size_t end = start == std::string::npos ? start : text.find(", then ", start);
  if (end == std::string::npos) return;
  const Decoder& decoder = *workload.decoder;
  const bool has_chunks = decoder.prefill_chunk > 0 && decoder.prefill_chunk < decoder.prompt_tokens;
  text.replace(
      start, end - start,
      fmt::format("{}, prefill of {} tokens{}",
                  decoder.batch > 1 ? fmt::format(", batch {}", decoder.batch) : "", decoder.prompt_tokens,
                  has_chunks ? fmt::format(" in chunks of {}", decoder.prefill_chunk) : ""));
}

void set_ggml_prompt(Workload& workload, const ShapeSettings& shape) {
  const auto decoder = std::make_shared<Decoder>(*workload.decoder);
  const auto take = [&](const std::string& name, std::int64_t least, std::int64_t& value) {
    if (shape.contains(name)) value = parse_count(shape.at(name), option_of_setting(name), least, 1 << 20);
    workload.settings[name] = std::to_string(value);
  };
  take("tokens", 1, decoder->prompt_tokens);
  take("batch", 1, decoder->batch);
  take("prefill_chunk", 0, decoder->prefill_chunk);
  if (decoder->prefill_chunk > 0 && decoder->prompt_tokens > kMostPromptChunks * decoder->prefill_chunk) {
    throw InputError(
        fmt::format("{} tokens in chunks of {} pass the limit of {} chunks; give a larger --prefill-chunk",
                    decoder->prompt_tokens, decoder->prefill_chunk, kMostPromptChunks));
  }
  workload.decoder = decoder;
  if (const std::shared_ptr<const Mixture> mixture = workload.mixture) {
    set_mixture(workload, mixture->layers);  // the draws are for so many sequences
    if (mixture->routes && mixture->routes->table() != nullptr)
      set_routes(workload, *mixture->routes->table());
  }
  set_decode_steps(workload, std::ssize(workload.stages.back().passes));
  describe_prompt(workload);
}

}  // namespace

std::optional<Workload> generator_in_gguf(WorkloadRequest& request) {
  const std::string type = requested_gguf_mix(request);
  if (type.empty() || !std::ranges::all_of(request.shape, is_prompt_setting) ||
      !may_generate_text(request.source))
    return std::nullopt;
  std::optional<Workload> workload = workload_in_shape(request.source, {});
  if (!workload || why_no_ggml_passes(*workload)) return std::nullopt;
  shape_generator(request, *workload);
  if (!workload->decoder->has_ggml_passes) return std::nullopt;
  return workload;
}

void shape_generator(WorkloadRequest& request, Workload& workload) {
  if (!workload.decoder) return;
  if (convert_to_gguf(workload, requested_gguf_mix(request))) request.weights.reset();
  if (!workload.decoder->has_ggml_passes) return;
  if (request.compile && request.compile->mode != CompileMode::Eager) {
    throw InputError(fmt::format(
        "{} runs ggml's kernels, which torch.compile never sees; leave out --compile", workload.name));
  }
  if (std::ranges::none_of(request.shape, is_prompt_setting)) return;
  set_ggml_prompt(workload, request.shape);
  std::erase_if(request.shape, is_prompt_setting);
}

void describe_decoding(Workload& workload) {
  std::string& text = workload.description;
  const std::size_t end = text.find(" decode steps");
  const std::size_t start = end == std::string::npos ? end : text.rfind(", then ", end);
  if (!workload.decoder || start == std::string::npos) return;
  text.replace(start, end - start, fmt::format(", then {}", workload.stages.back().passes.size()));
}

void apply_kv_type(const WorkloadRequest& request, Workload& workload, Context& context) {
  if (!request.kv_type) return;
  if (!workload.decoder) {
    throw InputError(
        fmt::format("--kv-type: {} does not generate text, so it has no cache; leave it out", workload.name));
  }
  const Bytes before = largest_cache_bytes(workload);
  set_kv_type(workload, *request.kv_type);
  if (workload.decoder->has_ggml_passes || largest_cache_bytes(workload) == before) return;
  context.note(
      "--kv-type is modelled, not recorded: PyTorch's kernels are taken to read the cache in that type");
}

void note_generation_limits(const WorkloadRequest& request, const Workload& workload, Context& context) {
  if (!workload.decoder) return;
  if (request.steps && !has_growing_cache(workload)) {
    context.note(
        "--steps repeats recorded steps, whose cache does not grow; that needs a recording of three or more "
        "tokens with a dynamic cache, whose steps call the same modules");
  }
  const std::int64_t tokens = workload.decoder->prompt_tokens + std::ssize(workload.stages.back().passes);
  const std::int64_t longest = workload.decoder->longest_context;
  if (longest > 0 && tokens > longest)
    context.note(fmt::format("this run reaches {} tokens, and the model was made for {}", tokens, longest));
}

}  // namespace api
}  // namespace offsim
