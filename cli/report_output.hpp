#pragma once

#include <optional>
#include <string>
#include <vector>

#include "command.hpp"
#include "offsim/core/timeline.hpp"
#include "offsim/notebooks_export/plan_report.hpp"
#include "offsim/sim/sweep.hpp"

// How --report, and --trace and `export` with the same endings, write a page, tables or a notebook.
namespace offsim {
struct Report;
}

namespace offsim::cli {

inline constexpr char kReportEndings[] = ".html (a report), .csv (tables), .ipynb (a notebook)";

Option report_option();
bool is_report_path(const std::string& path);
void write_report(const std::string& path, const Report& report);

// Adds the common schedules, of which the best is recommended unless the report has a recommendation, and
// the lower bound across their memory.
void add_comparison(Report& report, const Workload& workload, const Machine& machine);

// The reports that a command's options ask for, which constructing checks. Without any, writing does nothing.
class ReportOutput {
 public:
  explicit ReportOutput(const Arguments& arguments);

  [[nodiscard]] bool is_wanted() const { return !paths_.empty(); }
  // `result` is what --json prints.
  void write(const Json& result, const Timeline& timeline = {}) const;
  void write(const Workload& workload, const Machine& machine, const Program& program,
             const Prediction& prediction) const;
  void write(const Workload& workload, const Machine& machine, const PlanReport& plan) const;
  // Also writes the recommended schedule's timeline, if --trace names a viewer's format.
  void write(const Workload& workload, const Machine& machine, const Sweep& sweep) const;

  [[nodiscard]] const std::optional<std::string>& viewer_trace() const { return viewer_trace_; }

 private:
  void write_with_run(Report& report, const Workload& workload, const Machine& machine,
                      const Program* program) const;

  std::vector<std::string> paths_;
  std::optional<std::string> viewer_trace_;
};

}  // namespace offsim::cli
