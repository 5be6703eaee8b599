#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/workload.hpp"

namespace offsim {

// Each layer has its megabytes and its milliseconds.
Workload table_of(const std::vector<std::pair<std::int64_t, double>>& layers, int steps);

// A random table, and machines that are short of device memory, RAM and pinned memory. Each has more of one
// of them than the one before.
struct RaisedLimits {
  Workload workload;
  std::vector<Machine> machines;
};

RaisedLimits draw_raised_limits(std::uint32_t seed, std::int64_t most_layers);

}  // namespace offsim
