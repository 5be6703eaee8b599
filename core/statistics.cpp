#include "offsim/core/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace offsim {

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double position = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  const double part = position - std::floor(position);
  return part == 0 ? values[below] : std::lerp(values[below], values[below + 1], part);
}

std::vector<bool> on_frontier(const std::vector<std::optional<std::pair<double, double>>>& points) {
  std::vector<std::size_t> order(points.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t index) { return points[index]; });
  std::vector<bool> marks(points.size());
  double least = std::numeric_limits<double>::infinity();
  for (const std::size_t index : order) {
    marks[index] = points[index] && points[index]->second < least;
    if (marks[index]) least = points[index]->second;
  }
  return marks;
}

}  // namespace offsim
