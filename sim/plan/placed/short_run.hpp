#pragma once

#include <optional>

#include "offsim/sim/plan/layout.hpp"
#include "offsim/sim/plan/placed/recipe.hpp"
#include "offsim/sim/plan/trial.hpp"

namespace offsim::planning {

// The start of a generation, on which the search simulates placed plans.
class ShortRun {
 public:
  ShortRun(const Workload& workload, Effort effort);

  [[nodiscard]] std::size_t steps() const { return steps_; }
  // None where torch.compile refuses the plan's hooks.
  [[nodiscard]] std::optional<FitCheck> check(const PlacedPlan& plan, const Machine& machine,
                                              std::optional<Bytes> memory, Bytes margin) const;
  // Nanoseconds of the whole run, from the timing that `check` gave.
  [[nodiscard]] double whole_time(const Timing& timing) const;

 private:
  const Workload& whole_;
  const std::size_t steps_;
  const Workload cut_;
};

}  // namespace offsim::planning
