#include "offsim/api/simulate.hpp"

#include <fmt/format.h>

#include "offsim/api/plan.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/schedules/varying/other_paths.hpp"
#include "offsim/schedules/waste.hpp"

namespace offsim {
inline namespace api {
namespace {

constexpr std::size_t kUsualSamples = 20;  // the fewest whose 95th percentile is not simply their worst

Schedule with_plan_made(const Workload& workload, const Schedule& schedule, const Machine& machine,
                        Context& context) {
  if (!is_plan_to_make(schedule)) return schedule;
  const std::string name = lowercase(trim(schedule.text()));
  const Planning planning =
      plan(workload, machine, {.frontier_points = 0, .tries_policies = name == kPlanRow}, context);
  if (!planning.failure.empty()) throw InputError(planning.failure);
  return Schedule::of_plan(planning.file, name);
}

}  // namespace

bool is_plan_to_make(const Schedule& schedule) {
  const std::string name = lowercase(trim(schedule.text()));
  return schedule.own_policy() == nullptr && (name == kPlanRow || name == kLivePlanRow) &&
         !schedule.is_plan();
}

Schedule for_machine(const Workload& workload, const Schedule& schedule, const Machine& machine,
                     Context& context) {
  return with_memory_limit(with_plan_made(workload, schedule, machine, context), machine);
}

Simulation simulate(const Workload& workload, const Schedule& schedule, const Machine& machine,
                    const SimulateOptions& options, Context& context) {
  const Watching watching(context.watch);
  if (options.samples && !workload.drawing)
    throw InputError("--samples needs something to draw: --cache-hit-rate or --routing");
  Simulation result{.schedule = for_machine(workload, schedule, machine, context)};
  result.program = lower(workload, result.schedule);
  result.prediction =
      offsim::simulate(workload, result.program, machine, options.timeline ? &result.timeline : nullptr);
  result.python = python_for(workload, result.schedule);
  result.wasted_uploads = wasted_upload_bytes(workload, result.program);
  if (const auto& drawing = workload.drawing; drawing && (drawing->is_sampled || options.samples)) {
    result.samples = sample_runs(drawing->draw, result.schedule, machine, drawing->seed,
                                 options.samples.value_or(kUsualSamples));
  }
  context.note_all(result.prediction.notes);
  return result;
}

Sweep sweep(const Workload& workload, const std::vector<Schedule>& schedules, const Machine& machine,
            Context& context) {
  const Watching watching(context.watch);
  std::vector<Schedule> patterns;
  for (const Schedule& schedule : schedules)
    patterns.push_back(with_plan_made(workload, schedule, machine, context));
  Sweep result =
      patterns.empty() ? sweep_with_plan(workload, machine) : offsim::sweep(workload, machine, patterns);
  if (!result.skipped.empty()) {
    context.note(fmt::format("skipped {} rejected point(s), such as {}", result.skipped.size(),
                             result.skipped.front()));
  }
  // The notes of a setting that the sweep itself chose mean little away from their row.
  for (const SweepRow& row : result.rows) {
    if (!patterns.empty() || &row == row_to_show(result)) context.note_all(row.prediction.notes);
  }
  return result;
}

Check check(const Workload& workload, const Schedule& schedule, const Machine& machine, Context& context) {
  const Watching watching(context.watch);
  Check result{.program = lower(workload, for_machine(workload, schedule, machine, context))};
  result.hazards = find_hazards_on_any_path(workload, result.program);
  result.passes = count_operations(result.program).passes;
  context.note_all(result.program.notes);
  return result;
}

}  // namespace api
}  // namespace offsim
