#pragma once

#include <cstdint>

#include "offsim/replay/backend.hpp"
#include "offsim/replay/host/rates.hpp"

namespace offsim::host {

// How a computer with given rates plays a target machine in slow motion.
struct SlowedMachine {
  BackendModel model;  // its link figures are the ones that copies are paced to
  Table<KernelId, std::int64_t> activation_products;
};

SlowedMachine slow_down(const Workload& workload, const Machine& target, const Rates& rates);

}  // namespace offsim::host
