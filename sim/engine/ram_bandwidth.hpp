#pragma once

#include <algorithm>
#include <array>

#include "offsim/sim/engine/time_accounts.hpp"
#include "offsim/sim/engine/tracer.hpp"

namespace offsim {

// Shares the RAM's bandwidth between the CPU's kernel and the upload that run together. The one that started
// first keeps its pace. The other gets what that leaves, and its own pace once the first has ended.
class RamBandwidth {
 public:
  // Returns how long the work reads. Where it may compete, work must come in order of start.
  Nanoseconds serve(const RamWork& work, Nanoseconds start) {
    if (work.ram == Nanoseconds(0)) return work.duration;
    const User& other = users_[work.work != Work::CpuKernel];
    const std::int64_t share = share_of(work);
    Nanoseconds duration = work.duration;
    if (start < other.end && share + other.share > kWhole) {
      const double pace = static_cast<double>(kWhole - other.share) / static_cast<double>(share);
      const Nanoseconds together = other.end - start;
      const Nanoseconds done_together = Nanoseconds::rounded(together.real() * pace);
      duration = done_together < duration ? together + duration - done_together
                                          : std::min(together, Nanoseconds::rounded(duration.real() / pace));
    }
    User& own = users_[work.work == Work::CpuKernel];
    own = {start, start + duration, share, std::max(share, own.largest_share)};
    return duration;
  }

  // Whether work that was served earlier has not started by `now`, and might have had to yield to this.
  [[nodiscard]] bool overtakes(const RamWork& work, Nanoseconds start, Nanoseconds now) const {
    const User& other = users_[work.work != Work::CpuKernel];
    return work.ram > Nanoseconds(0) && start <= other.start && now < other.start &&
           share_of(work) + other.largest_share > kWhole;
  }

  void walk(StateWalk& walk) {
    for (User& user : users_) {
      walk.value(walk.is_past(user.end) ? -1 : user.share);
      walk.value(user.largest_share);
      walk.time(user.start);
      walk.time(user.end);
    }
  }

 private:
  static constexpr std::int64_t kWhole = 1'000'000'000;  // shares are parts of this

  struct User {
    Nanoseconds start;
    Nanoseconds end;
    std::int64_t share = 0;
    std::int64_t largest_share = 0;  // of all its work so far
  };

  static std::int64_t share_of(const RamWork& work) {
    if (work.ram >= work.duration) return kWhole;
    return static_cast<std::int64_t>(work.ram.real() * static_cast<double>(kWhole) / work.duration.real());
  }

  std::array<User, 2> users_;  // the latest upload, and the latest kernel
};

// Starts the work, enters it in the accounts and the timeline, and returns its end.
inline Nanoseconds start_ram_work(const RamWork& work, Nanoseconds start, RamBandwidth& ram,
                                  TimeAccounts& accounts, Tracer& tracer) {
  const Nanoseconds read = start + ram.serve(work, start);
  const Nanoseconds end = std::max(read, start + work.kernel);
  accounts.add(work.work, {start, read});
  if (work.kernel > Nanoseconds(0)) accounts.add(Work::Kernel, {end - work.kernel, end});
  if (work.span.valid()) tracer.place(work.span, start, read);
  if (work.kernel_span.valid()) tracer.place(work.kernel_span, end - work.kernel, end);
  return end;
}

}  // namespace offsim
