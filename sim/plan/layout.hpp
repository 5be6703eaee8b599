#pragma once

#include <optional>
#include <vector>

#include "offsim/sim/plan/profile.hpp"
#include "offsim/sim/plan/supply.hpp"

namespace offsim::planning {

// What one component may take.
struct Allowance {
  Bytes device;               // for its items and its buffer
  Bytes lasting;              // how much of that it may also hold during other stages
  HostRoom host;              // for its groups, and for the reader's ring if there is none yet
  std::optional<Bytes> ring;  // one that another component has paid for
  bool arena = false;
  bool cached = false;  // the page cache holds what it reads from files
  bool turns = false;   // items may take turns being resident

  [[nodiscard]] bool spills() const { return host.ram || host.pinned; }
};

struct Choice {
  Keep keep = Keep::Use;    // Run stands for Stage too: the allowance decides
  bool joins = false;       // moves in one copy with the last item before it that is kept alike
  Home home = Home::Disk;   // its group gets this one, or a better one if there is room left
  std::uint32_t stays = 0;  // as WeightGroup::stays
};

// What the search varies.
struct Layout {
  std::vector<Choice> items;
  std::optional<Bytes> buffer;  // at most; none: all that the allowance leaves
  std::optional<std::int64_t> depth;
  std::optional<Bytes> ring;  // for Plan::read_ahead; none: twice the largest group
  std::int32_t period = 1;
};

// A layout within an allowance. Group 0 is the resident one.
struct Grouping {
  std::vector<std::int32_t> group_of;  // each item
  std::vector<SizedGroup> sized;
  std::vector<Home> homes;
  std::vector<std::int32_t> tensors;  // how many
  std::vector<std::size_t> first_items;
  Bytes buffer;
  std::optional<std::int64_t> depth;
  Bytes ring;
  std::int32_t period = 1;
  bool arena = false;
  bool cached = false;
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
