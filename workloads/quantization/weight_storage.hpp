#pragma once

#include <map>
#include <string>
#include <string_view>

#include "offsim/workloads/quantization/weight_format.hpp"
#include "offsim/workloads/workload.hpp"

// Weights that are stored in another type than is computed in. docs/quantized-weights.md has the model.
namespace offsim {

// What a checkpoint's quantization_config asks for.
struct CheckpointStorage {
  std::string type;
  std::map<std::string, WeightFormat> formats;  // by the tensor's name
};

// Stores the weights of matrix products in another type, and adds what it costs to get them into their
// products. `spelling` is a type, which is for every component but a pipeline's VAE, or a list such as
// "transformer=4bit,text_encoder_2=fp8". It takes the place of a component's CheckpointStorage.
void set_weight_storage(Workload& workload, std::string_view spelling);

// Does the same for each component that still has a CheckpointStorage.
void store_as_checkpoints_do(Workload& workload);

}  // namespace offsim
