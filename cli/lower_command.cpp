#include "command.hpp"
#include "offsim/api/lower.hpp"

namespace offsim::cli {
namespace {

ExitStatus run_lower(const Arguments& arguments) {
  const Schedule schedule = arguments.schedule(*arguments.get("plan"));
  LowerOptions options{.steps = read_count(arguments, "--steps", 1, kMaxSteps),
                       .whole = arguments.all("--whole")};
  if (const auto source = arguments.get("--workload"))
    options.workload = load({.source = *source, .value = arguments.workload(*source)}, context());
  const Lowered lowered = lower_for_hooks(schedule, std::move(options), context());
  answer(result_of(lowered));
  return lowered.hazards.empty() ? kAnswered : kCheckFailed;
}

}  // namespace

Command lower_command() {
  return {
      "lower",
      "Print the operations that offsim.apply runs for a plan; exits with 1 on a hazard",
      {{"plan", "A plan file, or with --workload any schedule", Arity::Required, "PLAN", FileUse::Schedule},
       {"--workload", "The call order, for a policy or a plan written by hand", Arity::Optional, "W",
        FileUse::Workload},
       {"--steps", "How many passes the repeated stage has (default: as planned)", Arity::Optional, "N"},
       {"--whole", "A module in which no hook can run, such as a compiled block", Arity::Many,
        "COMPONENT/MODULE"}},
      run_lower};
}

}  // namespace offsim::cli
