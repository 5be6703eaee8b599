#include "offsim/profiler/analysis/latencies.hpp"

#include <algorithm>
#include <cmath>
#include <map>

namespace offsim::recorded {
namespace {

// The driver stages about 1 MiB of a pageable upload before the copy starts: 0.2 to 0.3 ms in public traces.
constexpr Nanoseconds kLongestStaging{500'000};

Nanoseconds median_time(const std::vector<double>& samples) {
  return Nanoseconds::rounded(quantile(samples, 0.5).value_or(0));
}

void add_within(std::vector<double>& samples, Nanoseconds sample, Nanoseconds limit) {
  if (std::abs(sample.real()) <= limit.real()) samples.push_back(sample.real());
}

}  // namespace

Latencies::Latencies(const Activity& activity) : activity_(activity) {
  measure_launches();
  measure_gaps();
  measure_wake();
}

Nanoseconds Latencies::after_call(const Operation& operation) const {
  return after_call_[launch_group(operation)];
}

Nanoseconds Latencies::gap(const Operation& operation) const {
  return operation.previous.valid() ? gap_[gap_group(operation)] : Nanoseconds();
}

Nanoseconds Latencies::staging(const Operation& copy) const { return staging_[blocking_group(copy)]; }

Nanoseconds Latencies::after_copy(const Operation& copy) const { return after_copy_[blocking_group(copy)]; }

Latencies::Group Latencies::launch_group(const Operation& operation) {
  if (operation.in_graph) return kGraphs;
  return operation.kind == SpanKind::Kernel ? kKernels : kCopies;
}

Latencies::Group Latencies::gap_group(const Operation& operation) const {
  const Operation& previous = activity_[operation.previous];
  if (!operation.call.valid()) return kWithoutCall;
  if (operation.call == previous.call) return kGraphs;
  return operation.kind == SpanKind::Kernel && previous.kind == SpanKind::Kernel ? kKernels : kCopies;
}

Latencies::Group Latencies::blocking_group(const Operation& copy) {
  return copy.kind == SpanKind::Upload && copy.bytes >= kLargeCopy ? kLargeUploads : kCopies;
}

void Latencies::measure_launches() {
  std::array<std::vector<double>, kGroups> after_call, staging, after_copy;
  for (const Operation& operation : activity_.operations()) {
    if (!operation.call.valid()) continue;
    const Call& call = activity_.run().calls[operation.call];
    const bool starts_at_once =
        operation.start >= call.start &&
        (!operation.previous.valid() || activity_[operation.previous].end <= call.start);
    if (activity_.may_block(operation)) {
      const Group group = blocking_group(operation);
      const Nanoseconds limit = group == kLargeUploads ? kLongestStaging : kLongestLatency;
      add_within(after_copy[group], call.end - operation.end, limit);
      if (starts_at_once) add_within(staging[group], operation.start - call.start, limit);
    } else if (starts_at_once && operation.start - call.end <= kLongestLatency) {
      after_call[launch_group(operation)].push_back((operation.start - call.end).real());
    }
  }
  std::ranges::transform(after_call, after_call_.begin(), median_time);
  std::ranges::transform(staging, staging_.begin(), median_time);
  std::ranges::transform(after_copy, after_copy_.begin(), median_time);
}

// Gaps add up along a queue, so their mean matters and not their median.
void Latencies::measure_gaps() {
  std::array<std::vector<double>, kGroups> gaps;
  for (const Operation& operation : activity_.operations()) {
    if (!operation.previous.valid()) continue;
    const Operation& previous = activity_[operation.previous];
    const bool was_queued = !operation.call.valid() || operation.call == previous.call ||
                            activity_.run().calls[operation.call].end < previous.end;
    if (was_queued && operation.end >= previous.end) {
      add_within(gaps[gap_group(operation)], operation.start - previous.end, kLongestQueuedGap);
    }
  }
  std::ranges::transform(gaps, gap_.begin(), [](const std::vector<double>& samples) {
    double mean = 0;
    for (const double sample : samples) mean += sample / static_cast<double>(samples.size());
    return Nanoseconds::rounded(mean);
  });
}

void Latencies::measure_wake() {
  const Timeline& run = activity_.run();
  std::map<std::int64_t, std::vector<Nanoseconds>> ends_of_process;
  for (const Operation& operation : activity_.operations()) {
    ends_of_process[run.streams[operation.stream].process].push_back(operation.end);
  }
  for (auto& process : ends_of_process) std::ranges::sort(process.second);

  std::vector<double> samples;
  for (const auto& [id, sync] : activity_.syncs()) {
    if (sync.kind == SyncKind::StreamWaitsForEvent) continue;
    const Call& call = run.calls[id];
    const std::vector<Nanoseconds>& ends = ends_of_process[run.threads[call.thread].process];
    const auto later = std::ranges::upper_bound(ends, call.end);
    if (later != ends.begin() && later[-1] > call.start)
      add_within(samples, call.end - later[-1], kLongestLatency);
  }
  if (!samples.empty()) wake_ = median_time(samples);
}

}  // namespace offsim::recorded
