#include "offsim/compare/measured_times.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "offsim/compare/rank_test.hpp"

namespace offsim::gate {
namespace {

constexpr double kFactorBeyondDoubt = 2;
// Noise may move the logarithm of a median by this many spreads, and by what few samples cannot show: this
// much, divided by their number less two. tests/benchmarks/compare_rates.cpp measures the false alarms.
constexpr double kSpreadsOfNoise = 4;
constexpr double kUnseenNoise = 0.2;
// Fewer times do not show what noise is usual, and rarely raise a false alarm.
constexpr std::size_t kFewestTimesToSurvey = 10;
constexpr std::size_t kMostSamplesSurveyed = 10;  // of one time, which must not outweigh the others
// The median distance between two normal samples, in standard deviations: 0.6745 times the root of 2.
constexpr double kMedianDistance = 0.954;

std::size_t count_runs(const Metric& metric) {
  return metric.aggregate ? metric.aggregate->runs : metric.samples.size();
}

// Of the logarithms from their median. The middle one of an odd number is the median, and shows nothing.
std::vector<double> distances_from_median(const Metric& metric) {
  if (metric.aggregate) return std::vector<double>(metric.aggregate->runs, metric.aggregate->variation);
  const double middle = median(metric.samples);
  std::vector<double> distances;
  for (const double sample : metric.samples)
    distances.push_back(sample == middle ? 0 : std::abs(std::log(sample / middle)));
  if (distances.size() % 2 == 1) distances.erase(std::ranges::min_element(distances));
  return distances;
}

// The upper quartile of the distances, so that one stray sample does not hide a shift. Single samples have 0.
double spread_of(const Metric& before, const Metric& after) {
  std::vector<double> distances = distances_from_median(before);
  std::ranges::copy(distances_from_median(after), std::back_inserter(distances));
  if (distances.empty()) return 0;
  std::ranges::sort(distances);
  return distances[(3 * distances.size() - 1) / 4];
}

bool exceeds_noise(const Metric& before, const Metric& after, double factor) {
  const auto freedom = static_cast<double>(count_runs(before) + count_runs(after) - 2);
  return freedom > 0 &&
         std::log(factor) > kSpreadsOfNoise * spread_of(before, after) + kUnseenNoise / freedom;
}

// Among many noisy times, some have samples that lie close together, and apart from the other side's, by
// chance. Whether the shift is more than the usual noise would give to any of them.
bool stands_out(const Metric& before, const Metric& after, double factor, const Limits& limits,
                const MeasuredTimes& all) {
  if (all.usual_noise <= limits.measured_tolerance) return true;
  const auto variance_of_median = [](const Metric& metric) {
    const auto runs = static_cast<double>(count_runs(metric));
    return (runs > 2 ? std::numbers::pi / 2 : 1) / runs;
  };
  const double error = all.usual_noise * std::sqrt(variance_of_median(before) + variance_of_median(after));
  const double p = std::erfc(std::log(factor) / error / std::numbers::sqrt2) / 2;
  return p * static_cast<double>(all.count) <= limits.significance;
}

std::vector<double> scaled_samples(std::vector<double> samples, double factor) {
  for (double& sample : samples) sample *= factor;
  return samples;
}

// Two one-sided tests: the new times are below the old ones plus the tolerance, and above them less it.
bool shown_within_tolerance(const std::vector<double>& before, const std::vector<double>& after,
                            const Limits& limits) {
  const double margin = 1 + limits.measured_tolerance;
  const double level = limits.significance * (1 + kRoundingSlack);
  return rank_test(scaled_samples(before, margin), after).p_smaller <= level &&
         rank_test(scaled_samples(before, 1 / margin), after).p_larger <= level;
}

}  // namespace

MeasuredTimes survey_times(const std::vector<const Metric*>& before,
                           const std::vector<const Metric*>& after) {
  std::vector<double> distances;
  for (const auto* side : {&before, &after}) {
    for (const Metric* metric : *side) {
      const std::vector<double>& samples = metric->samples;
      for (std::size_t at = 1; at < std::min(samples.size(), kMostSamplesSurveyed); ++at) {
        if (const double distance = std::abs(std::log(samples[at] / samples[at - 1]));
            std::isfinite(distance))
          distances.push_back(distance);
      }
    }
  }
  const bool is_known = after.size() >= kFewestTimesToSurvey && distances.size() >= 2 * kFewestTimesToSurvey;
  return {after.size(), is_known ? median(std::move(distances)) / kMedianDistance : 0};
}

Finding judge_measured(const Metric& before, const Metric& after, const Limits& limits,
                       const MeasuredTimes& all) {
  const double was = median(before.samples), is = median(after.samples);
  const RankTest test = rank_test(before.samples, after.samples);
  const double p = std::min(1.0, 2 * (is > was ? test.p_larger : test.p_smaller));
  Finding finding{.metric = after.name,
                  .unit = after.unit,
                  .before = was,
                  .after = is,
                  .p_value = p,
                  .samples_before = before.samples,
                  .samples_after = after.samples};
  const std::string counts = fmt::format("{} and {} samples", count_runs(before), count_runs(after));
  const std::string ranked = fmt::format("p = {:.2g} from {}", p, counts);
  const auto conclude = [&](Verdict verdict, const std::string& detail) {
    finding.verdict = verdict;
    finding.detail = detail;
    return finding;
  };
  if (before.samples == after.samples) return conclude(Verdict::Unchanged, ranked);

  const Verdict direction = direction_of(was, is, limits.measured_tolerance);
  const bool has_moved = direction != Verdict::Unchanged;
  const bool has_doubled = has_moved && std::max(was, is) >= kFactorBeyondDoubt * std::min(was, is);
  if (const std::string_view doubt = after.doubt.empty() ? before.doubt : after.doubt; !doubt.empty()) {
    if (has_doubled && is > was)
      return conclude(direction, fmt::format("at least twice as slow, though {}", doubt));
    return conclude(Verdict::Inconclusive, std::string(doubt));
  }

  const double least_p = 2 * smallest_p(before.samples.size(), after.samples.size());
  const bool can_rank = least_p <= limits.significance;
  const double factor = std::max(was, is) / std::min(was, is);
  const bool is_unusual = stands_out(before, after, factor, limits, all);
  // The tests share the significance, but samples that do not overlap count: otherwise a long list of
  // benchmarks would hide a small shift in any of them.
  const double level =
      std::max(limits.significance / static_cast<double>(all.count), is_unusual ? least_p : 0);
  if (has_moved && can_rank && p <= level * (1 + kRoundingSlack)) return conclude(direction, ranked);
  if (has_doubled)
    return conclude(direction,
                    fmt::format("at least twice as {}, in {}", is > was ? "slow" : "fast", counts));
  if (has_moved && (is_unusual || can_rank) && exceeds_noise(before, after, factor))
    return conclude(direction, "too large for the noise of " + counts);
  const bool is_steady = !has_moved && spread_of(before, after) <= limits.measured_tolerance;
  if (is_steady || shown_within_tolerance(before.samples, after.samples, limits))
    return conclude(Verdict::Unchanged, ranked);
  if (before.aggregate || after.aggregate)
    return conclude(Verdict::Inconclusive, "aggregates cannot be ranked; report every repetition");
  return conclude(Verdict::Inconclusive, ranked + (can_rank ? ": too noisy to tell; take more"
                                                            : ": too few to tell; take 5 or more of each"));
}

}  // namespace offsim::gate
