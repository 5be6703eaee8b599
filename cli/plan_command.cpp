#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "inputs.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/layer_figures.hpp"
#include "offsim/notebooks_export/plan_report.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/schedule.hpp"
#include "report_output.hpp"
#include "timeline_output.hpp"

namespace offsim::cli {
namespace {

constexpr char kPlanOutput[] = "-o,--output";
constexpr std::int64_t kFrontierPoints = 9;
constexpr std::int64_t kMostFrontierPoints = 1000;

// A time, or a multiple of the step without offloading.
Nanoseconds read_target_step(const std::string& text, const Workload& workload, const Machine& machine) {
  const std::string value = lowercase(trim(text));
  if (!value.ends_with('x')) return parse_duration(text, "--target");
  const double factor = parse_number(value.substr(0, value.size() - 1), "--target");
  return Nanoseconds::rounded(factor * resident_step(workload, machine).real());
}

bool is_library_offload(const SweepRow& row) {
  const std::string& schedule = row.prediction.schedule;
  return row.python && (schedule.find("diffusers") != std::string::npos ||
                        schedule.find("accelerate") != std::string::npos);
}

// Plans against every policy at its best under the same margin.
void plan_against_policies(const Workload& workload, const Machine& machine, Bytes margin,
                           PlanReport& report) {
  // A policy's time on the whole budget differs a little from that within the margin.
  constexpr double kCloseToBest = 1.1;
  const std::vector<SweepRow> rows = sweep(workload, within_margin(machine, margin), {}).rows;
  PlanRequest request{.margin = margin};
  if (!report.target_missed) request.longest_step = report.target_step;
  std::optional<Nanoseconds> fastest;
  for (const SweepRow& row : rows) {
    if (!is_usable(row.prediction)) continue;
    if (!fastest) fastest = row.prediction.timing.total;
    if (row.prediction.timing.total.real() <= kCloseToBest * fastest->real())
      request.rivals.push_back(row.prediction.schedule);
    if (report.baseline || !is_library_offload(row)) continue;
    report.baseline = row;
    report.baseline->prediction = summarize(workload, lower(workload, row.prediction.schedule), machine);
  }
  // Of equally fast ones, the first is taken.
  std::stable_partition(request.rivals.begin(), request.rivals.end(),
                        [](const std::string& rival) { return rival == "resident"; });
  report.outcome = find_plan(workload, machine, request);
}

ExitStatus run_plan(const Arguments& arguments) {
  const ReportOutput reports(arguments);
  const auto& trace_path = reports.viewer_trace();
  const Workload workload = read_workload(arguments);
  Machine machine = read_machine(arguments, workload);
  const auto margin_text = arguments.get("--margin");
  const Bytes margin = margin_text ? parse_bytes(*margin_text, "--margin") : default_margin(machine);
  const auto points_text = arguments.get("--frontier");
  const std::int64_t points =
      points_text ? parse_count(*points_text, "--frontier", 0, kMostFrontierPoints) : kFrontierPoints;

  PlanReport report;
  if (const auto target = arguments.get("--target")) {
    report.target_step = read_target_step(*target, workload, machine);
    const std::optional<Bytes> least = least_memory_for(workload, machine, margin, *report.target_step);
    report.target_missed = !least;
    if (least) machine.device_memory = least;
  }
  plan_against_policies(workload, machine, margin, report);
  PlanOutcome& outcome = report.outcome;
  if (outcome.plan && report.target_step)
    report.target_missed = outcome.prediction.step > *report.target_step;
  report.frontier = find_frontier(workload, machine, margin, static_cast<std::size_t>(points));

  const std::string failure = plan_failure(report, machine);
  if (const auto output = arguments.get(kPlanOutput); output && failure.empty()) {
    write_file(*output,
               plan_to_json(workload, *outcome.plan, split(heading_text(workload, machine), '\n').front()));
    outcome.prediction.schedule = *output;
  }
  if (trace_path && failure.empty()) {
    Timeline timeline;
    run_engine(workload, lower_plan(workload, *outcome.plan), machine, &timeline);
    export_timeline(*trace_path, timeline);
  }
  reports.write(workload, machine, report);
  for (const std::string& note : outcome.prediction.notes) print_note(note);
  if (!failure.empty()) print_note(failure);
  if (arguments.wants_json()) {
    Json json = plan_json(report, workload, machine);
    if (outcome.plan) {
      const Program program = lower_plan(workload, *outcome.plan);
      add_layer_figures(json, workload, machine, &program);
      print(dump_with_passes(json, outcome.prediction.passes, outcome.prediction.timing.passes));
    } else {
      print_json(json);
    }
  } else {
    print(plan_text(report, workload, machine));
  }
  return failure.empty() ? kAnswered : kCheckFailed;
}

}  // namespace

Command plan_command() {
  return {"plan", "Find the fastest schedule for a memory budget, and how far it can be from the optimum",
          with_workload_and_machine_options(
              {{kPlanOutput, "Write the plan, which --schedule and offsim.apply take", Arity::Optional,
                "FILE", FileUse::Output},
               {"--margin", "Device memory to leave spare (default: 256MiB, and none on ideal)",
                Arity::Optional, "SIZE"},
               {"--target",
                "Use the least memory that reaches this step, as 700ms, or 1.05x the step without offloading",
                Arity::Optional, "TIME"},
               {"--frontier", "How many budgets to try for the time-memory frontier (default: 9)",
                Arity::Optional, "N"},
               trace_option(),
               report_option()}),
          run_plan};
}

}  // namespace offsim::cli
