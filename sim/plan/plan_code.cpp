#include "offsim/sim/plan/plan_code.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "offsim/core/text.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/language/decoder.hpp"
#include "offsim/workloads/quantization/gguf_mix.hpp"
#include "offsim/workloads/recorded_on.hpp"

namespace offsim {
namespace {

// Those of torchao, bitsandbytes and layerwise casting. Of the libraries, only diffusers keeps GGUF's packed.
bool apply_moves_type(const Workload& workload, std::string_view type) {
  constexpr std::array<std::string_view, 6> kTypes{"", "fp8", "int8", "4bit", "w8a8", "nvfp4"};
  return std::ranges::find(kTypes, type) != kTypes.end() ||
         (is_gguf_weight_type(type) && workload.libraries.contains("diffusers"));
}

bool keeps_all_resident(const Plan& plan, ComponentId component) {
  if (!plan.policy.empty()) return plan.policy == "resident";
  if (plan.placed) return !plan.placed->has(Placing::Streamed) && !plan.placed->has(Placing::Cached);
  return std::ranges::all_of(plan.components[component].groups,
                             [](const WeightGroup& group) { return group.keep == Keep::Run; });
}

std::optional<std::string> why_apply_cannot_run(const Workload& workload, const Plan& plan) {
  if (has_ggml_passes(workload)) return "the plan is for ggml's kernels, and offsim.apply runs PyTorch's";
  if (auto reason = plan.placed ? why_not_live(*plan.placed) : std::nullopt) return reason;
  for (const Component& component : workload.components) {
    if (const std::string& type = component.quantization.type; !apply_moves_type(workload, type))
      return fmt::format("offsim.apply does not move this model's {} weights", printable(type));
  }
  if (is_compiled(workload) && workload.compilation->settings.mode == CompileMode::Full) {
    for (const ComponentId component : workload.compilation->components) {
      if (!keeps_all_resident(plan, component))
        return "offsim.apply streams into compiled blocks, and not into a model that is compiled as a whole";
    }
  }
  return std::nullopt;
}

// False where the tensors of the live model have other names than the workload's.
bool names_live_tensors(const Workload& workload) {
  const auto is_as_recorded = [](const Component& component) {
    return component.quantization.type.empty() && !component.quantization.while_loading;
  };
  return workload.libraries.contains("torch") && workload.recorded_on != kRecordedInTrace &&
         std::ranges::all_of(workload.components, is_as_recorded);
}

// Such a runtime loads and runs the model in its own way, on which the prediction rests.
bool is_another_runtimes(const Schedule& schedule) {
  return std::ranges::any_of(schedule.parts(), [](const SchedulePart& part) {
    return !find_policy(part.policy).runtime.name.empty();
  });
}

}  // namespace

PlanCode code_for_plan(const Workload& workload, const Machine& machine, const Plan& plan,
                       const std::optional<std::string>& file) {
  const bool applies_file = file && names_live_tensors(workload);
  if (!plan.policy.empty()) {
    PlanCode own{python_for(workload, plan.policy), flags_for(workload, plan.policy)};
    if (own.python || own.flags) return own;
  }
  if (auto reason = why_apply_cannot_run(workload, plan)) return {.why_not_runnable = std::move(reason)};
  // Without a file, apply makes a plan of its own, which is never a policy.
  if (!plan.policy.empty() && (!applies_file || is_another_runtimes(plan.policy))) {
    return {
        .why_not_runnable =
            why_not_runnable(workload, plan.policy).value_or("no runtime has code for the policy that won")};
  }
  const std::string call =
      fmt::format("import offsim\n\noffsim.apply({}", workload.pipeline.empty() ? "model" : "pipe");
  if (applies_file) return {fmt::format("{}, {})\n", call, python_string(*file))};
  const std::string memory =
      machine.device_memory ? ", memory=" + python_string(spell_size(*machine.device_memory)) : "";
  return {call + memory + ")  # the first call is slower, since it records the model\n"};
}

}  // namespace offsim
