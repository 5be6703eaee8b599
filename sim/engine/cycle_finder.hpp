#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "offsim/sim/engine/device_work.hpp"

namespace offsim {

// Finds passes of a stage that can only repeat earlier ones: the simulation is in a state that it
// was in before, and the same bodies follow.
class CycleFinder {
 public:
  explicit CycleFinder(const std::vector<Repeat>& repeats);

  [[nodiscard]] const std::vector<BodyId>& bodies() const { return bodies_; }

  [[nodiscard]] std::size_t last_state_length() const {
    return recent_.empty() ? 0 : recent_.back().state.size();
  }

  // Call after each pass. Spaces the checkpoints so that they cost less than the passes between them.
  bool wants_checkpoint(std::size_t passes_done, std::size_t operations);
  std::optional<Cycle> add(std::size_t passes_done, const RunProgress& progress,
                           std::vector<std::int64_t> state);

 private:
  struct Checkpoint {
    std::size_t passes_done = 0;
    RunProgress progress;
    std::vector<std::int64_t> state;
  };

  [[nodiscard]] Cycle cycle_between(const Checkpoint& earlier, const Checkpoint& later) const;

  std::vector<BodyId> bodies_;
  std::deque<Checkpoint> recent_;
  std::optional<Checkpoint> anchor_;  // kept ever longer, which finds a cycle of any length (Brent)
  std::size_t dropped_ = 0;
  std::size_t operations_ = 0;  // since the last checkpoint
};

}  // namespace offsim
