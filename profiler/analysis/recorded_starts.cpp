#include "offsim/profiler/analysis/recorded_starts.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace offsim::recorded {
namespace {

// Queued work leaves its stream idle for a few microseconds at a time, or for little of its time.
constexpr Nanoseconds kUsualQueuedGap{5'000};
constexpr double kIdleShareOfBacklog = 0.05;

void count_as_fixed(const Operation& operation, Unknowns& unknowns) {
  ++unknowns.fixed;
  unknowns.fixed_time += operation.duration();
}

// Behind a backlog, what was issued before the first operation started runs back to back. If the GPU's
// clock is merely ahead of the host's, it keeps the host's spacing.
bool starts_behind_backlog(const Activity& activity, const Operation& first) {
  const Timeline& run = activity.run();
  if (!first.call.valid() || first.start - run.calls[first.call].end <= kLongestLatency) return false;
  std::int64_t queued = 0;
  Nanoseconds idle;
  Nanoseconds end = first.end;
  for (const Operation& operation : activity.operations()) {
    if (operation.stream != first.stream || !operation.previous.valid() || !operation.call.valid()) continue;
    if (run.calls[operation.call].end >= first.start) break;
    ++queued;
    idle += std::max(Nanoseconds(), operation.start - end);
    end = std::max(end, operation.end);
  }
  return queued > 0 && (idle <= kUsualQueuedGap * queued ||
                        idle.real() <= kIdleShareOfBacklog * (end - first.start).real());
}

// `copies` are those of one GPU and direction, in order of start.
void order_copies_on_link(const Activity& activity, const std::vector<OperationId>& copies,
                          Dependencies& dependencies) {
  std::vector<std::pair<OperationId, OperationId>> turns;
  OperationId last, last_large;
  for (const OperationId id : copies) {
    const Operation& copy = activity[id];
    const OperationId before = std::exchange(last, id);
    const OperationId large_before = copy.bytes >= kLargeCopy ? std::exchange(last_large, id) : OperationId();
    if (large_before.valid()) {
      if (copy.start + kLongestQueuedGap < activity[large_before].end) return;
      turns.emplace_back(large_before, id);
    }
    if (!before.valid() || before == large_before) continue;
    const Nanoseconds free = activity[before].end;
    const bool was_queued = activity.run().calls[copy.call].end <= free;
    if (was_queued && copy.start >= free && copy.start <= free + kLongestQueuedGap)
      turns.emplace_back(before, id);
  }
  for (const auto& [first, second] : turns) {
    if (activity[first].stream != activity[second].stream)
      dependencies.constraints[second].after.push_back(first);
  }
}

}  // namespace

void fix_work_without_calls(const Activity& activity, Dependencies& dependencies) {
  for (const OperationId id : activity.operations().ids()) {
    const Operation& operation = activity[id];
    if (operation.call.valid()) continue;
    ++dependencies.unknowns.without_call;
    count_as_fixed(operation, dependencies.unknowns);
    if (!operation.previous.valid() ||
        operation.start - activity[operation.previous].end > kLongestQueuedGap) {
      dependencies.constraints[id].not_before = operation.start;
    }
  }
}

void fix_work_behind_backlog(const Activity& activity, Dependencies& dependencies) {
  std::map<std::int64_t, std::vector<OperationId>> heads_of_device;
  for (const OperationId id : activity.operations().ids()) {
    if (!activity[id].previous.valid()) {
      heads_of_device[activity.run().streams[activity[id].stream].device].push_back(id);
    }
  }
  for (const auto& device : heads_of_device) {
    const Operation& first =
        activity[std::ranges::min(device.second, {}, [&](OperationId id) { return activity[id].start; })];
    const bool is_window = !first.call.valid();
    // A free stream may start first, while one that was called earlier is still behind its backlog.
    const auto shows_backlog = [&](OperationId id) {
      const CallId call = activity[id].call;
      return call.valid() && call <= first.call &&
             first.start - activity.run().calls[call].end > kLongestLatency &&
             starts_behind_backlog(activity, activity[id]);
    };
    if (!is_window && std::ranges::none_of(device.second, shows_backlog)) continue;
    for (const OperationId id : device.second) {
      const CallId call = activity[id].call;
      if (!call.valid() || activity.run().calls[call].end >= first.start) continue;
      dependencies.constraints[id].not_before = first.start;
      count_as_fixed(activity[id], dependencies.unknowns);
    }
  }
}

void order_copies_on_links(const Activity& activity, Dependencies& dependencies) {
  std::map<std::pair<std::int64_t, SpanKind>, std::vector<OperationId>> links;
  for (const OperationId id : activity.operations().ids()) {
    const Operation& operation = activity[id];
    if (operation.crosses_link() && operation.call.valid())
      links[{activity.run().streams[operation.stream].device, operation.kind}].push_back(id);
  }
  for (auto& link : links) {
    std::ranges::stable_sort(link.second, {}, [&](OperationId id) { return activity[id].start; });
    order_copies_on_link(activity, link.second, dependencies);
  }
}

void infer_stream_waits(const Activity& activity, Dependencies& dependencies) {
  for (const OperationId id : activity.operations().ids()) {
    const Operation& operation = activity[id];
    if (!operation.call.valid()) continue;
    const Call& call = activity.run().calls[operation.call];
    const bool blocks = activity.may_block(operation);
    Nanoseconds ready = blocks ? call.start + kLongestLatency : call.end;
    if (operation.previous.valid()) ready = std::max(ready, activity[operation.previous].end);
    for (const OperationId known : dependencies.constraints[id].after)
      ready = std::max(ready, activity[known].end);
    if (operation.start - ready <= kLongestQueuedGap) continue;
    const OperationId other =
        activity.last_to_end(id, std::max(ready, operation.start - kLongestLatency), operation.start);
    if (!other.valid() || !activity[other].call.valid()) continue;
    dependencies.constraints[id].after.push_back(other);
    ++dependencies.unknowns.inferred_stream_waits;
  }
}

}  // namespace offsim::recorded
