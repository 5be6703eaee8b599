#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "offsim/sim/plan/layout.hpp"
#include "offsim/sim/plan/lean.hpp"
#include "offsim/sim/plan/shares.hpp"

namespace offsim::planning {

// How a component's activations and streamed weights share the device. Each takes less than the one before.
enum class Packing : std::uint8_t {
  Roomy,
  Tight,  // activations get no room for cached blocks
  Lean,   // whatever takes least
};

// The choices that the estimate cannot judge, and what the simulator has shown that they lack.
struct DraftOptions {
  std::vector<Packing> packings;      // of each component
  std::vector<Bytes> device_reserve;  // likewise
  Bytes ram_reserve;
  Bytes pinned_reserve;
  std::int64_t buffer_items = 3;  // left for each component when memory is shared out
  bool arena = false;
  bool mapped = false;
  bool cached = false;  // the RAM is left to the page cache, which serves one stage after another
  bool turns = false;
};

// Shares a machine's memory among a workload's components, and searches a layout for each. Only the simulator
// can tell whether such a draft fits.
class Drafter {
 public:
  Drafter(const Workload& workload, const Machine& machine);

  [[nodiscard]] const std::vector<Profile>& profiles() const { return profiles_; }
  [[nodiscard]] DraftOptions first_options() const;

  // `memory` is what the CUDA context and the margin leave. A component that lacks room is packed tighter.
  [[nodiscard]] std::optional<Plan> draft(DraftOptions& options, Bytes memory, Effort effort) const;
  [[nodiscard]] Plan all_resident() const;
  [[nodiscard]] Plan leanest() const;

 private:
  struct Part {
    ComponentPlan plan;
    Grouping grouping;
  };

  [[nodiscard]] std::vector<MemoryDemand> demands_of(DraftOptions& options, Bytes usable) const;
  [[nodiscard]] std::optional<Part> searched_part(const Profile& profile, const Allowance& allowance,
                                                  Effort effort) const;
  [[nodiscard]] Part lean_part(const Profile& profile, Allowance allowance) const;
  [[nodiscard]] const std::vector<Lean>& lean() const;
  [[nodiscard]] bool is_copied(const Profile& profile) const;

  const Workload& workload_;
  const Machine& machine_;
  HostRoom host_;
  std::vector<Profile> profiles_;
  std::vector<std::optional<Profile>> coarse_;  // of components with very many items
  mutable std::once_flag found_lean_;  // few budgets need it, and the frontier plans on several threads
  mutable std::vector<Lean> lean_;
  bool mapped_ = false;  // the RAM cannot hold the model while it is packed
};

}  // namespace offsim::planning
