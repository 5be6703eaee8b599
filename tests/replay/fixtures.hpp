#pragma once

#include <string>

#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/workload.hpp"

namespace offsim {

// A layer table of `count` equal blocks, run `steps` times.
Workload equal_blocks(int count, const std::string& bytes, double compute_ms, int steps = 2);

// For five such blocks, none of which is pinned.
std::string plan_with_reader(int ring_bytes);

}  // namespace offsim
