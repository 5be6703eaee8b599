#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "offsim/schedules/program.hpp"

namespace offsim {

struct NumberedPass {
  std::size_t stage = 0;
  BodyId body;
  std::int64_t number = 0;  // from 1, over the whole run
};

// The run's passes, without the turns of a cycle that can show no new hazard.
std::vector<NumberedPass> passes_to_check(const Program& program);

}  // namespace offsim
