#include "offsim/api/results.hpp"
#include "offsim/api/results/layer_figures.hpp"
#include "offsim/api/results/outcome.hpp"
#include "offsim/api/results/placements.hpp"
#include "offsim/schedules/label.hpp"
#include "offsim/schedules/plan/component_layout.hpp"
#include "offsim/sim/plan/plan_code.hpp"

namespace offsim {
inline namespace api {
namespace {

// Where one component's weights are.
struct PlanShares {
  Bytes resident;
  Bytes stage_resident;
  Bytes streamed;
  Bytes pageable;
  Bytes disk;
  std::int64_t groups = 0;
};

PlanShares plan_shares(const Workload& workload, const ComponentPlan& component) {
  PlanShares shares;
  for (const WeightGroup& group : component.groups) {
    const Bytes bytes = planning::bytes_of(workload, group.tensors);
    (group.keep == Keep::Run     ? shares.resident
     : group.keep == Keep::Stage ? shares.stage_resident
                                 : shares.streamed) += bytes;
    if (group.keep == Keep::Run) continue;
    ++shares.groups;
    if (group.home != Home::Pinned) (group.home == Home::Disk ? shares.disk : shares.pageable) += bytes;
  }
  return shares;
}

double gap_to(Nanoseconds step, Nanoseconds bound) {
  return bound > Nanoseconds(0) ? step.real() / bound.real() - 1 : 0;
}

Json plan_components_json(const Workload& workload, const Plan& plan) {
  Json list = Json::array();
  for (const ComponentId id : plan.components.ids()) {
    const ComponentPlan& component = plan.components[id];
    const PlanShares shares = plan_shares(workload, component);
    list.push_back({{"name", workload.components[id].name},
                    {"resident_bytes", shares.resident.count()},
                    {"stage_resident_bytes", shares.stage_resident.count()},
                    {"streamed_bytes", shares.streamed.count()},
                    {"pageable_bytes", shares.pageable.count()},
                    {"disk_bytes", shares.disk.count()},
                    {"groups", shares.groups},
                    {"buffer_bytes", component.buffer.count()},
                    {"early", component.early},
                    {"pooled", component.pooled},
                    {"turn_period", component.period}});
  }
  return list;
}

// The sweep's recommendation, or the plan that offsim.apply would make if that is faster.
Json fastest_runnable_row(const Workload& workload, const Planning& planning) {
  std::optional<SweepRow> best;
  if (planning.rivals.recommended) best = planning.rivals.rows[*planning.rivals.recommended];
  if (const std::optional<PredictedPlan>& second = planning.outcome.second) {
    SweepRow row = row_of_plan(workload, planning.machine, *second, kLivePlanRow);
    if (row.is_runnable() && (!best || row.prediction.timing.total < best->prediction.timing.total))
      best = std::move(row);
  }
  return best ? row_fields(*best) : Json();
}

}  // namespace

Result result_of(const Workload& workload, const Planning& planning, const std::optional<std::string>& file,
                 Detail detail) {
  const PlanOutcome& outcome = planning.outcome;
  const Machine& machine = planning.machine;
  Json json = heading_fields("plan", workload, machine);
  json["feasible"] = outcome.plan.has_value();
  if (!planning.failure.empty()) json["reason"] = planning.failure;
  json["memory_bytes"] = or_null(machine.device_memory);
  json["margin_bytes"] = outcome.margin.count();
  json["target_step_s"] = or_null(planning.target_step);
  if (outcome.plan) {
    const StepBound& bound = outcome.bound;
    json["bound_s"] = to_seconds(bound.step);
    json["gap"] = gap_to(outcome.prediction.step, bound.step);
    json["bound"] = {{"compute_s", to_seconds(bound.compute)}, {"link_s", to_seconds(bound.link)},
                     {"disk_s", to_seconds(bound.disk)},       {"host_s", to_seconds(bound.host)},
                     {"scope", name_of(bound.scope)},          {"covers", what_bound_covers(bound.scope)}};
    json["policy"] = outcome.plan->policy.empty() ? Json() : Json(outcome.plan->policy);
    json["read_ahead_bytes"] = outcome.plan->read_ahead.count();
    json["components"] = plan_components_json(workload, *outcome.plan);
    json["placement"] = outcome.plan->placed ? placement_fields(workload, *outcome.plan->placed) : Json();
  } else {
    json["fits"] = false;
    json["smallest_memory_bytes"] = or_null(outcome.needs.memory);
    json["smallest_ram_bytes"] = or_null(outcome.needs.ram);
  }
  const Sweep& rivals = planning.rivals;
  json["baseline"] = rivals.baseline ? row_fields(rivals.rows[*rivals.baseline]) : Json();
  Json frontier = Json::array();
  for (const FrontierPoint& point : planning.frontier) {
    frontier.push_back({{"memory_bytes", point.memory.count()},
                        {"total_s", to_seconds(point.total)},
                        {"step_s", to_seconds(point.step)},
                        {"bound_s", to_seconds(point.bound)},
                        {"gap", gap_to(point.step, point.bound)},
                        {"peak_device_bytes", point.peak_device.count()}});
    if (point.tokens_per_s) frontier.back()["tokens_per_s"] = *point.tokens_per_s;
  }
  json["frontier"] = std::move(frontier);
  if (!outcome.plan) return {std::move(json)};
  json.update(outcome_fields(outcome.prediction));
  if (file) json["schedule"] = *file;
  json["label"] = outcome.plan->policy.empty() ? kPlanRow : label_of(workload, outcome.plan->policy);
  const PlanCode code = code_for_plan(workload, machine, *outcome.plan, file);
  json["python"] = planning.failure.empty() ? or_null(code.python) : Json();
  json["flags"] = planning.failure.empty() ? or_null(code.flags) : Json();
  json["why_not_runnable"] = or_null(code.why_not_runnable);
  json["runnable"] = !code.why_not_runnable;
  json["runnable_instead"] =
      code.why_not_runnable && planning.failure.empty() ? fastest_runnable_row(workload, planning) : Json();
  if (detail == Detail::Full) add_layer_figures(json, workload, machine, &planning.program);
  return {std::move(json), pass_rows(outcome.prediction.passes, outcome.prediction.timing.passes)};
}

}  // namespace api
}  // namespace offsim
