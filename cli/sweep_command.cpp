#include <fmt/format.h>

#include "offsim/api/render/sweeps.hpp"
#include "offsim/api/timeline_files.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "options.hpp"

namespace offsim::cli {
namespace {

ExitStatus sweep_shapes(const Arguments& arguments, const std::vector<ShapePoint>& points,
                        const std::vector<Schedule>& schedules) {
  const Outputs outputs = read_outputs(arguments, false);
  if (const auto& trace = outputs.viewer_trace())
    throw InputError(fmt::format("{}: several shapes have no one timeline; use {}", *trace, kReportEndings));
  Workload workload = read_workload(points.front().arguments);
  // Read once: scaling each shape to one measured time would hide what the shape changes.
  const Machine machine = read_machine(arguments, workload);
  if (arguments.has("--resident-time")) {
    print_note(fmt::format("--resident-time is taken to be measured with {}", points.front().label));
  }
  Json json = result_json("sweep", workload, machine);
  const std::string heading = heading_text(workload, machine);

  ShapeAnswers answers;
  for (const ShapePoint& point : points) {
    if (&point != &points.front()) workload = read_workload(point.arguments);
    answers.add(point.label, workload, machine, sweep(workload, schedules, machine, context()));
  }
  json.update(answers.json());
  outputs.write_reports(json);
  if (arguments.wants_json()) {
    print_json(json);
  } else {
    print(heading + "\n" + answers.text());
  }
  return kAnswered;
}

ExitStatus run_sweep(const Arguments& arguments) {
  std::vector<Schedule> schedules;
  for (const std::string& word : arguments.all(kScheduleOption))
    schedules.push_back(arguments.schedule(word));
  if (const auto points = expand_shapes(arguments); !points.front().label.empty())
    return sweep_shapes(arguments, points, schedules);
  const Outputs outputs = read_outputs(arguments, false);
  const Workload workload = read_workload(arguments);
  const Machine machine = read_machine(arguments, workload);
  const Sweep result = sweep(workload, schedules, machine, context());
  if (workload.stages[workload.repeated_stage].passes.size() == 1 && !arguments.has("--steps"))
    print_note("this workload has one pass, and later ones can be faster; set --steps to your run's length");
  outputs.write(workload, machine, result);
  arguments.wants_json() ? print_json(sweep_result_json(workload, machine, result))
                         : print(sweep_result_text(workload, machine, result));
  return kAnswered;
}

}  // namespace

Command sweep_command() {
  Option schedules = schedule_option(Arity::Many);
  schedules.help =
      "A schedule with ranges, as prefetch:group=1..8,wrap=true|false; repeatable (default: common settings, "
      "each runtime at its best, and the plan)";
  return {"sweep", "Compare schedules, fastest first, and recommend one",
          with_workload_and_machine_options({schedules, trace_option(), report_option()}), run_sweep};
}

}  // namespace offsim::cli
