#include "offsim/sim/engine/quantized_costs.hpp"

#include <algorithm>

#include "offsim/workloads/compile/compilation.hpp"

namespace offsim {
namespace {

bool is_packed_weight(const Tensor& tensor) {
  return tensor.kind == TensorKind::Parameter && tensor.bytes < Bytes(tensor.elements) * 2;
}

}  // namespace

QuantizedCosts::QuantizedCosts(const Workload& workload, const Machine& machine)
    : kernels_(workload.kernels.size()), tensors_(workload.tensors.size()) {
  const auto is_packed = [&](TensorId id) { return is_packed_weight(workload.tensors[id]); };
  for (const ComponentId id : workload.components.ids()) {
    const Component& component = workload.components[id];
    if (component.quantization.type.empty()) continue;
    for (const TensorId tensor : component.tensors) {
      const bool is_plain_tensor = workload.tensors[tensor].dtype.starts_with("float8");
      if (is_packed(tensor) && !is_plain_tensor)
        tensors_[tensor] = from_seconds(machine.quantized_tensor_cost.value);
    }
    for (const PassId pass : every_pass_of(workload, id)) {
      for (const Step& step : workload.passes[pass].steps) {
        const auto* run = std::get_if<step::Run>(&step);
        if (run == nullptr || compiled_origin(workload, run->kernel) != nullptr) continue;
        const KernelKind kind = workload.kernels[run->kernel].kind;
        const bool is_product = kind == KernelKind::Matmul || kind == KernelKind::Convolution;
        if (is_product && std::ranges::any_of(run->reads, is_packed))
          kernels_[run->kernel] = from_seconds(machine.quantized_call_cost.value);
      }
    }
  }
}

}  // namespace offsim
