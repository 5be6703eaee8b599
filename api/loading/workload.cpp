#include <fmt/format.h>

#include <algorithm>

#include "offsim/api/load.hpp"
#include "offsim/api/loading/draws.hpp"
#include "offsim/api/loading/recorded_configs.hpp"
#include "offsim/api/loading/text_generators.hpp"
#include "offsim/api/runs.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/workloads/compute_type.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/language/routes.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/quantization/weight_storage.hpp"

namespace offsim {
inline namespace api {
namespace {

// A run file may also fill in what `request` leaves open.
Workload named_workload(WorkloadRequest& request, Context& context) {
  const std::string& name = request.source;
  const bool is_run = !request.value && recorded::is_run_or_trace(name);
  if (request.model && !is_run)
    throw InputError(fmt::format("{}: --model goes with a trace or a run file; leave it out", name));
  if (!request.value && !is_run) {
    if (auto generator = generator_in_gguf(request)) return std::move(*generator);
    if (auto shaped = workload_in_shape(name, request.shape)) return std::move(*shaped);
  }
  Workload workload = request.value ? *request.value
                      : is_run      ? workload_of_run(request, context)
                                    : load_workload(name);
  shape_generator(request, workload);
  for (const auto& [setting, value] : request.shape) {
    if (workload.settings.contains(setting) && workload.settings.at(setting) == value) continue;
    throw InputError(
        fmt::format("{}: {} cannot change what is already recorded; give a catalog name or a config", name,
                    option_of_setting(setting)));
  }
  return workload;
}

// Guidance may call the denoiser twice in each of a pipeline's steps.
std::int64_t passes_per_step(const Workload& workload) {
  const auto setting = workload.settings.find("passes_per_step");
  if (workload.pipeline.empty() || setting == workload.settings.end()) return 1;
  return parse_count(setting->second, "settings.passes_per_step", 1, kMaxSteps);
}

void set_requested_steps(Workload& workload, std::int64_t steps, Context& context) {
  const std::int64_t per_step = passes_per_step(workload);
  if (per_step > 1) {
    context.note(
        fmt::format("in this pipeline a step is {} passes, so --steps {} runs {}; step_s is one pass",
                    per_step, steps, steps * per_step));
  }
  const std::vector<std::size_t> changed = denoising_stages(workload);
  for (std::size_t index = 0; index < workload.stages.size(); ++index) {
    const Stage& stage = workload.stages[index];
    if (std::ranges::count(changed, index) > 0 || !is_denoiser_name(stage.name)) continue;
    context.note(fmt::format("--steps changes the stage {}; {} keeps its {} passes",
                             workload.stages[workload.repeated_stage].name, stage.name, stage.passes.size()));
  }
  set_denoising_steps(workload, steps, per_step);
}

void refuse_branches_in_one_graph(const WorkloadRequest& request, const Workload& workload) {
  if (!request.compile || !request.compile->fullgraph) return;
  const CompileSettings& compile = *request.compile;
  if (request.cache && request.cache->syncs && compile.mode == CompileMode::Full) {
    throw InputError(fmt::format(
        "--fullgraph raises where {} branches on a tensor; leave it out, or use --compile regional",
        request.cache->method));
  }
  // The branch that skips idle experts takes their counts to NumPy and loops over them.
  const auto form = workload.settings.find("experts");
  if (form == workload.settings.end() || form->second != "skip" || !compile.blocks.empty()) return;
  const std::string& main = workload.components[workload.stages[workload.repeated_stage].component].name;
  if (main.starts_with("transformer") &&
      (compile.components.empty() || std::ranges::count(compile.components, main) > 0))
    throw InputError(
        "--fullgraph raises where HiDream skips idle experts; leave it out, or give --experts all");
}

void store_and_compile(const WorkloadRequest& request, Workload& workload) {
  if (request.dtype) set_16_bit_type(workload, *request.dtype);
  if (request.weights) set_weight_storage(workload, *request.weights);
  store_as_checkpoints_do(workload);
  if (request.compile) compile_workload(workload, *request.compile);
}

// Where the prompt's length can still be chosen, it is that of the real routing.
Workload workload_for_routing(WorkloadRequest& request, Context& context) {
  read_routing_file(request);
  const std::int64_t prompt = request.routing && request.routing->table ? request.routing->table->prompt : 0;
  if (prompt == 0 || request.shape.contains("tokens")) return named_workload(request, context);
  WorkloadRequest prompted = request;
  prompted.shape["tokens"] = std::to_string(prompt);
  try {
    Workload workload = named_workload(prompted, context);
    request = std::move(prompted);
    return workload;
  } catch (const InputError&) {
    return named_workload(request, context);  // any other fault is raised again
  } catch (const Unavailable&) {
    return named_workload(request, context);
  }
}

Workload load_and_shape(WorkloadRequest request, Context& context) {
  Workload workload = workload_for_routing(request, context);
  apply_kv_type(request, workload, context);
  if (request.steps) {
    set_requested_steps(workload, *request.steps, context);
  } else if (denoising_passes(workload) < request.least_steps) {
    set_steps(workload, request.least_steps);
    context.note(fmt::format("checking {} steps, since some hazards need more than one; --steps sets that",
                             request.least_steps));
  }
  describe_decoding(workload);
  note_generation_limits(request, workload, context);
  add_prompt_stage(request, workload);
  if (request.calls) set_calls(workload, *request.calls);
  if (request.cache) request.cache->passes_per_step = passes_per_step(workload);
  refuse_branches_in_one_graph(request, workload);
  workload = with_draws(request, std::move(workload),
                        [request](Workload& drawn) { store_and_compile(request, drawn); });
  context.note_all(workload.assumptions);
  return workload;
}

}  // namespace

Workload load(const WorkloadRequest& request, Context& context) {
  const Watching watching(context.watch);
  return load_and_shape(request, context);
}

std::string option_of_setting(std::string setting) {
  std::ranges::replace(setting, '_', '-');
  return "--" + setting;
}

}  // namespace api
}  // namespace offsim
