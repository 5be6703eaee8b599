#include "offsim/replay/timed_runs.hpp"

#include <algorithm>

namespace offsim {
namespace {

double interference_share(const RunResult& run) {
  return run.interference.value_or(Nanoseconds()).real() / std::max(1.0, run.total.real());
}

}  // namespace

TimedRuns time_undisturbed(int wanted, const std::function<RunResult()>& run) {
  TimedRuns runs;
  int quiet = 0;
  for (int disturbed = 0; quiet < wanted && disturbed <= kRetriesPerRun * wanted;) {
    runs.kept.push_back(run());
    ++(interference_share(runs.kept.back()) > kMostInterference ? disturbed : quiet);
    if (std::ssize(runs.kept) <= wanted) continue;
    runs.kept.erase(std::ranges::max_element(runs.kept, {}, interference_share));
    ++runs.discarded;
  }
  const RunResult& worst = *std::ranges::max_element(runs.kept, {}, interference_share);
  if (worst.interference) runs.interference = interference_share(worst);
  std::ranges::sort(runs.kept, {}, &RunResult::total);
  return runs;
}

}  // namespace offsim
