#include "offsim/workloads/compute_type.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/decoder.hpp"

namespace offsim {
namespace {

// In float16, transformers keeps the last layer of T5's feed-forward parts in float32, since it overflows.
void widen_t5_outputs(Workload& workload, ComponentId component) {
  std::set<TensorId> widened;
  for (const TensorId id : workload.components[component].tensors) {
    Tensor& tensor = workload.tensors[id];
    if (tensor.dtype != "float16" || !tensor.name.ends_with("DenseReluDense.wo.weight")) continue;
    tensor.dtype = "float32";
    tensor.bytes = tensor.bytes * 2;
    widened.insert(id);
  }
  if (widened.empty()) return;
  std::map<KernelId, KernelId> wide_kernels;
  for (const PassId pass : every_pass_of(workload, component)) {
    for (Step& step : workload.passes[pass].steps) {
      auto* run = std::get_if<step::Run>(&step);
      if (run == nullptr ||
          std::ranges::none_of(run->reads, [&](TensorId id) { return widened.contains(id); }))
        continue;
      const auto [entry, is_new] = wide_kernels.try_emplace(run->kernel);
      if (is_new) {
        Kernel kernel = workload.kernels[run->kernel];
        kernel.dtype = "float32";
        kernel.bytes = kernel.bytes * 2;
        kernel.measured.reset();
        entry->second = workload.kernels.add(std::move(kernel));
      }
      run->kernel = entry->second;
    }
  }
}

// Converted weights are copies in RAM, where the others are views of the checkpoint's files.
void convert_while_loading(Workload& workload, ComponentId id, const std::string& type) {
  Component& component = workload.components[id];
  const Bytes saved = totals(workload, id).weight_bytes;
  bool is_converted = false;
  for (const TensorId tensor : component.tensors) {
    std::string& dtype = workload.tensors[tensor].dtype;
    if (!dtype.ends_with("float16") || dtype == type) continue;
    dtype = type;
    is_converted = true;
  }
  if (!is_converted || has_ggml_passes(workload)) return;
  if (component.quantization.type.empty() && !component.quantization.while_loading)
    component.quantization = {.while_loading = true, .checkpoint_bytes = saved};
  widen_t5_outputs(workload, id);
}

}  // namespace

void set_16_bit_type(Workload& workload, std::string_view name) {
  const std::vector<std::string> names{"fp16", "float16", "bf16", "bfloat16"};
  const std::string given = lowercase(trim(name));
  if (std::ranges::count(names, given) == 0) throw unknown_name("type for --dtype", name, names);
  const std::string type = given.starts_with('b') ? "bfloat16" : "float16";
  for (Kernel& kernel : workload.kernels) {
    if (kernel.dtype.ends_with("float16")) kernel.dtype = type;
  }
  for (const ComponentId id : workload.components.ids()) convert_while_loading(workload, id, type);
}

}  // namespace offsim
