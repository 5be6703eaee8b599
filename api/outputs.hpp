#pragma once

#include <optional>
#include <string>
#include <vector>

#include "offsim/api/context.hpp"
#include "offsim/api/simulate.hpp"
#include "offsim/core/json.hpp"
#include "offsim/core/timeline.hpp"
#include "offsim/notebooks_export/plan_report.hpp"
#include "offsim/sim/sweep.hpp"

namespace offsim {
struct Report;
}

namespace offsim {
inline namespace api {

struct OutputPaths {
  std::optional<std::string> trace;  // for a viewer, or a report, by its ending
  std::optional<std::string> report;
  std::optional<std::string> run_file;
};

// The files that a job's answer goes to. Constructing it refuses a wrong ending; core/file_guard.hpp refuses
// the rest. Without any, writing does nothing.
class Outputs {
 public:
  Outputs(const OutputPaths& paths, Context& context);

  [[nodiscard]] bool wants_timeline() const { return viewer_trace_ || run_file_; }
  [[nodiscard]] bool wants_report() const { return !reports_.empty(); }
  [[nodiscard]] const std::optional<std::string>& viewer_trace() const { return viewer_trace_; }

  // The simulation needs its timeline if wants_timeline().
  void write(const Workload& workload, const Machine& machine, const Simulation& simulation) const;
  void write(const Workload& workload, const Machine& machine, const PlanReport& plan) const;
  // With the recommended schedule's timeline.
  void write(const Workload& workload, const Machine& machine, const Sweep& sweep) const;
  // `result` is what --json prints.
  void write_reports(const Json& result, const Timeline& timeline = {}) const;
  // A run file also holds the workload and the machine, where they are given.
  void write_timeline(const Timeline& timeline, const Workload* workload = nullptr,
                      const Machine* machine = nullptr) const;

 private:
  void write_with_run(Report& report, const Workload& workload, const Machine& machine,
                      const Program* program) const;

  Context& context_;
  std::vector<std::string> reports_;
  std::optional<std::string> viewer_trace_;
  std::optional<std::string> run_file_;
};

bool is_report_path(const std::string& path);
void write_report(const std::string& path, const Report& report, Context& context);

// Adds the common schedules, of which the best is recommended unless the report has a recommendation, and
// the lower bound across their memory.
void add_comparison(Report& report, const Workload& workload, const Machine& machine);

}  // namespace api
}  // namespace offsim
