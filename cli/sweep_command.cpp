#include <fmt/format.h>

#include "command.hpp"
#include "offsim/api/timeline_files.hpp"
#include "offsim/schedules/label.hpp"

namespace offsim::cli {
namespace {

TextOptions read_text_options(const Arguments& arguments) {
  refuse_together(arguments, "--runtime", "--all");
  const auto runtime = arguments.get("--runtime");
  if (runtime) check_runtime_name(*runtime);
  return {.all_rows = arguments.has("--all") || arguments.has(kScheduleOption), .runtime = runtime};
}

Result sweep_shapes(const Arguments& arguments, const std::vector<ShapePoint>& points,
                    const std::vector<Schedule>& schedules) {
  const Outputs outputs = read_outputs(arguments, false, context());
  if (const auto& trace = outputs.viewer_trace())
    throw InputError(fmt::format("{}: several shapes have no one timeline; use {}", *trace, kReportEndings));
  Workload workload = read_workload(points.front().arguments);
  // Read once: scaling each shape to one measured time would hide what the shape changes.
  const Machine machine = read_machine(arguments, workload);
  if (arguments.has("--resident-time")) {
    print_note(fmt::format("--resident-time is taken to be measured with {}", points.front().label));
  }
  ShapeSweeps sweeps(workload, machine);
  for (const ShapePoint& point : points) {
    if (&point != &points.front()) workload = read_workload(point.arguments);
    sweeps.add(point.label, workload, sweep(workload, schedules, machine, context()));
  }
  Result result = sweeps.result();
  outputs.write_reports(result);
  return result;
}

Result sweep_one_shape(const Arguments& arguments, const std::vector<Schedule>& schedules) {
  const Outputs outputs = read_outputs(arguments, false, context());
  const Workload workload = read_workload(arguments);
  const Machine machine = read_machine(arguments, workload);
  const Sweep swept = sweep(workload, schedules, machine, context());
  if (workload.stages[workload.repeated_stage].passes.size() == 1 && !arguments.has("--steps"))
    print_note("this workload has one pass, and later ones can be faster; set --steps to your run's length");
  Result result = result_of(workload, machine, swept, detail_of(arguments));
  std::optional<Program> shown;
  if (const SweepRow* row = row_to_show(swept);
      row != nullptr && (outputs.wants_timeline() || outputs.wants_report()))
    shown = lower(workload, schedule_of(workload, *row));
  outputs.write(result, workload, machine, shown ? &*shown : nullptr);
  return result;
}

ExitStatus run_sweep(const Arguments& arguments) {
  const TextOptions text = read_text_options(arguments);
  std::vector<Schedule> schedules;
  for (const std::string& word : arguments.all(kScheduleOption))
    schedules.push_back(arguments.schedule(word));
  const std::vector<ShapePoint> points = expand_shapes(arguments);
  answer(points.front().label.empty() ? sweep_one_shape(arguments, schedules)
                                      : sweep_shapes(arguments, points, schedules),
         text);
  return kAnswered;
}

}  // namespace

Command sweep_command() {
  Option schedules = schedule_option(Arity::Many);
  schedules.help =
      "A schedule with ranges, as prefetch:group=1..8,wrap=true|false; repeatable (default: common settings, "
      "each runtime at its best, and the plan)";
  return {"sweep", "Compare schedules, fastest first, and recommend one",
          with_workload_and_machine_options(
              {schedules,
               {"--all", "Print every row, in place of each runtime's best", Arity::Flag},
               {"--runtime", "Print this runtime's best setting, with its code or flags", Arity::Optional,
                "NAME"},
               trace_option(),
               report_option()}),
          run_sweep};
}

}  // namespace offsim::cli
