#include "offsim/sim/plan/placed/short_run.hpp"

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/sim/plan/placed/pool_estimate.hpp"

namespace offsim::planning {
namespace {

// How many decoding steps are simulated: enough to fill a pool, in about this many operations.
std::size_t steps_to_judge(const Workload& workload, Effort effort) {
  constexpr std::size_t kOperations = 400'000;
  constexpr std::size_t kFewest = 32;
  constexpr std::size_t kMost = 256;
  const Pass& pass = workload.passes[workload.stages[workload.repeated_stage].passes.back()];
  const std::size_t steps =
      std::clamp(kOperations / std::max<std::size_t>(pass.steps.size(), 1), kFewest, kMost);
  return effort == Effort::Quick ? std::max(kFewest, steps / 2) : steps;
}

// The last pass stays, since it has the largest cache.
Workload cut_short(Workload workload, std::size_t steps) {
  for (std::size_t stage = 0; stage < workload.stages.size(); ++stage) {
    std::vector<PassId>& passes = workload.stages[stage].passes;
    if (!is_prefill(workload, stage) && passes.size() > steps)
      passes.erase(passes.begin() + static_cast<std::ptrdiff_t>(steps) - 1, passes.end() - 1);
  }
  return workload;
}

}  // namespace

ShortRun::ShortRun(const Workload& workload, Effort effort)
    : whole_(workload), steps_(steps_to_judge(workload, effort)), cut_(cut_short(workload, steps_)) {}

std::optional<FitCheck> ShortRun::check(const PlacedPlan& plan, const Machine& machine,
                                        std::optional<Bytes> memory, Bytes margin) const {
  try {
    return check_fit(cut_, lower_placement(cut_, placement_of(whole_, plan)), machine, memory, margin);
  } catch (const RejectedOptions&) {
    return std::nullopt;
  }
}

double ShortRun::whole_time(const Timing& timing) const {
  double time = 0;
  auto pass = timing.passes.begin();
  for (std::size_t stage = 0; stage < whole_.stages.size(); ++stage) {
    std::vector<double> times(cut_.stages[stage].passes.size());
    for (double& each : times) each = (pass++)->real();
    time += extrapolate(times, whole_.stages[stage].passes.size());
  }
  return time;
}

}  // namespace offsim::planning
