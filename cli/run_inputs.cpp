#include "run_inputs.hpp"

#include <fmt/format.h>

#include "as_recorded.hpp"
#include "inputs.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/analysis/exported_waits.hpp"
#include "offsim/profiler/analysis/fit_machine.hpp"
#include "offsim/profiler/analysis/run_workload.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/replay/calibration/calibrate.hpp"
#include "offsim/workloads/load.hpp"
#include "run_summary.hpp"

namespace offsim::cli {

std::vector<Option> run_options() {
  return {{kModelOption,
           "With a trace: a recording or layer table of its model, which gives the weight sizes",
           Arity::Optional, "W", FileUse::Workload}};
}

bool names_run(const Arguments& arguments) { return recorded::is_run_or_trace(*arguments.get("workload")); }

recorded::Run read_run_input(const std::string& path) {
  recorded::Run run = recorded::load_run(path);
  if (!run.has_gpu_work()) {
    throw InputError(path + ": CPU-only: a run file with no GPU work; record a program that uses CUDA");
  }
  print_run_notes(run);
  recorded::add_syncs_of_exported_waits(run);
  return run;
}

std::optional<Workload> workload_of_run(const Arguments& arguments) {
  const std::string path = *arguments.get("workload");
  for (const std::string& schedule : arguments.all(kScheduleOption)) {
    if (!is_as_recorded(schedule)) continue;
    throw InputError(
        "as-recorded times a run's own operations, and only simulate does that; use offsim simulate "
        "RUN --schedule as-recorded");
  }
  const auto model = arguments.get(kModelOption);
  if (!names_run(arguments)) {
    if (model)
      throw InputError(fmt::format("{}: --model goes with a trace or a run file; leave it out", path));
    return std::nullopt;
  }
  const recorded::Run run = read_run_input(path);
  const recorded::Activity activity(run);
  if (arguments.has("--gpu") || arguments.has("--machine")) {
    print_note("kernels keep the trace's times on any machine; --compute-scale changes them");
  }
  if (model) return recorded::workload_with_times(activity, load_workload(*model), path);
  return recorded::workload_from_uploads(activity, path);
}

std::optional<Machine> machine_of_run(const Arguments& arguments) {
  if (!names_run(arguments)) return std::nullopt;
  const recorded::Run run = recorded::load_run(*arguments.get("workload"));
  return fitted_machine(recorded::Activity(run), std::nullopt);
}

Machine fitted_machine(const recorded::Activity& activity, const std::optional<std::string>& gpu) {
  const std::string name = recorded::gpu_name(activity.run());
  const std::optional<std::string> known = gpu ? gpu : preset_of_device(name);
  if (!known) {
    print_note(
        fmt::format("{}; what it does not show is assumed as on {}, and calibrate --from with --gpu "
                    "chooses another preset",
                    name.empty() ? "the trace does not name its GPU"
                                 : "the trace's GPU " + quote(name) + " has no preset",
                    kDefaultGpu));
  }
  return recorded::fit_machine(activity, preset(known.value_or(kDefaultGpu)));
}

void refuse_workload_options(const Arguments& arguments, std::string_view use) {
  for (const Option& option : with_workload_options({})) {
    if (option.name == "workload" || !arguments.has(option.name)) continue;
    throw InputError(fmt::format(
        "{} does not apply to {}, which takes the run as it was recorded; leave it out", option.name, use));
  }
}

}  // namespace offsim::cli
