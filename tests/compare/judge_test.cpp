#include <bit>
#include <cmath>
#include <random>

#include "offsim/compare/compare.hpp"
#include "offsim/compare/rank_test.hpp"
#include "support/catch.hpp"

namespace offsim::gate {
namespace {

using Samples = std::vector<double>;

// The Mann-Whitney statistic from its definition: the pairs in which the second is larger, ties as halves.
double pairs_won(const Samples& first, const Samples& second) {
  double won = 0;
  for (const double one : first) {
    for (const double other : second) won += other > one ? 1 : other == one ? 0.5 : 0;
  }
  return won;
}

RankTest by_every_split(const Samples& first, const Samples& second) {
  Samples all = first;
  all.insert(all.end(), second.begin(), second.end());
  double splits = 0, larger = 0, smaller = 0;
  for (unsigned mask = 0; mask < 1U << all.size(); ++mask) {
    if (std::popcount(mask) != std::ssize(second)) continue;
    Samples one, other;
    for (std::size_t index = 0; index < all.size(); ++index)
      ((mask >> index & 1) != 0 ? other : one).push_back(all[index]);
    ++splits;
    larger += pairs_won(one, other) >= pairs_won(first, second) ? 1 : 0;
    smaller += pairs_won(one, other) <= pairs_won(first, second) ? 1 : 0;
  }
  return {larger / splits, smaller / splits};
}

Samples evenly(std::size_t count, double from, double step) {
  Samples samples;
  while (samples.size() < count) samples.push_back(from + step * static_cast<double>(samples.size()));
  return samples;
}

Verdict measured(const Samples& before, const Samples& after, std::size_t tests = 1) {
  return judge_metric({.rule = Rule::Measured, .samples = before}, {.rule = Rule::Measured, .samples = after},
                      {}, {tests})
      .verdict;
}

}  // namespace

TEST_CASE("the rank test agrees with trying every split, ties included") {
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    Samples first(1 + random() % 5), second(1 + random() % 6);
    for (Samples* samples : {&first, &second}) {
      for (double& value : *samples) value = static_cast<double>(random() % 6);
    }
    CAPTURE(first, second);
    CHECK(std::abs(rank_test(first, second).p_larger - by_every_split(first, second).p_larger) < 1e-12);
    CHECK(std::abs(rank_test(first, second).p_smaller - by_every_split(first, second).p_smaller) < 1e-12);
  }
  CHECK(std::abs(smallest_p(5, 5) - 1.0 / 252) < 1e-15);
}

TEST_CASE("the rank test of large samples follows the textbook's normal approximation") {
  const Samples first = evenly(40, 0, 1), second = evenly(50, 1.5, 1);
  const double z = (pairs_won(first, second) - 40 * 50 / 2.0 - 0.5) / std::sqrt(40 * 50 * 91 / 12.0);
  CHECK(std::abs(rank_test(first, second).p_larger - std::erfc(z / std::sqrt(2)) / 2) < 1e-12);
  CHECK(rank_test(Samples(40, 1), Samples(40, 1)).p_larger == 1);
}

TEST_CASE("a measured time gets each verdict where it should") {
  const Samples tight = evenly(5, 100, 0.1);
  CHECK(measured(tight, evenly(5, 110, 0.1)) == Verdict::Regression);
  CHECK(measured(tight, evenly(5, 90, 0.1)) == Verdict::Improvement);
  CHECK(measured(tight, evenly(5, 101, 0.1)) == Verdict::Unchanged);  // certain, but small
  CHECK(measured(evenly(5, 80, 10), evenly(5, 91, 10)) == Verdict::Inconclusive);
  CHECK(measured(evenly(5, 80, 10), evenly(5, 81, 10)) == Verdict::Inconclusive);
  CHECK(measured({100}, {100}) == Verdict::Unchanged);
  CHECK(measured({100}, {104}) == Verdict::Unchanged);
  CHECK(measured({97, 100, 103}, {99, 102, 105}) == Verdict::Unchanged);
  CHECK(measured({90, 110}, {90, 112}) == Verdict::Inconclusive);
}

TEST_CASE("twice as slow is a regression, however few or noisy the samples and however many the times") {
  CHECK(measured({100}, {200}, 1000) == Verdict::Regression);
  CHECK(measured({100}, {199}) == Verdict::Inconclusive);
  CHECK(measured({200}, {100}) == Verdict::Improvement);
  CHECK(measured({0}, {1}) == Verdict::Regression);
  CHECK(measured({10, 100, 900}, {20, 200, 800}, 1000) == Verdict::Regression);
}

TEST_CASE("a shift far beyond the spread is a regression, though the ranks cannot show it") {
  CHECK(measured({100, 101}, {120, 121}, 1000) == Verdict::Regression);
  CHECK(measured({100, 101}, {108, 109}) == Verdict::Inconclusive);  // two pairs may be close by chance
  CHECK(measured({100, 115}, {120, 140}) == Verdict::Inconclusive);
  CHECK(measured(evenly(3, 100, 0.1), evenly(3, 110, 0.1), 1000) == Verdict::Regression);
  CHECK(measured(evenly(10, 100, 0.5), {130}) == Verdict::Regression);
  CHECK(measured(evenly(5, 100, 1), {103.5, 130, 131, 132, 133}, 1000) == Verdict::Regression);
  CHECK(measured({100, 100, 100, 150, 150}, {100, 100, 150, 150, 150}) == Verdict::Inconclusive);
  CHECK(measured({0, 100, 100}, {0, 110, 110}) == Verdict::Inconclusive);
}

TEST_CASE("a sample that is not finite is unusable, even on both sides") {
  for (const double bad : {std::nan(""), HUGE_VAL}) {
    CHECK(measured({1, bad, 1}, {1, 1, 1}) == Verdict::Unusable);
    CHECK(measured({bad}, {bad}) == Verdict::Unusable);
  }
}

TEST_CASE("many measured times share the significance, but samples apart always count") {
  const Samples before = evenly(10, 100, 2), overlapping = evenly(10, 109, 2);
  CHECK(measured(before, overlapping, 1) == Verdict::Regression);
  CHECK(measured(before, overlapping, 100) == Verdict::Inconclusive);
  CHECK(measured(evenly(5, 100, 1), evenly(5, 110, 1), 100) == Verdict::Regression);
}

TEST_CASE("among a hundred noisy times, chance rarely raises an alarm and a real slowdown is found") {
  constexpr int kTrials = 20;
  std::mt19937 random(1);
  const auto draw = [&](double median, double noise = 0.1) {
    Metric metric{.rule = Rule::Measured, .samples = Samples(3)};
    for (double& sample : metric.samples) sample = median * std::lognormal_distribution(0.0, noise)(random);
    return metric;
  };
  int alarms = 0;
  MeasuredTimes all;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::deque<Metric> metrics;
    std::vector<const Metric*> before, after;
    while (after.size() < 100) {
      before.push_back(&metrics.emplace_back(draw(1)));
      after.push_back(&metrics.emplace_back(draw(1)));
    }
    all = survey_times(before, after);
    CHECK(std::abs(all.usual_noise - 0.1) < 0.03);
    for (std::size_t at = 0; at < after.size(); ++at)
      alarms += judge_metric(*before[at], *after[at], {}, all).verdict == Verdict::Regression ? 1 : 0;
  }
  CHECK(alarms <= 2);  // the significance allows one comparison in twenty
  CHECK(judge_metric(draw(1, 0.02), draw(1.6, 0.02), {}, all).verdict == Verdict::Regression);
  const Metric steady{.rule = Rule::Measured, .samples = evenly(5, 100, 0.1)};
  CHECK(judge_metric(steady, {.rule = Rule::Measured, .samples = evenly(5, 110, 0.1)}, {}, all).verdict ==
        Verdict::Regression);
}

TEST_CASE("seeded noise of 3% rarely raises an alarm, and rarely hides a slowdown of 10%") {
  int alarms = 0, detections = 0;
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto draw = [&](double mean) {
      Samples samples(10);
      for (double& sample : samples) sample = std::normal_distribution(mean, 0.03 * mean)(random);
      return samples;
    };
    const Samples before = draw(1);
    alarms += measured(before, draw(1)) == Verdict::Regression ? 1 : 0;
    detections += measured(before, draw(1.1)) == Verdict::Regression ? 1 : 0;
  }
  CHECK(alarms <= 4);
  CHECK(detections >= 190);
}

TEST_CASE("a prediction may move by its tolerance, and a count not at all") {
  const auto verdict = [](Rule rule, double before, double after) {
    return judge_metric({.rule = rule, .value = before}, {.rule = rule, .value = after}, {}).verdict;
  };
  CHECK(verdict(Rule::Predicted, 1, 1.02) == Verdict::Unchanged);
  CHECK(verdict(Rule::Predicted, 1, 1.0201) == Verdict::Regression);
  CHECK(verdict(Rule::Predicted, 1, 0.9799) == Verdict::Improvement);
  CHECK(verdict(Rule::Predicted, 0, 1) == Verdict::Regression);
  CHECK(verdict(Rule::Exact, 1e13, 1e13 + 1) == Verdict::Regression);
  CHECK(verdict(Rule::Exact, 0, 0) == Verdict::Unchanged);
}

TEST_CASE("a count that only moves between layers is a change, as is any difference in a noted one") {
  const Metric before{.value = 1, .breakdowns = {{.parts = ByName{{"a", 1}}}}};
  const Finding moved = judge_metric(before, {.value = 1, .breakdowns = {{.parts = ByName{{"b", 1}}}}}, {});
  CHECK(moved.verdict == Verdict::Changed);
  CHECK(moved.detail == "b +1; a -1");
  CHECK(judge_metric(before, before, {}).verdict == Verdict::Unchanged);
  CHECK(judge_metric(before, {.rule = Rule::Noted, .value = 2}, {}).verdict == Verdict::Changed);
}

TEST_CASE("a call that moves or is new is a regression, and one that is gone is not") {
  const std::vector<std::string_view> order{"a", "b", "c"};
  CHECK(judge_call_order(order, order).verdict == Verdict::Unchanged);
  CHECK(judge_call_order(order, {"a", "c", "b"}).detail == "call 2 is c, and was b");
  CHECK(judge_call_order(order, {"a", "c", "b"}).verdict == Verdict::Regression);
  CHECK(judge_call_order(order, {"a", "b", "c", "a"}).verdict == Verdict::Regression);
  CHECK(judge_call_order(order, {"a", "b"}).verdict == Verdict::Improvement);
  CHECK(*judge_call_order(order, {}).layers == std::vector<std::string>{"a"});
}

}  // namespace offsim::gate
