#include "offsim/notebooks_export/plan_report.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/notebooks_export/text_table.hpp"
#include "offsim/schedules/options.hpp"
#include "offsim/schedules/plan/component_layout.hpp"

namespace offsim {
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

std::string gap_text(Nanoseconds step, Nanoseconds bound) {
  return fmt::format("{:.1f}%", 100 * gap_to(step, bound));
}

Json optional_bytes_json(std::optional<Bytes> bytes) { return bytes ? Json(bytes->count()) : Json(); }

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
                    {"early", component.early}});
  }
  return list;
}

std::string plan_components_text(const Workload& workload, const Plan& plan) {
  if (!plan.policy.empty()) return fmt::format("The fastest schedule found is the policy {}\n", plan.policy);
  const auto cell = [](Bytes bytes) { return bytes == Bytes(0) ? "-" : format_bytes(bytes); };
  std::vector<TextRow> rows{
      {"component", "resident", "for its stage", "streamed", "groups", "buffer", "pageable", "on disk"}};
  for (const ComponentId id : plan.components.ids()) {
    const PlanShares shares = plan_shares(workload, plan.components[id]);
    rows.push_back({workload.components[id].name, cell(shares.resident), cell(shares.stage_resident),
                    cell(shares.streamed), std::to_string(shares.groups), cell(plan.components[id].buffer),
                    cell(shares.pageable), cell(shares.disk)});
  }
  return format_table(rows, "lrrrrrrr");
}

std::string plan_verdict_text(const PlanReport& report, const Machine& machine) {
  const PlanOutcome& outcome = report.outcome;
  const StepBound& bound = outcome.bound;
  const Nanoseconds total = outcome.prediction.timing.total;
  std::string text;
  if (report.target_step && !report.target_missed) {
    text += fmt::format("The least memory found for a step of {} is --memory {} ({}).\n",
                        format_duration(*report.target_step), spell_size(*machine.device_memory),
                        format_bytes(*machine.device_memory));
  }
  text +=
      fmt::format("A step takes {}, {} above the lower bound of {} (compute {}, link {}{}).\n",
                  format_duration(outcome.prediction.step), gap_text(outcome.prediction.step, bound.step),
                  format_duration(bound.step), format_duration(bound.compute), format_duration(bound.link),
                  bound.disk > Nanoseconds(0) ? ", disk " + format_duration(bound.disk) : "");
  if (machine.device_memory) {
    text += outcome.margin == Bytes(0)
                ? "The plan keeps no safety margin (--margin sets one).\n"
                : fmt::format("The plan keeps a safety margin: it also fits with {} less (--margin).\n",
                              format_bytes(outcome.margin));
  }
  if (!report.baseline) return text + "No safe diffusers or accelerate setting fits.\n";
  const Prediction& baseline = report.baseline->prediction;
  return text +
         fmt::format(
             "The best diffusers or accelerate setting takes {} in all, {:.2f} times the plan's {}:\n{}\n",
             format_duration(baseline.timing.total), 1 + gap_to(baseline.timing.total, total),
             format_duration(total), baseline.schedule);
}

std::string plan_frontier_text(const std::vector<FrontierPoint>& frontier) {
  std::vector<TextRow> rows{{"--memory", "total", "step", "bound", "gap"}};
  for (const FrontierPoint& point : frontier) {
    rows.push_back({format_bytes(point.memory), format_duration(point.total), format_duration(point.step),
                    format_duration(point.bound), gap_text(point.step, point.bound)});
  }
  return "\nWith other budgets:\n" + format_table(rows, "rrrrr");
}

}  // namespace

std::string plan_failure(const PlanReport& report, const Machine& machine) {
  const PlanOutcome& outcome = report.outcome;
  if (outcome.plan) {
    if (!report.target_missed) return "";
    return fmt::format(
        "no plan reaches a step of {}; the best takes {}, and no schedule can take less than {}",
        format_duration(*report.target_step), format_duration(outcome.prediction.step),
        format_duration(outcome.bound.step));
  }
  std::vector<std::string> needs;
  const auto add = [&](std::string_view option, std::optional<Bytes> bytes) {
    if (bytes) needs.push_back(fmt::format("{} {} ({})", option, spell_size(*bytes), format_bytes(*bytes)));
  };
  add("--memory", outcome.needs.memory);
  add("--ram", outcome.needs.ram);
  if (needs.empty()) return fmt::format("no plan fits {}; give it more memory", machine.name);
  return fmt::format("no plan fits; the smallest budget that works is {}{}", join(needs, " with "),
                     outcome.needs.memory && outcome.margin > Bytes(0)
                         ? fmt::format(", of which {} is the safety margin", format_bytes(outcome.margin))
                         : "");
}

Json plan_json(const PlanReport& report, const Workload& workload, const Machine& machine) {
  const PlanOutcome& outcome = report.outcome;
  Json json = result_json("plan", workload, machine);
  json["feasible"] = outcome.plan.has_value();
  if (const std::string reason = plan_failure(report, machine); !reason.empty()) json["reason"] = reason;
  json["memory_bytes"] = optional_bytes_json(machine.device_memory);
  json["margin_bytes"] = outcome.margin.count();
  json["target_step_s"] = report.target_step ? Json(to_seconds(*report.target_step)) : Json();
  if (outcome.plan) {
    const StepBound& bound = outcome.bound;
    json["bound_s"] = to_seconds(bound.step);
    json["gap"] = gap_to(outcome.prediction.step, bound.step);
    json["bound"] = {{"compute_s", to_seconds(bound.compute)},
                     {"link_s", to_seconds(bound.link)},
                     {"disk_s", to_seconds(bound.disk)},
                     {"scope", name_of(bound.scope)}};
    json["policy"] = outcome.plan->policy.empty() ? Json() : Json(outcome.plan->policy);
    json["components"] = plan_components_json(workload, *outcome.plan);
  } else {
    json["fits"] = false;
    json["smallest_memory_bytes"] = optional_bytes_json(outcome.needs.memory);
    json["smallest_ram_bytes"] = optional_bytes_json(outcome.needs.ram);
  }
  json["baseline"] = report.baseline ? sweep_json({.rows = {*report.baseline}})["rows"][0] : Json();
  Json frontier = Json::array();
  for (const FrontierPoint& point : report.frontier) {
    frontier.push_back({{"memory_bytes", point.memory.count()},
                        {"total_s", to_seconds(point.total)},
                        {"step_s", to_seconds(point.step)},
                        {"bound_s", to_seconds(point.bound)},
                        {"peak_device_bytes", point.peak_device.count()}});
  }
  json["frontier"] = std::move(frontier);
  if (outcome.plan) json.update(summary_json(outcome.prediction));
  return json;
}

std::string plan_text(const PlanReport& report, const Workload& workload, const Machine& machine) {
  const PlanOutcome& outcome = report.outcome;
  std::string text = heading_text(workload, machine) + "\n";
  if (outcome.plan) {
    text += plan_verdict_text(report, machine) + "\n" + plan_components_text(workload, *outcome.plan) + "\n" +
            prediction_text(outcome.prediction, machine);
  }
  if (std::string reason = plan_failure(report, machine); !reason.empty())
    text += fmt::format("{}N{}.\n", outcome.plan ? "\n" : "", reason.substr(1));
  return report.frontier.empty() ? text : text + plan_frontier_text(report.frontier);
}

}  // namespace offsim
