#include "offsim/compare/rank_test.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace offsim::gate {
namespace {

constexpr std::size_t kMostExactValues = 60;

// Ranks are doubled, so that the mean rank of tied values is whole too.
struct DoubledRanks {
  std::vector<std::size_t> all;
  std::size_t second_count = 0;
  std::size_t second_sum = 0;
};

DoubledRanks rank_together(const std::vector<double>& first, const std::vector<double>& second) {
  std::vector<double> values = first;
  values.insert(values.end(), second.begin(), second.end());
  std::ranges::sort(values);
  const auto rank_of = [&](double value) {
    const auto tied = std::equal_range(values.begin(), values.end(), value);
    return static_cast<std::size_t>((tied.first - values.begin()) + (tied.second - values.begin()) + 1);
  };
  DoubledRanks ranks{.second_count = second.size()};
  for (const double value : values) ranks.all.push_back(rank_of(value));
  for (const double value : second) ranks.second_sum += rank_of(value);
  return ranks;
}

RankTest exact_test(const DoubledRanks& ranks) {
  const std::size_t sums = ranks.all.size() * (ranks.all.size() + 1) + 1;
  // ways[k][sum]: the choices of k ranks with that sum
  std::vector<std::vector<double>> ways(ranks.second_count + 1, std::vector<double>(sums));
  ways[0][0] = 1;
  for (const std::size_t rank : ranks.all) {
    for (std::size_t chosen = ranks.second_count; chosen > 0; --chosen) {
      for (std::size_t sum = rank; sum < sums; ++sum) ways[chosen][sum] += ways[chosen - 1][sum - rank];
    }
  }
  const std::vector<double>& by_sum = ways.back();
  const auto observed = by_sum.begin() + static_cast<std::ptrdiff_t>(ranks.second_sum);
  const double total = std::accumulate(by_sum.begin(), by_sum.end(), 0.0);
  return {.p_larger = std::accumulate(observed, by_sum.end(), 0.0) / total,
          .p_smaller = std::accumulate(by_sum.begin(), observed + 1, 0.0) / total};
}

RankTest approximate_test(const DoubledRanks& ranks) {
  const auto size = static_cast<double>(ranks.all.size());
  const auto drawn = static_cast<double>(ranks.second_count);
  const double mean_rank = size + 1;
  double squares = 0;
  for (const std::size_t rank : ranks.all) squares += std::pow(static_cast<double>(rank) - mean_rank, 2);
  const double variance = drawn * (size - drawn) * squares / (size * (size - 1));
  if (variance == 0) return {};
  const double excess = static_cast<double>(ranks.second_sum) - drawn * mean_rank;
  constexpr double kContinuity = 1;  // half a rank, doubled
  const auto tail = [&](double beyond) {
    return std::erfc((beyond - kContinuity) / std::sqrt(2 * variance)) / 2;
  };
  return {.p_larger = tail(excess), .p_smaller = tail(-excess)};
}

}  // namespace

RankTest rank_test(const std::vector<double>& first, const std::vector<double>& second) {
  if (first.empty() || second.empty()) return {};
  const DoubledRanks ranks = rank_together(first, second);
  return ranks.all.size() <= kMostExactValues ? exact_test(ranks) : approximate_test(ranks);
}

double smallest_p(std::size_t first, std::size_t second) {
  double p = 1;
  for (std::size_t taken = 1; taken <= std::min(first, second); ++taken)
    p *= static_cast<double>(taken) / static_cast<double>(std::max(first, second) + taken);
  return p;
}

}  // namespace offsim::gate
