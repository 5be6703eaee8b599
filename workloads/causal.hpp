#pragma once

#include <string_view>

#include "offsim/workloads/workload.hpp"

// Attention in which no query sees a later key. Its `flops` are dense, as PyTorch counts them.
namespace offsim {

inline constexpr std::string_view kCausalPrefix = "causal ";  // of Kernel::op

inline bool is_causal(const Kernel& kernel) { return kernel.op.starts_with(kCausalPrefix); }

}  // namespace offsim
