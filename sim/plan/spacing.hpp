#pragma once

#include "offsim/sim/plan/homes.hpp"

namespace offsim::planning {

// A recipe for a layout whose streamed items are spread evenly over the time of a pass.
struct Spacing {
  Bytes buffer;
  Bytes staying;   // at most
  Bytes smallest;  // items from this size to `largest` are streamed first
  Bytes largest;
  Bytes group;                 // neighbours move together up to this size
  bool keep_for_pass = false;  // the items that a pass reads again
  bool by_frequency = true;    // items that are read less often are streamed first
  std::optional<std::int64_t> depth;
  Staging staging;
};

Layout space_evenly(const Profile& profile, const Allowance& allowance, const Spacing& spacing);

}  // namespace offsim::planning
