#include "offsim/schedules/loading.hpp"

#include <algorithm>

#include "offsim/workloads/language/decoder.hpp"
#include "offsim/workloads/quantization/gguf_mix.hpp"

namespace offsim {
namespace {

bool uses_bitsandbytes(const Component& component) { return component.quantization.type == "4bit"; }

}  // namespace

bool has_checkpoint(const Workload& workload) {
  if (has_ggml_passes(workload)) return true;
  return workload.libraries.contains("diffusers") || workload.libraries.contains("transformers");
}

// diffusers copies each tensor out of a GGUF file.
bool pretrained_copies(const Component& component) {
  return component.quantization.while_loading || uses_bitsandbytes(component) ||
         is_gguf_weight_type(component.quantization.type);
}

bool can_stay_in_files(const Workload& workload, const Component& component) {
  return !has_checkpoint(workload) || !pretrained_copies(component);
}

bool is_quantized_on_device(const Component& component) {
  return uses_bitsandbytes(component) || component.quantization.type == "w8a8";
}

Bytes loading_device_bytes(const Workload& workload, ComponentId id) {
  const Component& component = workload.components[id];
  if (!has_checkpoint(workload) || !uses_bitsandbytes(component)) return {};
  Bytes in_transit;  // the largest matrix, in 16 bits
  for (const TensorId each : component.tensors) {
    const Tensor& tensor = workload.tensors[each];
    const Bytes wide = Bytes(tensor.elements) * 2;
    if (component.quantization.while_loading && tensor.bytes < wide) in_transit = std::max(in_transit, wide);
  }
  return totals(workload, id).weight_bytes + in_transit;
}

}  // namespace offsim
