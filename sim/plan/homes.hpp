#pragma once

#include "offsim/sim/plan/layout.hpp"

// Which groups wait in pinned memory, which in pageable memory and which on disk.
namespace offsim::planning {

// Sets the grouping's homes and its ring.
void choose_homes(const Layout& layout, const Allowance& allowance, Grouping& grouping);

// A recipe for the reader's work. Small groups need a small ring, which leaves more memory for pinned ones.
struct Staging {
  std::optional<Bytes> largest;  // larger groups are pinned first
  std::int64_t ring_groups = 2;  // the ring holds this many of the largest that pass through it
};

// Sets the layout's ring and its items' homes, so that the reader's work is even over the time of a pass.
void spread_homes(const Profile& profile, const Allowance& allowance, const Staging& staging, Layout& layout);

}  // namespace offsim::planning
