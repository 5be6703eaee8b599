#pragma once

#include <optional>
#include <vector>

#include "offsim/sim/plan/drafter.hpp"
#include "offsim/sim/plan/trial.hpp"

namespace offsim::planning {

// Makes grouped plans for one workload on one machine, at any amount of device memory. A plan fits if the
// simulator runs it in that memory less the margin.
class PlanBuilder {
 public:
  PlanBuilder(const Workload& workload, const Machine& machine, Bytes margin)
      : workload_(workload), machine_(machine), margin_(margin), drafter_(workload, machine) {}

  [[nodiscard]] std::optional<Trial> best(std::optional<Bytes> memory, Effort effort) const;
  [[nodiscard]] std::optional<Trial> trial_of(Plan plan, std::optional<Bytes> memory) const;

  [[nodiscard]] Plan all_resident() const { return drafter_.all_resident(); }
  // The safe plans and policies that need least memory, however slow they are.
  [[nodiscard]] std::vector<Plan> leanest() const;

 private:
  [[nodiscard]] std::optional<Trial> make_fit(DraftOptions& options, Bytes memory, Effort effort) const;
  [[nodiscard]] std::optional<Trial> best_offloaded(Bytes memory, Effort effort) const;
  void start_stages_early(Trial& trial, Bytes memory) const;

  const Workload& workload_;
  const Machine& machine_;
  Bytes margin_;
  Drafter drafter_;
};

}  // namespace offsim::planning
