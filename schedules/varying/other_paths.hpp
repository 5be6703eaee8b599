#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/schedules/hazards.hpp"
#include "offsim/schedules/varying/varying.hpp"

// A drawn run takes one path, but a schedule is safe only if it is on all. docs/varying-passes.md says why
// the ones listed here stand for the rest.
namespace offsim {

struct OtherPath {
  std::string label;  // as in "where the cache's steps go mhm"
  Workload workload;
};

struct Drawing {
  std::uint32_t seed = 0;
  std::function<Workload(std::uint32_t)> draw;  // the same workload from another seed, on any thread
  std::function<std::vector<OtherPath>()> list_other_paths;
  bool is_sampled = true;      // the user asked for draws, so `simulate` times many
  bool changes_passes = true;  // false where only the choice among fused experts is drawn

  [[nodiscard]] const std::vector<OtherPath>& other_paths() const;  // made when they are first asked for

  mutable std::once_flag listing;
  mutable std::vector<OtherPath> listed;
};

// Each is the undrawn workload with its choices fixed. `finish` does what follows the drawing.
std::vector<OtherPath> paths_to_check(const Workload& undrawn, const std::optional<Routing>& routing,
                                      const std::optional<StepCache>& cache,
                                      const std::function<void(Workload&)>& finish);

std::vector<OtherPath> paths_of_fused_experts(const Workload& workload);

// The hazards of `program`, and then those that its schedule has only on the workload's other paths.
std::vector<Hazard> find_hazards_on_any_path(const Workload& workload, const Program& program);

}  // namespace offsim
