#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "offsim/schedules/plan/placed_plan.hpp"
#include "offsim/schedules/program.hpp"

// A schedule given as decisions about each weight. docs/plan-files.md says what each one means.
namespace offsim {

// How long weights stay on the device once they are there.
enum class Keep : std::uint8_t {
  Use,    // until another streamed group is needed
  Pass,   // from their first read in a pass to their last
  Stage,  // from their first read in a stage to its end
  Run,    // resident: uploaded in the set-up
};

// Where weights wait while they are not on the device.
enum class Home : std::uint8_t { Pinned, Pageable, Disk };

// Tensors that move in one copy.
struct WeightGroup {
  std::vector<TensorId> tensors;
  Keep keep = Keep::Use;
  Home home = Home::Pinned;
  // Groups can take turns being resident. With bit `n` set, this one stays in the buffer from pass `n` of
  // each period to the next pass.
  std::uint32_t stays = 0;
};

inline constexpr std::int32_t kLongestTurns = 32;  // passes in a period

struct ComponentPlan {
  std::vector<WeightGroup> groups;  // every tensor that is read is in exactly one
  // Device memory for streamed groups. Uploads go in the order of need, each as soon as it has room.
  Bytes buffer;
  std::optional<std::int64_t> depth;  // the most uploads that are issued before they are needed
  bool early = false;                 // its uploads start during the last pass of the stage before
  // Allocated and freed at once, so that PyTorch cuts all activations from one cached block, which wastes
  // less.
  Bytes activations;
  // Streamed groups come from the activations' pool, so they need no room while the activations peak.
  bool pooled = false;
  std::int32_t period = 1;  // of the groups' turns
};

// Groups that are pooled or take turns have no fixed addresses.
inline bool streams_into_arena(const ComponentPlan& plan, bool arena) {
  return arena && !plan.pooled && plan.period == 1;
}

struct Plan {
  std::string policy;  // if given, the plan is this schedule and nothing below counts
  Table<ComponentId, ComponentPlan> components;
  bool arena = false;   // weights lie at fixed offsets in a few large allocations
  bool mapped = false;  // the model is never loaded whole: weights start in the checkpoint's files
  bool staging = true;  // weights that are not pinned pass through pinned memory, so their copies overlap
  std::optional<PlacedPlan> placed;  // if given, `components` is empty and the switches do not count
  // It is lowered for offsim.apply, which itself notices where a model leaves the recorded path. Not in
  // files.
  bool is_for_hooks = false;
  // With `staging`, the size of one pinned ring that a reader thread fills with those weights, in the order
  // of need. A larger group is uploaded as without `staging`.
  // With no ring, the host thread stages them itself, through two blocks of PyTorch's pinned cache.
  Bytes read_ahead;
};

// The program's `schedule` is "plan". Throws InputError if a buffer is too small for its groups.
Program lower_plan(const Workload& workload, const Plan& plan);

bool groups_fit_buffer(const Workload& workload, ComponentId component, const ComponentPlan& plan,
                       bool arena);

// The smallest buffer with which the component's groups can run.
Bytes least_buffer(const Workload& workload, ComponentId component, const ComponentPlan& plan, bool arena);

}  // namespace offsim
