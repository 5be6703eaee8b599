#pragma once

#include <cstdint>
#include <string>

#include "offsim/workloads/workload.hpp"

// What ComfyUI expects a model's activations to take.
namespace offsim::comfyui {

// The workload's height, width, frames or batch.
double shape_setting(const Workload& workload, const std::string& name, std::int32_t unset);

// By its formula for the model's class and the workload's shape, in 16 bits. Zero where it has none, as for
// text encoders.
Bytes estimated_activations(const Workload& workload, ComponentId component);

}  // namespace offsim::comfyui
