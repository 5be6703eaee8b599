#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "offsim/workloads/workload.hpp"

// Turns a text generator of PyTorch's into what llama.cpp's converter and quantiser would make of it.
namespace offsim {

// Why ggml's passes cannot be made from the workload's Decoder; none if they can.
std::optional<std::string> why_no_ggml_passes(const Workload& workload);

// False for weights that llama.cpp cannot load, such as AWQ's.
bool gguf_holds_weights(const Workload& workload);

// Keeps only the Decoder's weights, stores them as that GGUF mix does, and makes the passes ggml's. False,
// with nothing changed, for another type or a workload that cannot have such passes.
bool convert_to_gguf(Workload& workload, std::string_view type);

}  // namespace offsim
