#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "offsim/core/units.hpp"

// Even choices from a list.
namespace offsim::planning {

// Which of the sizes fill `room`, spread evenly over the list. Tiny ones go first: left out, they would cost
// a hook and save nothing.
std::vector<bool> spread_into(const std::vector<Bytes>& sizes, Bytes room);

// Something that a pass may or may not move.
struct Piece {
  double position = 0;  // the share of the pass that is over when it is needed
  Bytes bytes;
  bool moves = false;
  bool is_optional = false;
};

// Moves at least `wanted` bytes of the optional pieces, so that all that moves is spread evenly over the time
// of a pass. A buffer of `depth` bytes absorbs what is uneven.
void spread_over_time(std::span<Piece> pieces, Bytes wanted, Bytes depth);

}  // namespace offsim::planning
