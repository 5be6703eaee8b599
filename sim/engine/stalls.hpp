#pragma once

#include <string>
#include <vector>

#include "offsim/core/timeline_builder.hpp"

namespace offsim {

// A time in which no kernel runs. Its name is a part of TimeSplit and what was going on, as
// "exposed upload: blocks.3.weight" or "host overhead: cudaMalloc".
struct Stall {
  std::string name;
  Nanoseconds start, end;
};

std::vector<Stall> find_stalls(const std::vector<Span>& spans);

// Adds the track "stalls".
void add_stalls(TimelineBuilder& builder);

}  // namespace offsim
