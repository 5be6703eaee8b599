#pragma once

#include <optional>

#include "offsim/api/load.hpp"

// The options of a model that generates text. ggml's passes take any prompt without a new recording.
namespace offsim {
inline namespace api {

// The request's model with ggml's passes, if it is a catalog name or a config that GGUF weights give those.
// The weights are then taken out of the request.
std::optional<Workload> generator_in_gguf(WorkloadRequest& request);

// Gives the workload the request's GGUF weights, and then the prompt that ggml's passes can take. Takes what
// it has applied out of the request.
void shape_generator(WorkloadRequest& request, Workload& workload);

// Puts the present number of steps into a recording's description.
void describe_decoding(Workload& workload);

void apply_kv_type(const WorkloadRequest& request, Workload& workload, Context& context);

// Of a run that is longer than the model was trained for, or whose cache cannot grow with it.
void note_generation_limits(const WorkloadRequest& request, const Workload& workload, Context& context);

}  // namespace api
}  // namespace offsim
