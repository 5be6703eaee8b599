#include "offsim/api/outputs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "offsim/api/runs.hpp"
#include "offsim/api/timeline_files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/flags_report.hpp"
#include "offsim/notebooks_export/report/report.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/profiler/complete.hpp"
#include "offsim/profiler/run_file.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/plan/bound.hpp"

namespace offsim {
inline namespace api {
namespace {

constexpr std::int64_t kBoundSteps = 64;  // of the staircase that a figure draws
// A timeline takes a few hundred bytes for each operation, and a table's row as much for each pass.
constexpr double kMostTracedOperations = 5e6;
constexpr std::size_t kMostReportedPasses = 100'000;

bool has_report_ending(const std::string& path, std::string_view ending) {
  return lowercase(path).ends_with(ending);
}

// A report reads a result in the same way whether it was just computed or comes from a file.
JsonFile as_result_file(const Json& result) { return JsonFile::of_value(result, "the result"); }

Json outcome_for_report(const Prediction& prediction) {
  return prediction.passes.size() > kMostReportedPasses ? summary_json(prediction)
                                                        : prediction_json(prediction);
}

void add_bounds(Report& report, const Workload& workload, Machine machine) {
  std::vector<std::int64_t> sizes;
  for (const Json& row : report.tables.value("schedules", Json::array()))
    sizes.push_back(row["peak_device_bytes"]);
  for (const Json& row : report.tables.value("budgets", Json::array())) sizes.push_back(row["memory_bytes"]);
  if (sizes.empty()) return;
  const std::int64_t least = std::ranges::min(sizes), most = std::ranges::max(sizes);
  const std::int64_t stride = (most - least) / kBoundSteps + 1;
  for (std::int64_t step = 0; step == 0 || least + (step - 1) * stride < most; ++step) {
    machine.device_memory = Bytes(std::min(least + step * stride, most));
    report.add_row("bounds", {{"memory_bytes", machine.device_memory->count()},
                              {"bound_s", to_seconds(step_bound(workload, machine).step)}});
  }
}

}  // namespace

bool is_report_path(const std::string& path) {
  return has_report_ending(path, ".html") || has_report_ending(path, ".csv") ||
         has_report_ending(path, ".ipynb");
}

void write_report(const std::string& path, const Report& report, Context& context) {
  if (has_report_ending(path, ".html")) return write_html_report(path, report);
  (has_report_ending(path, ".csv") ? write_csv_tables : write_notebook)(path, report);
  context.note(fmt::format("the tables beside {} are {}", path, table_path(path, "*").string()));
}

void add_comparison(Report& report, const Workload& workload, const Machine& machine) {
  try {
    add_sweep(report, as_result_file(sweep_json(offsim::sweep(workload, machine, {}))).root());
    add_bounds(report, workload, machine);
  } catch (const InputError& error) {
    report.add_note(fmt::format("There is no comparison with other schedules: {}", error.what()));
  }
}

Outputs::Outputs(const OutputPaths& paths, Context& context) : context_(context), run_file_(paths.run_file) {
  if (paths.trace && is_report_path(*paths.trace)) {
    reports_.push_back(*paths.trace);
  } else if (paths.trace) {
    check_export_path(*paths.trace);
    viewer_trace_ = paths.trace;
  }
  if (!paths.report) return;
  if (!is_report_path(*paths.report))
    throw InputError(fmt::format("{}: no report has this ending; use {}", *paths.report, kReportEndings));
  reports_.push_back(*paths.report);
}

void Outputs::write_timeline(const Timeline& timeline, const Workload* workload,
                             const Machine* machine) const {
  if (viewer_trace_) export_timeline(*viewer_trace_, TraceLayout(timeline), context_);
  if (!run_file_) return;
  Timeline run = recorded::completed(timeline);
  if (workload != nullptr) store_origin(run, *workload, *machine);
  recorded::write_run(*run_file_, run);
}

void Outputs::write_reports(const Json& result, const Timeline& timeline) const {
  if (!wants_report()) return;
  Report report = report_of_result(as_result_file(result).root());
  add_timeline(report, timeline);
  for (const std::string& path : reports_) write_report(path, report, context_);
}

void Outputs::write(const Workload& workload, const Machine& machine, const Simulation& simulation) const {
  write_timeline(simulation.timeline, &workload, &machine);
  if (!wants_report()) return;
  Json result = result_json("simulate", workload, machine);
  result.update(outcome_for_report(simulation.prediction));
  if (simulation.python) result["python"] = *simulation.python;
  Report report = report_of_result(as_result_file(result).root());
  add_comparison(report, workload, machine);
  write_with_run(report, workload, machine, &simulation.program);
}

void Outputs::write(const Workload& workload, const Machine& machine, const PlanReport& plan) const {
  if (viewer_trace_ && plan_failure(plan, machine).empty()) {
    Timeline timeline;
    run_engine(workload, lower_plan(workload, *plan.outcome.plan), machine, &timeline);
    write_timeline(timeline);
  }
  if (!wants_report()) return;
  Json result = plan_json(plan, workload, machine);
  std::optional<Program> program;
  if (const std::optional<Plan>& found = plan.outcome.plan) {
    program = lower_plan(workload, *found);
    result.update(outcome_for_report(plan.outcome.prediction));
    const auto python = found->policy.empty() ? std::nullopt : python_for(workload, found->policy);
    if (python) result["python"] = *python;
  }
  Report report = report_of_result(as_result_file(result).root());
  add_comparison(report, workload, machine);
  write_with_run(report, workload, machine, program ? &*program : nullptr);
}

void Outputs::write(const Workload& workload, const Machine& machine, const Sweep& sweep) const {
  if (!wants_report() && !viewer_trace_) return;
  Json result = result_json("sweep", workload, machine);
  result.update(sweep_json(sweep));
  add_flags(result, sweep);
  Report report = report_of_result(as_result_file(result).root());
  std::optional<Program> program;
  for (const SweepRow& row : sweep.rows) {
    if (row.schedule && row.prediction.schedule == report.summary.value("schedule", ""))
      program = lower(workload, *row.schedule);
  }
  if (viewer_trace_ && program) {
    Timeline timeline;
    run_engine(workload, *program, machine, &timeline);
    write_timeline(timeline);
  } else if (viewer_trace_) {
    context_.note(fmt::format("no schedule is safe and fits, so {} is not written", *viewer_trace_));
  }
  if (!wants_report()) return;
  add_bounds(report, workload, machine);
  write_with_run(report, workload, machine, program ? &*program : nullptr);
}

void Outputs::write_with_run(Report& report, const Workload& workload, const Machine& machine,
                             const Program* program) const {
  Timeline timeline;
  if (program != nullptr && count_run_operations(*program) > kMostTracedOperations) {
    constexpr std::string_view kNote = "the run is too long for a report's timeline; fewer --steps give one";
    context_.note(kNote);
    report.add_note(kNote);
  } else if (program != nullptr) {
    const Timing timing = run_engine(workload, *program, machine, &timeline);
    if (!report.tables.contains("passes") && timing.passes.size() <= kMostReportedPasses) {
      for (std::size_t pass = 0; pass < timing.passes.size(); ++pass)
        report.add_row("passes", {{"pass", pass + 1}, {"time_s", to_seconds(timing.passes[pass])}});
    }
  }
  add_timeline(report, timeline);
  for (const std::string& path : reports_) write_report(path, report, context_);
  report.timeline = nullptr;
}

}  // namespace api
}  // namespace offsim
