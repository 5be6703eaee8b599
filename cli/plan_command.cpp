#include "command.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"

namespace offsim::cli {
namespace {

constexpr std::int64_t kMostFrontierPoints = 1000;

PlanOptions read_plan_options(const Arguments& arguments) {
  PlanOptions options;
  options.tries_policies = !arguments.has(kOwnPlanRequest);
  options.margin = read_option(arguments, "--margin", parse_bytes);
  if (const auto count = read_count(arguments, "--frontier", 0, kMostFrontierPoints))
    options.frontier_points = *count;
  const std::string target = lowercase(trim(arguments.get("--target").value_or("")));
  if (target.ends_with('x')) {
    options.target_factor = parse_number(target.substr(0, target.size() - 1), "--target");
  } else if (arguments.has("--target")) {
    options.target_step = parse_duration(*arguments.get("--target"), "--target");
  }
  return options;
}

ExitStatus run_plan(const Arguments& arguments) {
  const Outputs outputs = read_outputs(arguments, false, context());
  const PlanOptions options = read_plan_options(arguments);
  Workload workload = read_workload(arguments);
  Planning planning = plan(workload, read_machine(arguments, workload), options, context());
  const auto output = planning.failure.empty() ? arguments.get(kOutputOption) : std::nullopt;
  if (output) write_file(*output, planning.file);
  Result result = result_of(workload, planning, output, detail_of(arguments));
  outputs.write(result, workload, planning.machine, planning.failure.empty() ? &planning.program : nullptr,
                &planning.rivals);
  answer(std::move(result));
  if (!planning.failure.empty()) return kCheckFailed;
  values().plan_file = std::move(planning.file);
  keep(std::move(workload), std::move(planning.program), planning.machine);
  return kAnswered;
}

}  // namespace

Command plan_command() {
  return {"plan", "Find the fastest schedule for a memory budget, and how far it can be from the optimum",
          with_workload_and_machine_options(
              {{kOutputOption, "Write the plan, which --schedule and offsim.apply take", Arity::Optional,
                "FILE", FileUse::Output},
               {"--margin", "Device memory to leave spare (default: 256MiB, and none on ideal)",
                Arity::Optional, "SIZE"},
               {"--target",
                "Use the least memory that reaches this step, as 700ms, or 1.05x the step without offloading",
                Arity::Optional, "TIME"},
               {"--frontier", "How many budgets to try for the time-memory frontier (default: 9)",
                Arity::Optional, "N"},
               trace_option(),
               report_option()}),
          run_plan};
}

}  // namespace offsim::cli
