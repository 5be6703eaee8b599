#pragma once

#include <map>
#include <optional>

#include "offsim/schedules/plan/placed_plan.hpp"
#include "offsim/sim/plan/placed/pass_needs.hpp"
#include "offsim/sim/plan/placed/ranking.hpp"
#include "offsim/sim/plan/placed/rounds.hpp"
#include "offsim/workloads/machine.hpp"

// What the search for a placed plan varies. A recipe says what becomes of the weights for which the device
// has no room, and makes a plan for any budget.
namespace offsim::planning {

struct PhaseRecipe {
  Placing dense = Placing::Cpu;
  Placing experts = Placing::Cpu;
  // The stream buffer, in the weights of the largest kernel. With more than one, uploads run ahead.
  std::int64_t buffer_kernels = 1;
  Bytes reserve;  // device memory that the simulator has shown to be needed beyond the count
  bool operator==(const PhaseRecipe&) const = default;
};

struct Recipe {
  std::optional<PhaseRecipe> prefill;  // none: the prompt runs just as the decoding does
  PhaseRecipe decode;
  Rounds rounds;  // of a decoding whose dense weights go to the CPU
  std::optional<std::int64_t> micro_batch;
  std::size_t host_caches = 0;  // in layers
  double pool_share = 1;        // of the memory that the dense weights leave; the rest holds whole layers
  Eviction eviction = Eviction::Lru;
  double cpu_share = 0;
  bool pools_only_disk = false;  // the CPU computes the layers of experts that the RAM holds
  Bytes host_reserve;            // as PhaseRecipe::reserve, of RAM and pinned memory
  bool is_live = false;          // hooks cannot look up rows in RAM, so embeddings stay on the device
  bool operator==(const Recipe&) const = default;
};

struct FilledRecipe {
  PlacedPlan plan;
  Bytes prefill_spare;  // device memory that is left over
  Bytes decode_spare;
  bool holds_dense = false;  // all that the decoding reads
};

class RecipeFiller {
 public:
  // `micro_batches` are those that recipes may name.
  RecipeFiller(const Workload& workload, const Machine& machine, Ranking ranking,
               const std::vector<std::optional<std::int64_t>>& micro_batches);

  // None if `usable` is too little even without resident weights.
  [[nodiscard]] std::optional<FilledRecipe> fill(const Recipe& recipe, Bytes usable) const;
  [[nodiscard]] PlacedPlan leanest(const Recipe& recipe) const;
  // Ways for the link to work beside the CPU, in a plan that the recipe has made.
  [[nodiscard]] std::vector<Rounds> rounds_to_try(const Recipe& recipe, const PlacedPlan& plan) const;
  [[nodiscard]] const Machine& machine_for(const Recipe& recipe) const;  // as the plan's host meets it

 private:
  struct Candidate {
    TensorId tensor;
    Placing otherwise = Placing::Cpu;
  };
  struct FilledPhase {
    PhasePlan phase;
    Bytes spare;
    bool holds_dense = false;
  };

  [[nodiscard]] Bytes footprint(const Recipe& recipe, std::span<const TensorId> tensors) const;
  [[nodiscard]] std::vector<DenseKernel> dense_kernels(const Recipe& recipe, const PlacedPlan& plan) const;
  [[nodiscard]] std::vector<Candidate> candidates(const Recipe& recipe, const PhaseRecipe& own) const;
  [[nodiscard]] std::optional<FilledPhase> fill_phase(const Recipe& recipe, const PhaseRecipe& own,
                                                      const std::vector<Candidate>& list,
                                                      std::optional<Bytes> room) const;
  [[nodiscard]] std::optional<FilledPhase> fill_decode(const Recipe& recipe, const PlacedPlan& plan,
                                                       Bytes room) const;
  [[nodiscard]] std::optional<FilledPhase> fill_prefill(const Recipe& recipe, const PlacedPlan& plan,
                                                        Bytes room) const;
  [[nodiscard]] PlacedPlan without_weights(const Recipe& recipe) const;
  [[nodiscard]] Bytes beside_weights(const Recipe& recipe, const PlacedPlan& plan,
                                     const PassMemory& pass) const;
  [[nodiscard]] Bytes host_buffers(const Recipe& recipe, const PlacedPlan& plan) const;
  void share_with_pool(const Recipe& recipe, FilledRecipe& filled) const;

  const Workload& workload_;
  const Machine machine_;
  const Machine native_;
  const Ranking ranking_;
  std::map<std::optional<std::int64_t>, PassNeeds> passes_;
};

}  // namespace offsim::planning
