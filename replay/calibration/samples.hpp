#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "offsim/core/statistics.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim {

template <class Function>
double seconds_taken(Function function) {
  const auto start = std::chrono::steady_clock::now();
  function();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// A measured Figure's range leaves out this share of the samples at each end.
inline constexpr double kTailShare = 0.1;

// The median of times, and their range.
Figure measured_cost(const std::vector<double>& seconds, std::string source);

}  // namespace offsim
