#pragma once

#include <optional>
#include <set>
#include <string>

#include "offsim/schedules/program.hpp"

namespace offsim::accelerate {

// None stands for unlimited.
struct MaxMemory {
  std::optional<Bytes> device;
  std::optional<Bytes> host;
};

using ClassNames = std::set<std::string>;

// Those of the members of the outermost lists, which is what nearly every class gives as _no_split_modules.
// None for a layer table, whose blocks stay whole all the same.
ClassNames block_classes(const Workload& workload, ComponentId component);

// accelerate's infer_auto_device_map for one GPU: modules fill the device, then the host, then the disk, in
// the order of their declaration. The first two leave room for the largest layer that is still to be placed.
// Gives each parameter's place; buffers stay on the device.
Table<TensorId, Place> infer_device_map(const Workload& workload, ComponentId component, MaxMemory limits,
                                        const ClassNames& unsplit);

}  // namespace offsim::accelerate
