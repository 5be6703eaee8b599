#pragma once

#include <map>

#include "offsim/workloads/quantization/weight_format.hpp"
#include "offsim/workloads/workload.hpp"

namespace offsim {

struct StoredMatrix {
  WeightFormat format;
  std::int64_t columns = 0;
};

using StoredMatrices = std::map<TensorId, StoredMatrix>;

// Gives these tensors their new types and sizes, and the component's passes the kernels and temporaries that
// get them into their products.
void store_matrices(Workload& workload, ComponentId component, const StoredMatrices& matrices);

// Whether diffusers can unpack this GGUF type. The others are priced as iq4_nl.
bool has_unpacking_operators(std::string_view dtype);

}  // namespace offsim
