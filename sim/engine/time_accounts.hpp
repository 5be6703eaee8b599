#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "offsim/sim/engine/device_work.hpp"

namespace offsim {

// Splits a run's time by what goes on in it. It keeps when each kind of work runs until nothing more can
// start beside it.
class TimeAccounts {
 public:
  explicit TimeAccounts(const Program& program) : any_order_(!program.timed.empty()) {}

  [[nodiscard]] Nanoseconds origin() const { return origin_; }
  [[nodiscard]] Nanoseconds last_end() const { return last_end_; }  // of the device's work
  // Whether work has turned up in time that was already counted.
  [[nodiscard]] bool counted_too_soon() const { return counted_too_soon_; }

  // Work of one kind must come in time order, unless the program has timed work.
  [[gnu::always_inline]] void add(Work work, TimeRange range) {
    std::vector<TimeRange>& ranges = busy_[static_cast<std::size_t>(work)];
    if (!ranges.empty() && ranges.back().end == range.start) {
      ranges.back().end = range.end;
    } else {
      if (range.start < range.end) ranges.push_back(range);
      first_start_ = std::min(first_start_, range.start);
    }
    last_end_ = std::max(last_end_, range.end);
  }
  void add(SpanKind timed_work, TimeRange range);
  // In order of their starts. Only pinning and disk have a part of their own in the split.
  void add_host_work(SpanKind kind, TimeRange range);

  void end_pass(Nanoseconds time) { totals_.passes.push_back(time - origin_); }
  // Counts what lies before the host's time, so that the lists stay short.
  void settle(Nanoseconds now);

  RunProgress progress(Nanoseconds host, Nanoseconds floor);
  void walk(StateWalk& walk);
  void skip(const Cycle& cycle);

  // The device must be idle for these.
  void restart(Nanoseconds now);
  // Fills in the times since the restart.
  void close(Nanoseconds now, Timing& timing);

 private:
  // The kinds of Work, and then the host thread's own pinning and disk.
  static constexpr std::size_t kCpu = static_cast<std::size_t>(Work::CpuKernel);
  static constexpr std::size_t kRamRead = static_cast<std::size_t>(Work::RamRead);
  static constexpr std::size_t kDiskRead = static_cast<std::size_t>(Work::DiskRead);
  static constexpr std::size_t kPinning = 6;
  static constexpr std::size_t kDisk = 7;
  static constexpr std::size_t kKinds = 8;
  // An instant counts towards the first of these that is going on.
  static constexpr std::array<std::size_t, kKinds> kPrecedence{0,        kCpu,     1,         2,
                                                               kRamRead, kPinning, kDiskRead, kDisk};

  struct Totals {
    TimeSplit split;
    Nanoseconds copy_time;
    Nanoseconds hidden_copy_time;
    std::vector<Nanoseconds> passes;  // their ends
  };

  void put_in_order();
  void count_until(Nanoseconds time);
  template <std::size_t Kinds>
  void count_kinds_until(Nanoseconds time);
  void count(Nanoseconds span, const std::array<bool, kKinds>& running);

  std::array<std::vector<TimeRange>, kKinds> busy_;
  bool any_order_;
  bool counted_too_soon_ = false;
  Nanoseconds counted_until_;
  Nanoseconds origin_;
  Nanoseconds first_start_ = kNever;
  Nanoseconds last_end_;
  Totals totals_;
};

}  // namespace offsim
