#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "offsim/profiler/analysis/dependencies.hpp"
#include "offsim/schedules/counts.hpp"
#include "offsim/schedules/program.hpp"

namespace offsim::recorded {

inline constexpr std::string_view kAsRecorded = "as-recorded";

struct WhatIf {
  double compute_scale = 1;  // multiplies the time of kernels, fills and copies within a device
  // Bytes a second. A pageable copy is bound by the host too, so it only ever becomes slower.
  std::optional<double> link_rate;
  bool link_sets_pageable_rate = false;
};

// A run's own operations, for the engine to time anew on a Machine that adds no cost.
struct Reconstruction {
  Workload workload;  // one empty pass, which the program fills
  Program program;    // its notes say what the run leaves open
  Counts counts;
  std::vector<std::int64_t> devices;  // of each of the program's streams
};

Reconstruction reconstruct(const Activity& activity, const Dependencies& dependencies, const WhatIf& what_if);

}  // namespace offsim::recorded
