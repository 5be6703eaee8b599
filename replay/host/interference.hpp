#pragma once

#include "offsim/replay/host/streams.hpp"

namespace offsim::host {

// Compares the host back end's work with its calibration, piece by piece. Whatever takes a core or slows it
// shows here: other programs, a container's quota, a virtual machine's neighbours or a change of clock.
// It knows nothing of the schedule or its prediction, so an error of the simulator cannot show here.
class InterferenceMeter {
 public:
  // On the compute stream's thread.
  void note_kernel(Time ready, Time start, Time end, Nanoseconds calibrated);
  // On the host's thread, which waited from `start` to `end` for work that ended at `ready`.
  void note_wait(Time start, Time ready, Time end, Nanoseconds calibrated);
  // On the host's thread, while the streams are idle.
  Nanoseconds take();

 private:
  Nanoseconds slow_kernels_;  // negative if the calibration was the slower
  Nanoseconds late_kernels_;
  Nanoseconds late_waits_;
};

}  // namespace offsim::host
