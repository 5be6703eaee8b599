#include "offsim/api/runs.hpp"

#include <fmt/format.h>

#include <iterator>
#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/profiler/analysis/fit_machine.hpp"
#include "offsim/profiler/analysis/run_workload.hpp"
#include "offsim/profiler/complete.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/profiler/measured_run.hpp"
#include "offsim/replay/calibration/device_names.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {
inline namespace api {
namespace {

Workload stored_workload(const Timeline& run, WorkloadRequest& request) {
  const std::string& path = request.source;
  Workload workload = parse_workload(run.workload, path + ": workload");
  workload.run = std::make_shared<RunOrigin>(
      RunOrigin{.machine = parse_machine(run.machine, path + ": machine"), .has_measured_kernels = false});
  const JsonFile file(run.workload_options, path + ": workload_options");
  const JsonValue options = file.root();
  workload.repeated_stage = options["repeated_stage"].integer(0, std::ssize(workload.stages) - 1);
  workload.period = options["period"].integer(1, std::ssize(workload.stages[workload.repeated_stage].passes));
  if (!request.calls) request.calls = options["calls"].integer(1, kMaxSteps);
  if (const auto compile = options.find("compile"); compile && !request.compile)
    request.compile = read_compile_settings(*compile);
  return workload;
}

}  // namespace

void note_gaps(const Timeline& run, Context& context) {
  if (run.dropped_records > 0) context.note(fmt::format("CUPTI dropped {} records", run.dropped_records));
  if (run.untimed_records > 0)
    context.note(fmt::format("{} records had no times and are left out", run.untimed_records));
  for (const std::string& problem : run.problems) context.note(problem);
  for (const std::string& note : run.notes) context.note(note);
}

Timeline read_run(const std::string& path, Context& context) {
  const Watching watching(context.watch);
  Timeline run = recorded::load_run(path);
  if (!run.is_complete()) context.note(path + " is an incomplete recording");
  return run;
}

Timeline read_run_with_gpu_work(const std::string& path, Context& context) {
  Timeline run = recorded::measured_run(recorded::load_run(path));
  if (!run.has_gpu_work()) {
    throw InputError(path + ": CPU-only: a run file with no GPU work; record a program that uses CUDA");
  }
  note_gaps(run, context);
  recorded::add_syncs_of_exported_waits(run);
  return run;
}

Workload workload_of_run(WorkloadRequest& request, Context& context) {
  const std::string& path = request.source;
  const Timeline run = read_run_with_gpu_work(path, context);
  if (!run.workload.empty() && !request.model) return stored_workload(run, request);
  const recorded::Activity activity(run);
  Workload workload = request.model ? recorded::workload_with_times(activity, *request.model, path)
                                    : recorded::workload_from_uploads(activity, path);
  // Without a model it stays marked as from a trace, which hides the activations.
  if (request.model) workload.recorded_on = recorded::gpu_name(run);
  Context fitting;  // its notes matter only if the machine is used
  Machine machine = run.machine.empty() ? fitted_machine(activity, std::nullopt, fitting)
                                        : parse_machine(run.machine, path + ": machine");
  workload.run = std::make_shared<RunOrigin>(RunOrigin{std::move(machine), std::move(fitting.notes)});
  return workload;
}

void store_origin(Timeline& run, const Workload& workload, const Machine& machine) {
  Workload once = eager_workload(workload);
  const std::size_t calls = once.stages.back().call + 1;
  once.stages.resize(once.stages.size() / calls);
  Json options{{"calls", calls},
               {"repeated_stage", once.repeated_stage % once.stages.size()},
               {"period", once.period}};
  if (is_compiled(workload)) options["compile"] = compile_settings_json(workload.compilation->settings);
  run.machine = dump_json(Json::parse(machine_to_json(machine)), -1);
  run.workload = dump_json(workload_to_json(once), -1);
  run.workload_options = dump_json(options, -1);
}

Machine fitted_machine(const recorded::Activity& activity, const std::optional<std::string>& gpu,
                       Context& context) {
  const std::string name = recorded::gpu_name(activity.run());
  const std::optional<std::string> known = gpu ? gpu : related_preset(name);
  if (!gpu && !preset_of_device(name)) {
    context.note(
        fmt::format("{}; what it does not show is assumed as on {}, and calibrate --from with --gpu "
                    "chooses another preset",
                    name.empty() ? "the trace does not name its GPU"
                                 : "the trace's GPU " + quote(name) + " has no preset",
                    known.value_or(kDefaultGpu)));
  }
  return recorded::fit_machine(activity, preset(known.value_or(kDefaultGpu)));
}

Machine calibrate_from(const std::string& path, const std::optional<std::string>& gpu, Context& context) {
  const Watching watching(context.watch);
  const Timeline run = read_run_with_gpu_work(path, context);
  Machine machine = fitted_machine(recorded::Activity(run), gpu, context);
  if (!recorded::is_fitted(machine.pinned_upload_rate))
    context.note(
        "the trace has no pinned upload of 1 MiB or more, so that rate is not measured; --link sets it");
  return machine;
}

}  // namespace api
}  // namespace offsim
