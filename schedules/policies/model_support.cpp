#include "offsim/schedules/policies/model_support.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/text.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/workloads/language/decoder.hpp"
#include "offsim/workloads/quantization/gguf_mix.hpp"

namespace offsim {
namespace {

bool is_listed(const std::vector<std::string_view>& names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

bool takes_weight_type(const ModelSupport& support, std::string_view type) {
  return is_listed(support.weight_types, type) ||
         (is_gguf_weight_type(type) && is_listed(support.weight_types, "gguf"));
}

}  // namespace

std::string_view model_class(const Workload& workload, ComponentId component) {
  const std::string& name = workload.modules[workload.components[component].root].class_name;
  return name == "LayerTable" || name == "Trace" || name == "Run" ? std::string_view() : name;
}

std::optional<std::string> why_settings_differ(std::string_view runtime,
                                               const std::vector<Assignment>& assignments) {
  for (const Assignment& assignment : assignments) {
    if (assignment.options.spelling() != assignments.front().options.spelling())
      return fmt::format("{} takes these settings once, for all components", runtime);
  }
  return std::nullopt;
}

std::optional<std::string> why_accelerate_cannot_stream(const Workload& workload, ComponentId component) {
  const std::string& type = workload.components[component].quantization.type;
  if (!is_gguf_weight_type(type)) return std::nullopt;
  return fmt::format("accelerate's hooks fail on {} weights", type);
}

bool is_gguf_language_model(const Workload& workload) {
  if (has_ggml_passes(workload)) return true;
  return workload.pipeline.empty() && workload.libraries.contains("transformers") &&
         model_class(workload, main_component(workload)).ends_with("LM") &&
         is_gguf_weight_type(workload.components[main_component(workload)].quantization.type);
}

bool knows_model(const ModelSupport& support, const Workload& workload) {
  return is_listed(support.models, model_class(workload, main_component(workload)));
}

bool loads_as_fp8(const Workload& workload) {
  const Quantization& stored = workload.components[main_component(workload)].quantization;
  return stored.while_loading && (stored.type == "fp8" || stored.type == "w8a8");
}

std::optional<std::string> why_not_loaded(const ModelSupport& support, const Workload& workload,
                                          const std::vector<Assignment>& assignments) {
  const std::string_view model = model_class(workload, main_component(workload));
  if (!support.models.empty() && model.empty())
    return fmt::format("the workload names no model class, so {} is not known to load it", support.runtime);
  if (!support.models.empty() && !knows_model(support, workload))
    return fmt::format("{} does not load {} in this mode", support.runtime, printable(model));
  if (!support.pipelines.empty() && !workload.pipeline.empty() &&
      !is_listed(support.pipelines, workload.pipeline))
    return fmt::format("{} does not load {} in this mode", support.runtime, printable(workload.pipeline));
  if (!support.is_library && assignments.size() < workload.components.size())
    return fmt::format("{} runs a whole pipeline, and not some of its components", support.runtime);
  for (const Assignment& assignment : assignments) {
    const Component& component = workload.components[assignment.component];
    const std::string& type = component.quantization.type;
    if (type.empty()) continue;
    if (!takes_weight_type(support, type) || is_listed(support.never_quantized, model))
      return fmt::format("{} does not offload {} weights in this mode", support.runtime, printable(type));
    if (support.quantizes_only_denoisers && model_class(workload, assignment.component) != model) {
      return fmt::format("{} is known to offload {} weights only in the denoiser, and {} has them",
                         support.runtime, printable(type), printable(component.name));
    }
  }
  return std::nullopt;
}

}  // namespace offsim
