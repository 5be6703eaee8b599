#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "offsim/api/render/run_report.hpp"
#include "offsim/api/render/run_summary.hpp"
#include "offsim/api/runs.hpp"
#include "offsim/notebooks_export/compile_report.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/profiler/load_run.hpp"
#include "options.hpp"

namespace offsim::cli {
namespace {

ExitStatus show_run(const Arguments& arguments) {
  refuse_workload_options(arguments, "show on a run");
  const std::string path = *arguments.get("workload");
  const Timeline run = read_run_with_gpu_work(path, context());
  const recorded::Diagnosis diagnosis = recorded::diagnose(recorded::Activity(run));
  if (arguments.wants_json()) {
    Json json = summary_json("show", run, recorded::summarize(run));
    json.update(diagnosis_json(diagnosis));
    print_json(json);
  } else {
    print(fmt::format("{}, {}\n{}", path, printable(run.source), diagnosis_text(diagnosis)));
  }
  return kAnswered;
}

ExitStatus run_show(const Arguments& arguments) {
  const std::string name = *arguments.get("workload");
  const bool is_run =
      !arguments.workload(name) && !arguments.has("--model") && recorded::is_run_or_trace(name);
  if (is_run && !arguments.has(kWorkloadRequest)) return show_run(arguments);
  Workload workload = read_workload(arguments);
  if (arguments.wants_json()) {
    Json json = result_json("show");
    json.update(workload_json(workload));
    add_observed_compilation(json, workload);
    print_json(json);
  } else {
    print(workload_text(workload) + observed_compilation_text(workload));
  }
  values().workload = std::make_shared<const Workload>(std::move(workload));
  return kAnswered;
}

}  // namespace

Command show_command() {
  return {"show", "Describe a workload (sizes, FLOPs, call order), or diagnose a run or a trace",
          with_workload_options({}), run_show};
}

}  // namespace offsim::cli
