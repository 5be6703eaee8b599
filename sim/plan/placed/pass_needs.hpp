#pragma once

#include <optional>

#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/workload.hpp"

namespace offsim::planning {

struct PassMemory {
  Bytes activations;
  Bytes with_caches;
};

// Nanoseconds of the last decoding step.
struct StepPace {
  double gpu = 0;           // of all kernels but those that read experts
  double dense_on_cpu = 0;  // of those that read dense weights
  double caches_on_cpu = 0;
};

// What a workload's passes take beside their weights, wherever those are.
struct PassNeeds {
  PassMemory prefill;
  PassMemory decode;
  Bytes handover;  // the largest activation that crosses between the processors
  StepPace pace;
};

// With a micro-batch, the passes are ggml's.
PassNeeds needs_of_passes(const Workload& workload, const Machine& machine,
                          std::optional<std::int64_t> micro_batch);

}  // namespace offsim::planning
