#pragma once

#include <optional>
#include <vector>

#include "offsim/sim/plan/layout.hpp"
#include "offsim/sim/plan/placed/recipe.hpp"

namespace offsim::planning {

enum class Choices : std::uint8_t {
  All,
  Live,  // those that offsim.apply can follow
};

// Finds placed plans for one workload on one machine, at any amount of device memory. It judges them on a
// run that is cut short, so the caller checks the one that it gets.
class PlacedSearch {
 public:
  PlacedSearch(const Workload& workload, const Machine& machine, Bytes margin, bool knows_popularity);

  [[nodiscard]] std::optional<PlacedPlan> best(std::optional<Bytes> memory, Effort effort,
                                               Choices choices) const;
  [[nodiscard]] PlacedPlan leanest(Choices choices) const;
  [[nodiscard]] PlacedPlan all_resident() const;

 private:
  class Descent;

  [[nodiscard]] Recipe lean_recipe(Choices choices) const;

  const Workload& workload_;
  const Machine& machine_;
  Bytes margin_;
  bool uses_cpu_;
  // None for PyTorch's passes, then ggml's from the largest.
  std::vector<std::optional<std::int64_t>> micro_batches_;
  RecipeFiller filler_;
};

}  // namespace offsim::planning
