#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "offsim/core/units.hpp"

namespace offsim {

// Visits all that decides the rest of a simulation, to describe it or to move it into the future.
// Each part of the engine shows its state to this in a `walk` method, and must leave nothing out.
// Times before the floor can no longer hold anything up, so they all look alike and never move.
class StateWalk {
 public:
  static StateWalk describing(Nanoseconds floor, std::size_t expected_length) {
    StateWalk walk(floor, {}, true);
    walk.description_.reserve(expected_length);
    return walk;
  }
  static StateWalk shifting(Nanoseconds floor, Nanoseconds by) { return {floor, by, false}; }

  [[nodiscard]] bool is_past(Nanoseconds time) const { return time < floor_; }

  [[gnu::always_inline]] void value(std::int64_t number) {
    if (describing_) description_.push_back(number);
  }
  void time(Nanoseconds& moment) {
    value(std::max<std::int64_t>((moment - floor_).count(), -1));
    if (!is_past(moment)) moment += shift_;
  }
  // Ends a list whose length varies.
  void end_list() { value(-2); }

  std::vector<std::int64_t> take_description() { return std::move(description_); }

 private:
  StateWalk(Nanoseconds floor, Nanoseconds shift, bool describing)
      : floor_(floor), shift_(shift), describing_(describing) {}

  Nanoseconds floor_;
  Nanoseconds shift_;
  bool describing_;
  std::vector<std::int64_t> description_;
};

}  // namespace offsim
