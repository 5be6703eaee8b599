#include "offsim/profiler/analysis/polling.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numbers>
#include <tuple>
#include <utility>

namespace offsim::recorded {
namespace {

// Allocators query events too, to recycle memory, but once or in a short burst.
constexpr std::size_t kFewestQueriesOfLoop = 3;
// Pauses count as waits if at most this share of those that end just after GPU work would do so by chance,
constexpr double kMostChanceShare = 0.2;
// and if chance gives that many at most this often.
constexpr double kMostChance = 1e-3;

bool is_query(std::string_view function) {
  return function.ends_with("EventQuery") || function.ends_with("StreamQuery");
}

// By Chernoff's bound on the tail of a sum of rare events.
bool is_beyond_chance(std::size_t found, double expected) {
  const auto count = static_cast<double>(found);
  return found > 1 && expected <= kMostChanceShare * count &&
         std::pow(std::numbers::e * expected / count, count) <= kMostChance;
}

class PollFinder {
 public:
  PollFinder(const Activity& activity, Table<HostStepId, HostStep>& steps)
      : activity_(activity),
        run_(activity.run()),
        steps_(steps),
        next_place_(activity.operations().size(), CallId(std::numeric_limits<std::int32_t>::max())),
        loop_starts_(steps.size()) {
    for (const OperationId id : activity.operations().ids()) {
      const Operation& operation = activity[id];
      if (operation.previous.valid()) next_place_[operation.previous] = operation.place;
      if (operation.call.valid()) by_end_[run_.streams[operation.stream].process].push_back(id);
    }
    for (auto& process : by_end_) std::ranges::stable_sort(process.second, {}, end_of());
    for (const Sync& sync : run_.syncs) {
      if (sync.kind != SyncKind::Query) continue;
      queried_[activity.outermost(sync.call)] =
          activity.working_stream(sync.event.valid() ? run_.events[sync.event].stream : sync.stream);
    }
  }

  void find() && {
    Table<ThreadId, std::vector<HostStepId>> threads(run_.threads.size());
    for (const HostStepId id : steps_.ids()) threads[call_of(id).thread].push_back(id);
    for (const std::vector<HostStepId>& thread : threads) {
      read_loops(thread);
      if (run_.is_simulated()) continue;  // it shows every wait
      // Each window is tried, since the wider one is met by chance too often where kernels are short.
      for (const Nanoseconds window : {kLongestLatency, kLongestQueuedGap}) read_pauses(thread, window);
    }
    drop_steps_inside_loops();
  }

 private:
  struct EndOf {
    const Activity* activity;
    Nanoseconds operator()(OperationId id) const { return (*activity)[id].end; }
  };

  [[nodiscard]] EndOf end_of() const { return {&activity_}; }
  [[nodiscard]] const Call& call_of(HostStepId id) const { return run_.calls[steps_[id].call]; }
  [[nodiscard]] bool empties_stream(OperationId id, HostStepId before) const {
    return next_place_[id] >= steps_[before].call;
  }

  // The work issued up to a step that ended in (from, to], in order of end.
  std::vector<OperationId> ended_between(HostStepId issued_by, Nanoseconds from, Nanoseconds to) {
    const std::vector<OperationId>& all = by_end_[run_.threads[call_of(issued_by).thread].process];
    std::vector<OperationId> ended;
    for (auto id = std::ranges::upper_bound(all, from, {}, end_of());
         id != all.end() && activity_[*id].end <= to; ++id) {
      if (activity_[*id].call <= steps_[issued_by].call) ended.push_back(*id);
    }
    return ended;
  }

  void set_poll(HostStepId id, HostStepId since, OperationId awaited, bool has_calls) {
    const Nanoseconds seen = std::min(activity_[awaited].end, call_of(id).end);
    steps_[id].poll = {awaited, seen - call_of(since).end, has_calls};
    steps_[id].follows = since;
    steps_[id].gap = call_of(id).start - seen;
  }

  void read_loops(const std::vector<HostStepId>& thread) {
    std::vector<HostStepId> queries;
    for (const HostStepId id : thread) {
      if (steps_[id].first == steps_[id].end && is_query(activity_.name_of(steps_[id].call))) {
        queries.push_back(id);
      } else {
        read_loop(std::exchange(queries, {}));
      }
    }
    read_loop(queries);
  }

  // The work ended after the last query that failed. Of several, it is in the stream that the last query
  // names, or else it left its stream empty.
  void read_loop(const std::vector<HostStepId>& queries) {
    if (queries.size() < kFewestQueriesOfLoop) return;
    const HostStepId first = queries.front(), last = queries.back();
    if (call_of(last).end - call_of(first).start < kShortestSleep) return;
    const Nanoseconds from = std::max(call_of(first).end, call_of(queries.end()[-2]).start - kLongestLatency);
    const auto ended = ended_between(first, from, call_of(last).end + kLongestQueuedGap);
    if (ended.empty()) return;
    const StreamId named = queried_[steps_[last].call];
    const auto likelihood = [&](OperationId id) {
      const Operation& work = activity_[id];
      return std::tuple(work.stream == named, empties_stream(id, last), work.end <= call_of(last).end,
                        work.end);
    };
    set_poll(last, first, std::ranges::max(ended, {}, likelihood), true);
    for (std::size_t inside = 1; inside + 1 < queries.size(); ++inside) loop_starts_[queries[inside]] = first;
  }

  // A host that spins on mapped memory, or whose queries were not traced, goes on within `window` of an end.
  void read_pauses(const std::vector<HostStepId>& thread, Nanoseconds window) {
    std::vector<std::pair<HostStepId, OperationId>> prompt;
    double by_chance = 0;
    for (const HostStepId id : thread) {
      const HostStep& step = steps_[id];
      const bool is_read = step.poll.awaited.valid() || loop_starts_[id].valid();
      if (is_read || !step.follows.valid() || step.gap < kShortestSleep) continue;
      std::vector<OperationId> ended =
          ended_between(step.follows, call_of(step.follows).end, call_of(id).start);
      const auto is_last = [&](OperationId work) { return empties_stream(work, id); };
      if (std::ranges::any_of(ended, is_last)) std::erase_if(ended, std::not_fn(is_last));
      const double chance = static_cast<double>(ended.size()) * window.real() / step.gap.real();
      if (ended.empty() || chance > kMostChanceShare) continue;
      by_chance += chance;
      if (call_of(id).start - activity_[ended.back()].end <= window) prompt.emplace_back(id, ended.back());
    }
    if (!is_beyond_chance(prompt.size(), by_chance)) return;
    for (const auto& [id, awaited] : prompt) set_poll(id, steps_[id].follows, awaited, false);
  }

  void drop_steps_inside_loops() {
    Table<HostStepId, HostStep> kept;
    Table<HostStepId, HostStepId> renumbered(steps_.size());
    for (const HostStepId id : steps_.ids()) {
      if (loop_starts_[id].valid()) continue;
      HostStep step = steps_[id];
      if (step.follows.valid() && loop_starts_[step.follows].valid()) {  // in another thread
        if (!step.poll.awaited.valid())
          step.gap += call_of(step.follows).end - call_of(loop_starts_[step.follows]).end;
        step.follows = loop_starts_[step.follows];
      }
      if (step.follows.valid()) step.follows = renumbered[step.follows];
      renumbered[id] = kept.add(std::move(step));
    }
    steps_ = std::move(kept);
  }

  const Activity& activity_;
  const Timeline& run_;
  Table<HostStepId, HostStep>& steps_;
  Table<OperationId, CallId> next_place_;                    // of the work after it in its stream
  Table<HostStepId, HostStepId> loop_starts_;                // for each step inside a loop
  std::map<std::int64_t, std::vector<OperationId>> by_end_;  // of each process
  std::map<CallId, StreamId> queried_;
};

}  // namespace

void find_polling(const Activity& activity, Table<HostStepId, HostStep>& steps) {
  PollFinder(activity, steps).find();
}

}  // namespace offsim::recorded
