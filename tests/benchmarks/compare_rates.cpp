// How often `compare` reports a regression in measured times: on unchanged work, and where one of the times
// is longer.

#include <benchmark/benchmark.h>

#include <chrono>
#include <cstdint>
#include <ctime>
#include <random>

#include "offsim/compare/compare.hpp"

namespace offsim::gate {
namespace {

// `sample` gives one time of work that is longer by the given factor. A comparison has `times` of them.
template <class Sample>
void count_verdicts(benchmark::State& state, std::size_t times, const Sample& sample) {
  const auto measure = [&](double factor) {
    Metric metric{.rule = Rule::Measured};
    for (std::int64_t count = 0; count < state.range(0); ++count) metric.samples.push_back(sample(factor));
    return metric;
  };
  const auto judge = [&](double factor) {
    const Metric before = measure(1);
    return judge_metric(before, measure(factor), {}, times);
  };
  const auto tally = [&](const char* name, bool happened) {
    state.counters[name] =
        benchmark::Counter(state.counters[name] + (happened ? 100 : 0), benchmark::Counter::kAvgIterations);
  };
  while (state.KeepRunning()) {
    Comparison unchanged;
    while (unchanged.findings.size() < times) unchanged.findings.push_back(judge(1));
    tally("false_alarm_pct", unchanged.verdict() == Verdict::Regression);
    tally("unjudged_pct", !unchanged.has_judged());
    const Verdict slower = judge(1.1).verdict;
    tally("found_1.1x_pct", slower == Verdict::Regression);
    tally("called_1.1x_unchanged_pct", slower == Verdict::Unchanged);
    tally("found_1.5x_pct", judge(1.5).verdict == Verdict::Regression);
    tally("found_3x_pct", judge(3).verdict == Verdict::Regression);
  }
}

void drawn_times(benchmark::State& state) {
  std::mt19937_64 random(state.range(0) * state.range(1));
  std::lognormal_distribution<double> noise(0, static_cast<double>(state.range(1)) / 100);
  count_verdicts(state, state.range(2), [&](double factor) { return factor * noise(random); });
}

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

template <double (*now)()>
void real_times(benchmark::State& state) {
  constexpr double kDraws = 200'000;  // about a millisecond
  std::minstd_rand random(state.range(0));
  count_verdicts(state, 1, [&](double factor) {
    const double start = now();
    for (auto left = static_cast<std::int64_t>(factor * kDraws); left > 0; --left)
      benchmark::DoNotOptimize(random());
    return now() - start;
  });
}

BENCHMARK(drawn_times)
    ->ArgNames({"samples", "noise_pct", "times"})
    ->ArgsProduct({{1, 2, 3, 5, 10}, {1, 3, 10}, {1, 20, 100}})
    ->ArgsProduct({{20}, {1, 3, 10}, {1}})
    ->Iterations(1000);
BENCHMARK(real_times<wall_seconds>)->ArgName("samples")->ArgsProduct({{1, 2, 3, 5, 10}})->Iterations(100);
BENCHMARK(real_times<cpu_seconds>)->ArgName("samples")->ArgsProduct({{1, 2, 3, 5, 10}})->Iterations(100);

}  // namespace
}  // namespace offsim::gate

BENCHMARK_MAIN();
