#include "offsim/api/plan.hpp"

#include <algorithm>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/policy.hpp"

namespace offsim {
inline namespace api {
namespace {

bool is_library_offload(const SweepRow& row) {
  return row.python && std::ranges::any_of(row.schedule->parts(), [](const SchedulePart& part) {
           return find_policy(part.policy).library != Library::None;
         });
}

// Plans against every policy at its best under the same margin.
void plan_against_policies(const Workload& workload, const Machine& machine, Bytes margin,
                           PlanReport& report) {
  const Sweep policies = offsim::sweep(workload, within_margin(machine, margin), {});
  const auto baseline = std::ranges::find_if(policies.rows, [](const SweepRow& row) {
    return is_usable(row.prediction) && is_library_offload(row);
  });
  if (baseline != policies.rows.end()) {
    report.baseline = *baseline;
    report.baseline->prediction = summarize(workload, lower(workload, *baseline->schedule), machine);
  }
  report.outcome = find_plan(workload, machine,
                             {.margin = margin,
                              .rivals = rivals_in(policies),
                              .longest_step = report.target_missed ? std::nullopt : report.target_step});
}

}  // namespace

Planning plan(const Workload& workload, const Machine& machine, const PlanOptions& options,
              Context& context) {
  const Watching watching(context.watch);
  const Bytes margin = options.margin.value_or(default_margin(machine));
  Planning result{machine, {.target_step = options.target_step}};
  PlanReport& report = result.report;
  if (options.target_factor)
    report.target_step =
        Nanoseconds::rounded(*options.target_factor * resident_step(workload, machine).real());
  if (report.target_step) {
    const std::optional<Bytes> least = least_memory_for(workload, machine, margin, *report.target_step);
    report.target_missed = !least;
    if (least) result.machine.device_memory = least;
  }
  plan_against_policies(workload, result.machine, margin, report);
  const PlanOutcome& outcome = report.outcome;
  if (outcome.plan && report.target_step)
    report.target_missed = outcome.prediction.step > *report.target_step;
  report.frontier = find_frontier(workload, result.machine, margin, options.frontier_points);

  if (outcome.plan) result.program = lower_plan(workload, *outcome.plan);
  context.note_all(outcome.prediction.notes);
  result.failure = plan_failure(report, result.machine);
  if (result.failure.empty()) {
    result.file =
        plan_to_json(workload, *outcome.plan, split(heading_text(workload, result.machine), '\n').front());
  } else {
    context.note(result.failure);
  }
  return result;
}

}  // namespace api
}  // namespace offsim
