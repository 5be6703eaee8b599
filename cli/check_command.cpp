#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "inputs.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/schedules/memory_limit.hpp"
#include "offsim/schedules/other_paths.hpp"
#include "offsim/schedules/schedule.hpp"

namespace offsim::cli {
namespace {

// diffusers traces in the first pass and prefetches from the second, and the third inherits what that left.
constexpr std::size_t kPassesThatShowAll = 3;

ExitStatus run_check(const Arguments& arguments) {
  Workload workload = read_workload(arguments);
  // It matters only to a runtime that sizes itself to the memory.
  const Machine machine = read_machine(arguments, workload, [] { return preset("ideal"); });
  if (!arguments.has("--steps") &&
      workload.stages[workload.repeated_stage].passes.size() < kPassesThatShowAll) {
    Arguments longer = arguments;
    longer.values("--steps") = {std::to_string(kPassesThatShowAll)};
    if (workload.other_paths) workload = read_workload(longer);
    set_steps(workload, kPassesThatShowAll);
    print_note(fmt::format("checking {} steps, since some hazards need more than one; --steps sets that",
                           kPassesThatShowAll));
  }
  const Program program = lower(workload, with_memory_limit(*arguments.get(kScheduleOption), machine));
  const std::vector<Hazard> hazards = find_hazards_on_any_path(workload, program);
  const std::vector<Counts> passes = count_operations(program).passes;

  for (const std::string& note : program.notes) print_note(note);
  if (arguments.wants_json()) {
    Json json = result_json("check");
    json.update({{"workload", workload.name},
                 {"schedule", program.schedule},
                 {"safe", hazards.empty()},
                 {"notes", program.notes},
                 {"hazards", hazards_json(hazards)}});
    print(dump_with_passes(json, passes, {}));
  } else {
    print(fmt::format("{} with {}\n\n{}\n{}", printable(workload.name), printable(program.schedule),
                      counts_text(workload, passes), hazards_text(hazards)));
  }
  return hazards.empty() ? kAnswered : kCheckFailed;
}

}  // namespace

Command check_command() {
  return {"check", "Find races and count host waits, whatever the machine; exits with 1 on a hazard",
          with_workload_and_machine_options({schedule_option(Arity::Required)}), run_check};
}

}  // namespace offsim::cli
