#pragma once

#include "offsim/schedules/policy.hpp"

namespace offsim::accelerate {

struct Dispatch {
  Table<TensorId, Place> homes;  // the device, pageable memory or the disk
  bool hooks_parents = false;    // a device map also hooks each module that has weights only below it
};

// accelerate's AlignDevicesHook: a module's own tensors are uploaded for its forward, and dropped after it.
Hooks align_devices(const Target& target, Dispatch dispatch);

}  // namespace offsim::accelerate
