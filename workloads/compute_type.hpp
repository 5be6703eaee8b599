#pragma once

#include <string_view>

#include "offsim/workloads/workload.hpp"

namespace offsim {

// Makes the workload that of a model which from_pretrained loads in `fp16` or `bf16`, as --dtype asks.
void set_16_bit_type(Workload& workload, std::string_view name);

}  // namespace offsim
