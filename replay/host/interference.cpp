#include "offsim/replay/host/interference.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace offsim::host {
namespace {

Nanoseconds between(Time from, Time to) { return Nanoseconds(std::chrono::nanoseconds(to - from).count()); }

}  // namespace

void InterferenceMeter::note_kernel(Time ready, Time start, Time end, Nanoseconds calibrated) {
  late_kernels_ += between(ready, start);
  slow_kernels_ += between(start, end) - calibrated;
}

void InterferenceMeter::note_wait(Time start, Time ready, Time end, Nanoseconds calibrated) {
  if (ready > start) late_waits_ += between(ready, end) - calibrated;
}

Nanoseconds InterferenceMeter::take() {
  const InterferenceMeter taken = std::exchange(*this, {});
  return Nanoseconds(std::abs(taken.slow_kernels_.count()) + std::abs(taken.late_waits_.count())) +
         taken.late_kernels_;
}

}  // namespace offsim::host
