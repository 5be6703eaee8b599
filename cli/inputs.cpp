#include "inputs.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "compile_inputs.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/weight_storage.hpp"
#include "recorded_inputs.hpp"
#include "run_inputs.hpp"
#include "shape_inputs.hpp"
#include "timeline_output.hpp"
#include "varying_inputs.hpp"

namespace offsim::cli {
namespace {

Workload named_workload(const Arguments& arguments) {
  const std::string name = *arguments.get("workload");
  const ShapeSettings shape = read_shape(arguments);
  if (auto shaped = workload_in_shape(name, shape)) return std::move(*shaped);
  std::optional<Workload> of_run = workload_of_run(arguments);
  Workload workload = of_run ? std::move(*of_run) : load_workload(name);
  for (const auto& [setting, value] : shape) {
    if (workload.settings.contains(setting) && workload.settings.at(setting) == value) continue;
    throw InputError(
        fmt::format("{}: {} cannot change what is already recorded; give a catalog name or a config", name,
                    option_of_setting(setting)));
  }
  return workload;
}

// The pipeline's own count of steps, where guidance calls the denoiser twice in each.
void set_denoising_steps(Workload& workload, std::int64_t steps) {
  const auto setting = workload.settings.find("passes_per_step");
  const bool is_given = !workload.pipeline.empty() && setting != workload.settings.end();
  const std::int64_t per_step =
      is_given ? parse_count(setting->second, "settings.passes_per_step", 1, kMaxSteps) : 1;
  if (per_step > 1) {
    print_note(fmt::format("in this pipeline a step is {} passes, so --steps {} runs {}; step_s is one pass",
                           per_step, steps, steps * per_step));
  }
  const Stage& repeated = workload.stages[workload.repeated_stage];
  for (const Stage& stage : workload.stages) {
    if (&stage == &repeated || !(stage.name.starts_with("transformer") || stage.name.starts_with("unet")))
      continue;
    print_note(fmt::format("--steps changes the stage {}; {} keeps its {} passes", repeated.name, stage.name,
                           stage.passes.size()));
  }
  set_steps(workload, steps * per_step);
}

void finish_workload(const Arguments& arguments, Workload& workload) {
  if (const auto storage = read_weight_storage(arguments)) set_weight_storage(workload, *storage);
  apply_compile_options(arguments, workload);
}

}  // namespace

std::vector<Option> with_workload_options(std::vector<Option> own) {
  own.insert(own.begin(),
             {{"workload",
               "A catalog name, a recorded file, a layer table, a config or hf:OWNER/NAME; NAME/COMPONENT "
               "takes one component",
               Arity::Required, "W", FileUse::Workload},
              {"--steps", "How often the repeated stage runs", Arity::Optional, "N"},
              {"--calls", "How often the whole pipeline is called; the first call is shown apart",
               Arity::Optional, "N"}});
  for (const auto& more : {shape_options(), run_options(), compile_options(), varying_options()})
    own.insert(own.end(), more.begin(), more.end());
  return own;
}

Option schedule_option(Arity arity) {
  return {kScheduleOption, "policy:key=value,... (`offsim list` shows them)", arity, "S", FileUse::Schedule};
}

Option trace_option() {
  return {"--trace", "Write the timeline: " + export_endings(), Arity::Optional, "FILE", FileUse::Export};
}

Workload read_workload_to_draw(const Arguments& arguments) {
  Workload workload = named_workload(arguments);
  if (const auto steps = arguments.get("--steps"))
    set_denoising_steps(workload, parse_count(*steps, "--steps", 1, kMaxSteps));
  if (const auto calls = arguments.get("--calls"))
    set_calls(workload, parse_count(*calls, "--calls", 1, kMaxSteps));
  return workload;
}

Workload draw_workload(const Arguments& arguments, Workload workload, std::uint32_t seed) {
  apply_varying_options(arguments, workload, seed);
  finish_workload(arguments, workload);
  return workload;
}

Workload read_workload(const Arguments& arguments) {
  Workload workload = read_workload_to_draw(arguments);
  const auto undrawn = draws_at_random(arguments) ? std::optional(workload) : std::nullopt;
  workload = draw_workload(arguments, std::move(workload), read_seed(arguments));
  if (undrawn) {
    const auto finish = [&](Workload& path) { finish_workload(arguments, path); };
    workload.other_paths = std::make_shared<OtherPaths>(read_other_paths(arguments, *undrawn, finish));
  }
  for (const std::string& assumption : workload.assumptions) print_note(assumption);
  return workload;
}

}  // namespace offsim::cli
