#pragma once

#include <vector>

#include "offsim/schedules/plan/placed_plan.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim::planning {

// The time of a run whose length is `count`, from the times of its first passes.
double extrapolate(std::span<const double> first, std::size_t count);

// Ranks the settings of a pool of experts from its hits and misses alone, with no lowering.
class PoolEstimate {
 public:
  // Follows the first `passes` of the repeated stage.
  PoolEstimate(const Workload& workload, const Machine& machine, std::size_t passes);

  // Of the experts that the plan leaves in the file, if the page cache is too small for them.
  [[nodiscard]] Bytes on_disk(const PlacedPlan& plan) const;

  // Nanoseconds that the whole stage spends on experts.
  [[nodiscard]] double time_of(const PlacedPlan& plan) const;

 private:
  // Of one expert, in nanoseconds.
  struct Costs {
    double gpu = 0;
    double cpu = 0;
    double upload = 0;
    double ram = 0;
    double disk = 0;
  };
  [[nodiscard]] Costs costs_in(const PlacedPlan& plan, std::size_t layer, bool reads_disk) const;
  [[nodiscard]] double time_of_turn(const Costs& costs, const CacheLookup& found) const;

  const Workload& workload_;
  const Machine& machine_;
  double sync_ = 0;
  double handover_ = 0;
  std::vector<Costs> costs_;                                  // of each layer
  std::vector<std::vector<std::vector<ExpertLoad>>> chosen_;  // in each pass and layer
  std::vector<std::vector<ExpertLoad>> in_prompt_;            // in each layer
};

}  // namespace offsim::planning
