#include "offsim/profiler/analysis/critical_path.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

namespace offsim::recorded {
namespace {

PathPart part_of(const Operation& operation) {
  if (operation.kind == SpanKind::Kernel) return PathPart::Kernels;
  if (operation.kind == SpanKind::Upload) return PathPart::Uploads;
  return operation.kind == SpanKind::Download ? PathPart::Downloads : PathPart::DeviceCopies;
}

// Walks back from the last end, always to whichever cause came last.
class PathWalker {
 public:
  PathWalker(const Activity& activity, const Dependencies& dependencies)
      : activity_(activity), dependencies_(dependencies), now_(activity.last_end()) {}

  CriticalPath walk() && {
    const auto& operations = activity_.operations();
    OperationId id(std::ranges::max_element(operations, {}, &Operation::end) - operations.begin());
    Table<OperationId, char> crossed(operations.size());  // times that contradict the waits can form a cycle
    while (id.valid() && now_ > activity_.first_start() && std::exchange(crossed[id], 1) == 0)
      id = cross_operation(id);
    go_back(activity_.first_start(), PathPart::Unexplained);
    for (auto& [name, item] : items_) path_.items.push_back({name, item.count, item.time});
    std::ranges::stable_sort(path_.items, std::greater(), &CriticalPath::Item::time);
    return std::move(path_);
  }

 private:
  void go_back(Nanoseconds to, PathPart part, const std::string& name = {}) {
    const Nanoseconds time = now_ - std::clamp(to, activity_.first_start(), now_);
    now_ -= time;
    path_.parts[static_cast<std::size_t>(part)] += time;
    if (name.empty() || time == Nanoseconds()) return;
    ++items_[name].count;
    items_[name].time += time;
  }

  void cross_delay(Nanoseconds to, PathPart if_long) {
    go_back(to, now_ - to <= kLongestLatency ? PathPart::Latency : if_long);
  }

  [[nodiscard]] OperationId last_of(const std::vector<OperationId>& ids, OperationId last) const {
    for (const OperationId id : ids) {
      if (!last.valid() || activity_[id].end > activity_[last].end) last = id;
    }
    return last;
  }

  // Each returns the operation before it on the path.
  OperationId cross_operation(OperationId id) {
    const Operation& operation = activity_[id];
    go_back(operation.start, part_of(operation), activity_.describe(operation));
    const OperationId before = last_of(dependencies_.constraints[id].after, operation.previous);
    if (operation.call.valid()) {
      const auto& steps = dependencies_.steps;
      const HostStepId step(std::ranges::lower_bound(steps, operation.call, {}, &HostStep::call) -
                            steps.begin());
      const Call& call = activity_.run().calls[operation.call];
      const Nanoseconds issued = steps[step].wait == WaitKind::Copy ? call.start : std::min(call.end, now_);
      if (!before.valid() || activity_[before].end < issued) {
        cross_delay(std::min(call.end, now_), PathPart::Unexplained);
        return cross_host(step);
      }
    }
    if (before.valid()) cross_delay(activity_[before].end, PathPart::Unexplained);
    return before;
  }

  OperationId cross_host(HostStepId issuer) {
    for (HostStepId id = issuer; id.valid(); id = dependencies_.steps[id].follows) {
      const HostStep& step = dependencies_.steps[id];
      const Call& call = activity_.run().calls[step.call];
      go_back(call.end, PathPart::Host, "host, between calls");
      const OperationId awaited = last_of(step.awaited, id == issuer ? OperationId() : step.blocks_on);
      if (awaited.valid() && activity_[awaited].end > call.start) {
        cross_delay(activity_[awaited].end, PathPart::Host);
        return awaited;
      }
      go_back(call.start, PathPart::Host, std::string(activity_.name_of(step.call)));
      if (step.poll.awaited.valid()) {
        cross_delay(activity_[step.poll.awaited].end, PathPart::Host);
        return step.poll.awaited;
      }
    }
    go_back(activity_.first_start(), PathPart::Host, "host, between calls");
    return {};
  }

  const Activity& activity_;
  const Dependencies& dependencies_;
  Nanoseconds now_;
  CriticalPath path_;
  std::map<std::string, CriticalPath::Item> items_;
};

}  // namespace

CriticalPath find_critical_path(const Activity& activity, const Dependencies& dependencies) {
  return PathWalker(activity, dependencies).walk();
}

}  // namespace offsim::recorded
