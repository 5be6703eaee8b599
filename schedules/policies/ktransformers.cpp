#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/policies/serving.hpp"
#include "offsim/workloads/machine.hpp"

// KTransformers under SGLang (its kt_ep_wrapper.py): each layer's first experts stay on the GPU, and the CPU
// computes the others meanwhile.
namespace offsim::ktransformers {
namespace {

constexpr char kGpuExperts[] = "num_gpu_experts";
constexpr char kThreshold[] = "gpu_prefill_token_threshold";

void run_side_by_side(ExpertRunner& runner, std::int32_t on_gpu) {
  const std::span<const ExpertLoad> loads = runner.turn().loads;
  const auto split = std::ranges::lower_bound(loads, on_gpu, {}, &ExpertLoad::expert);
  runner.read_choice();
  runner.run_on_cpu({split, loads.end()});
  runner.run_on_gpu({loads.begin(), split});
}

// Idle experts are uploaded too, and nothing overlaps.
void run_whole_layer_on_gpu(ExpertRunner& runner, std::int32_t on_gpu, std::int32_t experts) {
  const std::int32_t layer = runner.turn().layer;
  for (std::int32_t expert = on_gpu; expert < experts; ++expert)
    runner.upload({layer, expert}, ExpertRunner::Upload::InOrder);
  runner.run_on_gpu(runner.turn().loads);
  for (std::int32_t expert = on_gpu; expert < experts; ++expert) runner.drop({layer, expert});
}

Bytes pool_bytes(const Workload& workload, std::int32_t on_gpu, bool holds_whole_layer) {
  Bytes kept;
  Bytes largest_layer;
  for (const ExpertLayer& layer : workload.mixture->layers) {
    const Bytes each = expert_bytes(workload, layer, 0);
    kept += each * std::min(on_gpu, layer.experts);
    largest_layer = std::max(largest_layer, each * layer.experts);
  }
  return holds_whole_layer ? kept + largest_layer : kept;
}

std::vector<TensorId> expert_tensors(const Workload& workload) {
  std::vector<TensorId> tensors;
  for (const ExpertLayer& layer : workload.mixture->layers) {
    for (std::int32_t expert = 0; expert < (layer.fused.empty() ? layer.experts : 1); ++expert)
      std::ranges::copy(tensors_of(workload, layer, expert), std::back_inserter(tensors));
  }
  return tensors;
}

std::int32_t most_experts(const Workload& workload) {
  return std::ranges::max(workload.mixture->layers, {}, &ExpertLayer::experts).experts;
}

Hooks hooks(const Target& target) {
  const Workload& workload = target.builder.workload();
  const std::vector<ExpertLayer>& layers = workload.mixture->layers;
  const auto on_gpu = static_cast<std::int32_t>(target.options.count(kGpuExperts));
  const std::int64_t threshold = target.options.count(kThreshold);
  Placement placement = served_placement(target);
  if (on_gpu == most_experts(workload)) return placed_hooks(target, std::move(placement));

  // With none on the GPU, which ones are chosen does not matter.
  const Placing divided = on_gpu > 0 ? Placing::Cached : Placing::Cpu;
  for (const TensorId tensor : expert_tensors(workload)) {
    placement.decode.placings[tensor] = divided;
    placement.prefill.placings[tensor] = threshold > 0 ? Placing::Cached : divided;
  }
  if (threshold > 0) placement.prefill_from = threshold;
  placement.prefill.expert_pool = placement.decode.expert_pool = pool_bytes(workload, on_gpu, threshold > 0);
  placement.set_up_experts = [&layers, on_gpu](ExpertRunner& runner) {
    for (std::int32_t layer = 0; layer < std::ssize(layers); ++layer) {
      for (std::int32_t expert = 0; expert < std::min(on_gpu, layers[layer].experts); ++expert)
        runner.upload({layer, expert}, ExpertRunner::Upload::InOrder);
    }
  };
  placement.run_experts = [&layers, on_gpu, threshold](ExpertRunner& runner) {
    if (threshold > 0 && runner.turn().is_prefill) {
      run_whole_layer_on_gpu(runner, on_gpu, layers[runner.turn().layer].experts);
    } else {
      run_side_by_side(runner, on_gpu);
    }
  };
  return placed_hooks(target, std::move(placement));
}

bool has_experts(const Workload& workload) {
  return workload.components.size() == 1 && workload.mixture && !workload.mixture->layers.empty();
}

void settle(const Workload& workload, const std::vector<ComponentId>&, Options& options,
            std::vector<std::string>& notes) {
  if (!has_experts(workload))
    throw RejectedOptions(
        "ktransformers runs one model with experts, and this workload is none; try llama-cpp");
  const std::int32_t experts = most_experts(workload);
  if (options.count(kGpuExperts) <= experts) return;
  options.set(kGpuExperts, std::to_string(experts));
  notes.push_back(
      fmt::format("A layer has only {} experts, so ktransformers keeps them all on the GPU.", experts));
}

const std::string& weight_type(const Workload& workload) {
  return workload.components.front().quantization.type;
}

// The families of its tutorials, and those whose names its loaders know (kt-kernel/python/utils/loader.py).
std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  static const ModelSupport support{
      .runtime = "KTransformers",
      .models = {"DeepseekV2ForCausalLM", "DeepseekV32ForCausalLM", "DeepseekV3ForCausalLM",
                 "Glm4MoeForCausalLM", "GlmMoeDsaForCausalLM", "MiniMaxM2ForCausalLM", "MixtralForCausalLM",
                 "Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM", "Qwen3NextForCausalLM",
                 "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"},
      .weight_types = {"fp8", "w8a8", "gptq"}};
  if (is_gguf_language_model(workload))
    return "KTransformers takes GGUF weights only for the experts on the CPU, and the rest from the original "
           "checkpoint";
  if (auto reason = why_cache_not_served("KTransformers", workload)) return reason;
  return why_not_loaded(support, workload, assignments);
}

std::string flags(const Workload& workload, const Options& options) {
  const std::string& type = weight_type(workload);
  const char* quantized = type == "gptq" ? "GPTQ_INT4" : "FP8";
  std::string text = fmt::format(R"(--kt-method {} --kt-weight-path "$MODEL" --kt-cpuinfer "$CORES" )"
                                 "--kt-threadpool-count 1 --kt-num-gpu-experts {}",
                                 type.empty() ? "BF16" : quantized, options.text(kGpuExperts));
  if (options.count(kThreshold) > 0) text += " --kt-gpu-prefill-token-threshold " + options.text(kThreshold);
  if (!workload.decoder) return text;
  text += fmt::format(" --chunked-prefill-size {} --max-total-tokens {} --disable-shared-experts-fusion",
                      served_chunk(*workload.decoder), served_tokens(workload) * workload.decoder->batch);
  return has_fp8_cache(*workload.decoder) ? text + " --kv-cache-dtype fp8_e4m3" : text;
}

Dial dial(const Workload& workload, std::int64_t threshold) {
  constexpr std::int32_t kMostSteps = 16;
  const std::int32_t experts = most_experts(workload);
  const std::int32_t steps = std::min(experts, kMostSteps);
  const Bytes others = totals(workload).weight_bytes - pool_bytes(workload, experts, false);
  std::vector<Setting> settings;
  for (std::int32_t step = 0; step <= steps; ++step) {
    const std::int32_t on_gpu = experts * step / steps;
    settings.push_back({fmt::format("ktransformers:{}={},{}={}", kGpuExperts, on_gpu, kThreshold, threshold),
                        others + pool_bytes(workload, on_gpu, threshold > 0)});
  }
  return {steps, [settings](std::int64_t index) { return settings[index]; }};
}

// Uploading a layer pays from about a thousand tokens on, by its README, and is not there for GGUF weights.
bool is_for(const Workload& workload, const Machine& machine) {
  constexpr int kOldestCapability = 80;
  const bool is_too_old = machine.compute_capability > 0 && machine.compute_capability < kOldestCapability;
  return has_experts(workload) && workload.decoder && !is_too_old;
}

std::vector<Dial> dials(const Workload& workload, const Machine&) {
  constexpr std::int64_t kUsualThreshold = 1024;
  std::vector<Dial> found{dial(workload, 0)};
  const Decoder& decoder = *workload.decoder;
  if (decoder.prompt_tokens * decoder.batch >= kUsualThreshold && !is_gguf_language_model(workload))
    found.push_back(dial(workload, kUsualThreshold));
  return found;
}

}  // namespace
}  // namespace offsim::ktransformers

namespace offsim {

Policy ktransformers_policy() {
  OptionSpec gpu_experts = count_option(ktransformers::kGpuExperts, "0", 0, kMaxModulesOrTensors,
                                        "Experts of each layer that stay on the GPU", {"kt_num_gpu_experts"});
  gpu_experts.always_spelled = true;
  return {.name = "ktransformers",
          .help = "KTransformers: some experts stay on the GPU, and the CPU computes the others meanwhile",
          .options = {gpu_experts,
                      count_option(ktransformers::kThreshold, "0", 0, kMaxSteps,
                                   "From this many tokens on, each layer's experts are uploaded; 0: never",
                                   {"kt_gpu_prefill_token_threshold"})},
          .settle = ktransformers::settle,
          .hooks = ktransformers::hooks,
          .flags = ktransformers::flags,
          .dials = ktransformers::dials,
          .runtime = {"KTransformers", "95009ea6", false},
          .cannot_run = ktransformers::cannot_run,
          .applies_to = ktransformers::is_for};
}

}  // namespace offsim
