#include "offsim/profiler/analysis/stream_estimate.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace offsim::recorded {
namespace {

constexpr Nanoseconds kBeforeAll{std::numeric_limits<std::int64_t>::min() / 4};
constexpr Nanoseconds kAfterAll{std::numeric_limits<std::int64_t>::max()};

}  // namespace

StreamEstimate::StreamEstimate(const Activity& activity, Table<OperationId, Constraints>& constraints)
    : activity_(activity),
      constraints_(constraints),
      queues_(activity.run().streams.size()),
      ends_(activity.operations().size(), kBeforeAll) {
  for (const OperationId id : activity.operations().ids()) {
    queues_[activity[id].stream].operations.push_back(id);
    // A copy may wait for its turn behind one that is issued later, and so has no estimate yet.
    if (activity[id].crosses_link() && activity[id].call.valid()) ends_[id] = activity[id].end;
  }
}

Nanoseconds StreamEstimate::ready_for(OperationId id) {
  return std::max(end_of(marks_of(activity_[id].stream, kAfterAll)), end_of(constraints_[id].after));
}

void StreamEstimate::enqueue(OperationId id, Nanoseconds issued) {
  Queue& queue = queues_[activity_[id].stream];
  admit_uncalled(queue, kAfterAll);
  Constraints& constraints = constraints_[id];
  constraints.after.insert(constraints.after.end(), queue.waits.begin(), queue.waits.end());
  queue.waits.clear();
  place(queue, std::max(issued + constraints.latency, end_of(constraints.after)));
}

void StreamEstimate::wait_for(StreamId stream, const Marks& marks) {
  Marks& waits = queues_[stream].waits;
  for (const OperationId id : marks) {
    if (activity_[id].stream == stream) continue;
    const auto known = std::ranges::find(waits, activity_[id].stream,
                                         [&](OperationId each) { return activity_[each].stream; });
    if (known == waits.end()) {
      waits.push_back(id);
    } else {
      *known = std::max(*known, id);
    }
  }
}

Marks StreamEstimate::marks_of(StreamId stream, Nanoseconds now) {
  Queue& queue = queues_[stream];
  admit_uncalled(queue, now);
  Marks marks = queue.waits;
  if (!queue.ends.empty()) marks.push_back(queue.operations[queue.ends.size() - 1]);
  return marks;
}

Nanoseconds StreamEstimate::end_of(const Marks& marks) const {
  Nanoseconds end = kBeforeAll;
  for (const OperationId id : marks) end = std::max(end, ends_[id]);
  return end;
}

std::int64_t StreamEstimate::depth(StreamId stream, Nanoseconds now) const {
  const std::vector<Nanoseconds>& ends = queues_[stream].ends;
  return ends.end() - std::ranges::upper_bound(ends, now);
}

OperationId StreamEstimate::ending_nearest(const std::vector<StreamId>& streams, Nanoseconds from,
                                           Nanoseconds to) const {
  OperationId nearest;
  const auto distance = [&](OperationId id) { return std::abs((ends_[id] - to).real()); };
  for (const StreamId stream : streams) {
    const Queue& queue = queues_[stream];
    const std::ptrdiff_t later = std::ranges::upper_bound(queue.ends, to) - queue.ends.begin();
    for (const std::ptrdiff_t index : {later - 1, later}) {
      if (index < 0 || index >= std::ssize(queue.ends) || queue.ends[index] <= from) continue;
      const OperationId id = queue.operations[index];
      if (!nearest.valid() || distance(id) < distance(nearest)) nearest = id;
    }
  }
  return nearest;
}

void StreamEstimate::admit_uncalled(Queue& queue, Nanoseconds ended_by) {
  while (queue.ends.size() < queue.operations.size()) {
    const Operation& next = activity_[queue.operations[queue.ends.size()]];
    if (next.call.valid() || next.end > ended_by) return;
    place(queue, kBeforeAll);
  }
}

void StreamEstimate::place(Queue& queue, Nanoseconds earliest) {
  const OperationId id = queue.operations[queue.ends.size()];
  const Constraints& constraints = constraints_[id];
  const Nanoseconds previous = queue.ends.empty() ? kBeforeAll : queue.ends.back();
  const Nanoseconds start =
      std::max({earliest, previous + constraints.gap, constraints.not_before.value_or(kBeforeAll)});
  ends_[id] = std::max(previous, start + activity_[id].duration());
  queue.ends.push_back(ends_[id]);
}

}  // namespace offsim::recorded
