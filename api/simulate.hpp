#pragma once

#include <optional>
#include <string>
#include <vector>

#include "offsim/api/context.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/sampling.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/sim/sweep.hpp"

namespace offsim {
inline namespace api {

struct SimulateOptions {
  bool timeline = false;
  std::optional<std::size_t> samples;  // runs of a workload that is drawn at random; by default 20
};

struct Simulation {
  Schedule schedule;  // as it took effect on the machine
  Program program;
  Prediction prediction;
  Timeline timeline;  // empty unless asked for
  std::optional<std::string> python;
  Bytes wasted_uploads;
  std::vector<SampledRun> samples;
};

// In all of these, the schedule `plan` is the plan for the machine.
Simulation simulate(const Workload& workload, const Schedule& schedule, const Machine& machine,
                    const SimulateOptions& options, Context& context);

// The schedules may have ranges. Without any: the common settings, each runtime at its best, and the plan.
Sweep sweep(const Workload& workload, const std::vector<Schedule>& schedules, const Machine& machine,
            Context& context);

// diffusers traces in the first pass and prefetches from the second, and the third inherits what that left.
inline constexpr std::int64_t kStepsThatShowAllHazards = 3;

struct Check {
  Program program;
  std::vector<Hazard> hazards;
  std::vector<Counts> passes;
};

// The machine matters only to a schedule that sizes itself to the memory.
Check check(const Workload& workload, const Schedule& schedule, const Machine& machine, Context& context);

bool is_plan_to_make(const Schedule& schedule);
// Fills in what the schedule takes from the machine.
Schedule for_machine(const Workload& workload, const Schedule& schedule, const Machine& machine,
                     Context& context);

}  // namespace api
}  // namespace offsim
