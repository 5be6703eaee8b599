#include "offsim/profiler/analysis/host_steps.hpp"

#include <algorithm>
#include <set>

#include "offsim/profiler/analysis/polling.hpp"

namespace offsim::recorded {
namespace {

// Threads take turns if they issue to the same stream, as a training loop and autograd do.
Table<ThreadId, std::set<ThreadId>> find_partners(const Activity& activity) {
  const Timeline& run = activity.run();
  Table<StreamId, std::set<ThreadId>> users(run.streams.size());
  for (const Operation& operation : activity.operations()) {
    if (operation.call.valid()) users[operation.stream].insert(run.calls[operation.call].thread);
  }
  Table<ThreadId, std::set<ThreadId>> partners(run.threads.size());
  for (const std::set<ThreadId>& threads : users) {
    for (const ThreadId thread : threads) partners[thread].insert(threads.begin(), threads.end());
  }
  return partners;
}

}  // namespace

Table<HostStepId, HostStep> list_host_steps(const Activity& activity, Nanoseconds origin) {
  const Timeline& run = activity.run();
  const auto partners = find_partners(activity);
  const auto& operations = activity.operations();
  Table<HostStepId, HostStep> steps;
  Table<ThreadId, HostStepId> latest(run.threads.size());
  const auto end_of = [&](HostStepId step) {
    return step.valid() ? run.calls[steps[step].call].end : origin;
  };

  for (const CallId id : run.calls.ids()) {
    const Call& call = run.calls[id];
    if (activity.outermost(id) != id || partners[call.thread].empty()) continue;
    HostStepId follows = latest[call.thread];
    if (call.start - end_of(follows) >= kShortestSleep) {
      for (const ThreadId partner : partners[call.thread]) {
        const Nanoseconds end = end_of(latest[partner]);
        if (end > end_of(follows) && end <= call.start) follows = latest[partner];
      }
    }
    const auto first = std::ranges::lower_bound(operations, id, {}, &Operation::place);
    const auto end = std::ranges::upper_bound(operations, id, {}, &Operation::place);
    latest[call.thread] = steps.add({.call = id,
                                     .follows = follows,
                                     .gap = call.start - end_of(follows),
                                     .lead = call.end - call.start,
                                     .first = OperationId(first - operations.begin()),
                                     .end = OperationId(end - operations.begin())});
  }
  find_polling(activity, steps);
  return steps;
}

}  // namespace offsim::recorded
