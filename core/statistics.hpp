#pragma once

#include <optional>
#include <utility>
#include <vector>

namespace offsim {

// Interpolates between neighbours. `values` is not empty.
double quantile(std::vector<double> values, double share);
inline double median(std::vector<double> values) { return quantile(std::move(values), 0.5); }

// For each point of two costs, whether no other is as good in both and better in one. Of equal points only
// the first is, and an absent one never.
std::vector<bool> on_frontier(const std::vector<std::optional<std::pair<double, double>>>& points);

}  // namespace offsim
