#pragma once

#include <vector>

#include "offsim/core/statistics.hpp"

namespace offsim::gate {

// The Mann-Whitney test. Each p is the chance of ranks at least this extreme if both samples had one source.
struct RankTest {
  double p_larger = 1;  // against the second sample being larger
  double p_smaller = 1;
};

// Exact, ties included, up to 60 values in all. Beyond that it uses the normal approximation.
RankTest rank_test(const std::vector<double>& first, const std::vector<double>& second);

// The one-sided p of two samples that do not overlap: the smallest that their sizes allow.
double smallest_p(std::size_t first, std::size_t second);

}  // namespace offsim::gate
