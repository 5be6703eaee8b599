// Gives the tests of `compare` real reports of Google Benchmark, with times that they know: a repetition
// takes 1.00, 1.01 or 1.02 times its argument in microseconds. SLOWDOWN multiplies those of `loop`, and FAIL
// fails it.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <vector>

namespace {

void take_known_time(benchmark::State& state, double factor) {
  static int repetition = 0;
  const double seconds = 1e-6 * static_cast<double>(state.range(0)) * (1 + 0.01 * (repetition++ % 3));
  while (state.KeepRunning()) state.SetIterationTime(factor * seconds);
  state.SetComplexityN(state.range(0));
}

void loop(benchmark::State& state) {
  if (std::getenv("FAIL") != nullptr) state.SkipWithError("no device");
  const char* slowdown = std::getenv("SLOWDOWN");
  take_known_time(state, slowdown != nullptr ? std::strtod(slowdown, nullptr) : 1);
}

void steady(benchmark::State& state) {
  take_known_time(state, 1);
  state.counters["ratio"] = std::numeric_limits<double>::infinity();
}

double longest(const std::vector<double>& times) { return std::ranges::max(times); }

BENCHMARK(loop)->Arg(100)->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);
BENCHMARK(steady)->Arg(10)->Arg(80)->Iterations(1)->UseManualTime()->Complexity(benchmark::oN);
BENCHMARK(steady)->Name("loop")->Arg(100)->Iterations(1)->UseManualTime()->ComputeStatistics("max", longest);

}  // namespace

BENCHMARK_MAIN();
