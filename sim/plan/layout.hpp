#pragma once

#include <optional>
#include <vector>

#include "offsim/sim/plan/profile.hpp"

namespace offsim::planning {

// What one component may take.
struct Allowance {
  Bytes device;                 // for its items and its buffer
  Bytes lasting;                // how much of that it may also hold during other stages
  std::optional<Bytes> ram;     // for groups, pinned or not
  std::optional<Bytes> pinned;  // for groups
  bool staging = true;
  bool arena = false;
};

struct Choice {
  Keep keep = Keep::Use;  // Run stands for Stage too: the allowance decides
  bool joins = false;     // moves in one copy with the last item before it that is kept alike
};

// What the search varies.
struct Layout {
  std::vector<Choice> items;
  std::optional<Bytes> buffer;  // at most; none: all that the allowance leaves
  std::optional<std::int64_t> depth;
};

// A layout within an allowance. Group 0 is the resident one.
struct Grouping {
  std::vector<std::int32_t> group_of;  // each item
  std::vector<SizedGroup> sized;
  std::vector<Home> homes;
  std::vector<std::int32_t> tensors;  // how many
  Bytes buffer;
  std::optional<std::int64_t> depth;
  bool staging = true;
  bool arena = false;
};

// None if the items that stay are too many.
std::optional<Grouping> group_items(const Profile& profile, const Layout& layout, const Allowance& allowance);

ComponentPlan component_plan(const Profile& profile, const Grouping& grouping);

struct Estimate {
  double time = 0;  // nanoseconds, of all the component's stages
  double uploaded = 0;

  // Less traffic leaves more to spare on a link that is slower than assumed.
  [[nodiscard]] bool beats(const Estimate& other) const {
    return time < other.time - 1 || (time < other.time + 1 && uploaded < other.uploaded);
  }
};

// Follows the lowering's rule for uploads with three clocks. It leaves out the launch queue and the
// allocators, which the simulator adds for the few plans that get that far. None if the buffer is too small.
std::optional<Estimate> estimate(const Profile& profile, const Grouping& grouping, const Machine& machine);

// Whether the buffer also serves the passes that no sample has.
bool runs_other_passes(const Profile& profile, const Grouping& grouping);

enum class Effort : std::uint8_t { Quick, Thorough };

// The fastest grouping that it finds, the same every time.
std::optional<Grouping> search(const Profile& profile, const Allowance& allowance, const Machine& machine,
                               Effort effort);

}  // namespace offsim::planning
