#include "offsim/profiler/analysis/step_times.hpp"

#include <algorithm>
#include <map>

#include "offsim/profiler/analysis/activity.hpp"

namespace offsim::recorded {
namespace {

// For each moment at which a process issued work: when all that it had issued by then was done.
using DoneTimes = std::map<Nanoseconds, Nanoseconds>;

std::map<std::int64_t, DoneTimes> done_times_of_processes(const Timeline& run) {
  std::map<std::int64_t, DoneTimes> processes;
  if (!run.has_gpu_work()) return processes;
  const Activity activity(run);
  for (const Operation& operation : activity.operations()) {
    const Nanoseconds issued = operation.place.valid() ? run.calls[operation.place].start : operation.start;
    Nanoseconds& done = processes[run.streams[operation.stream].process][issued];
    done = std::max(done, operation.end);
  }
  for (auto& process : processes) {
    Nanoseconds latest;
    for (auto& issue : process.second) issue.second = latest = std::max(latest, issue.second);
  }
  return processes;
}

Nanoseconds caught_up_with(const DoneTimes& done, Nanoseconds host_time) {
  const auto later = done.lower_bound(host_time);
  return later == done.begin() ? host_time : std::max(host_time, std::prev(later)->second);
}

// On a simulated host that takes no time, a call at the end of a step may belong to it or to any later one.
bool has_call_in_no_clear_step(const Timeline& run, const std::vector<StepTime>& steps) {
  return run.is_simulated() && std::ranges::any_of(steps, [&](const StepTime& step) {
           const auto calls =
               std::ranges::equal_range(run.calls, run.ranges[step.range].end, {}, &Call::start);
           return std::ranges::any_of(calls, [](const Call& call) { return call.start == call.end; });
         });
}

}  // namespace

std::vector<StepTime> time_steps(const Timeline& run) {
  std::vector<StepTime> steps;
  for (const RangeId id : run.ranges.ids()) {
    if (run.ranges[id].role == RangeRole::Step) steps.push_back({id});
  }
  if (steps.empty() || has_call_in_no_clear_step(run, steps)) return {};
  std::map<std::int64_t, DoneTimes> processes = done_times_of_processes(run);
  for (StepTime& step : steps) {
    const Range& range = run.ranges[step.range];
    const DoneTimes& done = processes[run.threads[range.thread].process];
    step.time = caught_up_with(done, range.end) - caught_up_with(done, range.start);
  }
  return steps;
}

}  // namespace offsim::recorded
