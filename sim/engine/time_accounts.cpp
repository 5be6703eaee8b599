#include "offsim/sim/engine/time_accounts.hpp"

#include <algorithm>
#include <utility>

namespace offsim {
namespace {

// What they leave of the total is host overhead.
constexpr std::array kSplitParts{&TimeSplit::compute,     &TimeSplit::exposed_upload, &TimeSplit::copy_back,
                                 &TimeSplit::cpu_compute, &TimeSplit::pinning,        &TimeSplit::disk};

constexpr std::array kPartOfKind{
    &TimeSplit::compute, &TimeSplit::exposed_upload, &TimeSplit::copy_back, &TimeSplit::cpu_compute,
    &TimeSplit::pinning, &TimeSplit::disk,           &TimeSplit::pinning,   &TimeSplit::disk};

// No range in the list may start later than this one.
void merge_into(std::vector<TimeRange>& ranges, TimeRange range) {
  if (ranges.empty() || range.start > ranges.back().end) ranges.push_back(range);
  ranges.back().end = std::max(ranges.back().end, range.end);
}

}  // namespace

void TimeAccounts::add(SpanKind timed_work, TimeRange range) {
  // A fill or a copy within the device is work for the GPU itself, not for the link.
  add(timed_work == SpanKind::Upload     ? Work::Upload
      : timed_work == SpanKind::Download ? Work::Download
                                         : Work::Kernel,
      range);
}

void TimeAccounts::add_host_work(SpanKind kind, TimeRange range) {
  // Time is counted ahead of the host only while the device is busy, which hides the host's work.
  range.start = std::max(range.start, counted_until_);
  if (range.start >= range.end) return;
  if (kind == SpanKind::Pin) merge_into(busy_[kPinning], range);
  if (kind == SpanKind::Disk) merge_into(busy_[kDisk], range);
}

void TimeAccounts::settle(Nanoseconds now) {
  // Timed work can start before it is issued.
  if (!any_order_) count_until(now);
}

RunProgress TimeAccounts::progress(Nanoseconds host, Nanoseconds floor) {
  count_until(floor);
  return {host, floor, totals_.split, totals_.copy_time, totals_.hidden_copy_time};
}

void TimeAccounts::walk(StateWalk& walk) {
  walk.time(last_end_);
  walk.time(counted_until_);
  for (std::vector<TimeRange>& ranges : busy_) {
    for (TimeRange& range : ranges) {
      walk.time(range.start);
      walk.time(range.end);
    }
    walk.end_list();
  }
}

void TimeAccounts::skip(const Cycle& cycle) {
  const auto repeat = [&](Nanoseconds& total, Nanoseconds earlier) {
    total += (total - earlier) * cycle.turns;
  };
  for (const auto part : kSplitParts) repeat(totals_.split.*part, cycle.from.split.*part);
  repeat(totals_.copy_time, cycle.from.copy_time);
  repeat(totals_.hidden_copy_time, cycle.from.hidden_copy_time);

  std::vector<Nanoseconds>& ends = totals_.passes;
  const Nanoseconds period = cycle.to.floor - cycle.from.floor;
  const std::size_t known = ends.size();
  ends.resize(known + cycle.skipped_passes());
  for (std::size_t pass = known; pass < ends.size(); ++pass) ends[pass] = ends[pass - cycle.passes] + period;
}

void TimeAccounts::restart(Nanoseconds now) {
  origin_ = now;
  first_start_ = kNever;
  busy_ = {};
}

void TimeAccounts::close(Nanoseconds now, Timing& timing) {
  if (any_order_) put_in_order();
  count_until(now);
  timing.split = totals_.split;
  timing.split.host_overhead = timing.total = now - origin_;
  for (const auto part : kSplitParts) timing.split.host_overhead -= timing.split.*part;
  timing.copy_time = totals_.copy_time;
  timing.hidden_copy_time = totals_.hidden_copy_time;
  if (first_start_ != kNever) {
    timing.first_device_start = first_start_ - origin_;
    timing.last_device_end = last_end_ - origin_;
  }
  timing.passes = std::move(totals_.passes);
  if (!timing.passes.empty()) timing.passes.back() = timing.total;
  Nanoseconds start;
  for (Nanoseconds& pass : timing.passes) pass -= std::exchange(start, pass);
}

void TimeAccounts::put_in_order() {
  for (std::vector<TimeRange>& ranges : busy_) {
    std::ranges::sort(ranges, {}, &TimeRange::start);
    for (const TimeRange& range : std::exchange(ranges, {})) merge_into(ranges, range);
  }
}

void TimeAccounts::count_until(Nanoseconds time) {
  // Most passes lack the later kinds, and are counted faster without them.
  if (!busy_[kPinning].empty() || !busy_[kDisk].empty()) {
    count_kinds_until<kKinds>(time);
  } else if (!busy_[kRamRead].empty() || !busy_[kDiskRead].empty()) {
    count_kinds_until<kPinning>(time);
  } else if (!busy_[kCpu].empty()) {
    count_kinds_until<kRamRead>(time);
  } else {
    count_kinds_until<kCpu>(time);
  }
  counted_until_ = std::max(counted_until_, time);
}

template <std::size_t Kinds>
void TimeAccounts::count_kinds_until(Nanoseconds time) {
  std::array<TimeRange*, Kinds> next{};
  for (std::size_t kind = 0; kind < Kinds; ++kind) {
    if (!busy_[kind].empty() && busy_[kind].front().start < counted_until_) counted_too_soon_ = true;
    busy_[kind].push_back({time, time});  // spares the loop a test for the end
    next[kind] = busy_[kind].data();
  }
  // Unrolled, the loops over the kinds keep their state in registers.
  for (;;) {
    Nanoseconds start = time;
#pragma GCC unroll 8
    for (const TimeRange* range : next) start = std::min(start, range->start);
    if (start == time) break;
    Nanoseconds end = time;
    std::array<bool, kKinds> running{};
#pragma GCC unroll 8
    for (std::size_t kind = 0; kind < Kinds; ++kind) {
      running[kind] = next[kind]->start == start;
      end = std::min(end, running[kind] ? next[kind]->end : next[kind]->start);
    }
    count(end - start, running);
#pragma GCC unroll 8
    for (std::size_t kind = 0; kind < Kinds; ++kind) {
      if (!running[kind]) continue;
      next[kind]->start = end;
      if (end == next[kind]->end) ++next[kind];
    }
  }
  for (std::size_t kind = 0; kind < Kinds; ++kind) {
    std::vector<TimeRange>& ranges = busy_[kind];
    ranges.erase(ranges.begin(), ranges.begin() + (next[kind] - ranges.data()));
    ranges.pop_back();
  }
}

inline void TimeAccounts::count(Nanoseconds span, const std::array<bool, kKinds>& running) {
#pragma GCC unroll 8
  for (const std::size_t kind : kPrecedence) {
    if (!running[kind]) continue;
    totals_.split.*kPartOfKind[kind] += span;
    break;
  }
  const auto runs = [&](Work work) { return running[static_cast<std::size_t>(work)]; };
  if (!runs(Work::Upload) && !runs(Work::Download)) return;
  totals_.copy_time += span;
  if (runs(Work::Kernel) || runs(Work::CpuKernel)) totals_.hidden_copy_time += span;
}

}  // namespace offsim
