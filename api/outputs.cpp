#include "offsim/api/outputs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "offsim/api/results/outcome.hpp"
#include "offsim/api/runs.hpp"
#include "offsim/api/timeline_files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/report/report.hpp"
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

Report report_of(const Result& result) {
  return report_of_result(as_result_file(all_fields(result, kMostReportedPasses)).root());
}

void add_rows(Report& report, const Sweep& sweep) {
  add_sweep(report, as_result_file(sweep_fields(sweep)).root());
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
    add_rows(report, sweep_with_plan(workload, machine));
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

void Outputs::write_reports(const Result& result, const Timeline& timeline) const {
  if (!wants_report()) return;
  Report report = report_of(result);
  add_timeline(report, timeline);
  for (const std::string& path : reports_) write_report(path, report, context_);
}

void Outputs::write(const Result& result, const Workload& workload, const Machine& machine,
                    const Program* shown, const Sweep* others) const {
  if (!wants_timeline() && !wants_report()) return;
  const bool is_too_long = shown != nullptr && count_run_operations(*shown) > kMostTracedOperations;
  Timeline timeline;
  Timing timing;
  if (shown != nullptr && (wants_timeline() || !is_too_long)) {
    timing = run_engine(workload, *shown, machine, &timeline);
    write_timeline(timeline, &workload, &machine);
  } else if (viewer_trace_) {
    context_.note(fmt::format("no schedule is safe and fits, so {} is not written", *viewer_trace_));
  }
  if (!wants_report()) return;

  Report report = report_of(result);
  if (others != nullptr) add_rows(report, *others);
  if (others != nullptr || result.fields.contains("rows")) {
    add_bounds(report, workload, machine);
  } else {
    add_comparison(report, workload, machine);
  }
  if (is_too_long) {
    constexpr std::string_view kNote = "the run is too long for a report's timeline; fewer --steps give one";
    context_.note(kNote);
    report.add_note(kNote);
  } else {
    add_timeline(report, timeline);
  }
  if (!report.tables.contains("passes") && timing.passes.size() <= kMostReportedPasses) {
    for (std::size_t pass = 0; pass < timing.passes.size(); ++pass)
      report.add_row("passes", {{"pass", pass + 1}, {"time_s", to_seconds(timing.passes[pass])}});
  }
  for (const std::string& path : reports_) write_report(path, report, context_);
}

}  // namespace api
}  // namespace offsim
