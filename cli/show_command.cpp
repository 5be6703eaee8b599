#include "command.hpp"
#include "offsim/api/runs.hpp"
#include "offsim/profiler/load_run.hpp"

namespace offsim::cli {
namespace {

ExitStatus show_run(const Arguments& arguments) {
  refuse_workload_options(arguments, "show on a run");
  const std::string path = *arguments.get("workload");
  const Timeline run = read_run_with_gpu_work(path, context());
  answer(diagnosis_of(path, recorded::Activity(run)));
  return kAnswered;
}

ExitStatus run_show(const Arguments& arguments) {
  const std::string name = *arguments.get("workload");
  const bool is_run =
      !arguments.workload(name) && !arguments.has("--model") && recorded::is_run_or_trace(name);
  if (is_run && !arguments.has(kWorkloadRequest)) return show_run(arguments);
  Workload workload = read_workload(arguments);
  answer(result_of(workload));
  values().workload = std::make_shared<const Workload>(std::move(workload));
  return kAnswered;
}

}  // namespace

Command show_command() {
  return {"show", "Describe a workload (sizes, FLOPs, call order), or diagnose a run or a trace",
          with_workload_options({}), run_show};
}

}  // namespace offsim::cli
