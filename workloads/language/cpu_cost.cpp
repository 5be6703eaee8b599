#include <algorithm>

#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/quantization/gguf_types.hpp"

// The ratios here were timed with llama.cpp on one core of an EPYC with AVX-512.
namespace offsim {
namespace {

// A core is bound by unpacking, which costs about the same for a weight of any type, or else by its own
// loads.
constexpr double kQ4kBytesPerWeight = 144.0 / 256;
constexpr double kLoadsOverUnpacking = 1.1;  // F16 and Q8_0, against Q4_K
constexpr double kCodebookTimes = 1.6;       // IQ2_XXS and IQ3_XXS look every weight up

// Attention works in floats, as shares of the rate of products.
constexpr double kOneQueryShare = 0.12;
constexpr double kManyQueriesShare = 0.3;
constexpr double kQuantizedCacheShare = 0.06;

const GgufType* block_type_of(const Kernel& kernel) {
  const GgufType* type = find_gguf_type(kernel.dtype);
  return type != nullptr && type->block_elements > 1 ? type : nullptr;
}

// The bytes of Q4_K weights that take a core as long.
double bytes_as_q4_k(const Kernel& kernel) {
  const double loading = kernel.bytes.real() / kLoadsOverUnpacking;
  const GgufType* type = block_type_of(kernel);
  if (type == nullptr) return loading;
  const double weights = kernel.bytes.real() * static_cast<double>(type->block_elements) /
                         static_cast<double>(type->block_bytes);
  const bool has_codebook = type->name.starts_with("iq") && !type->name.starts_with("iq4");
  return std::max(loading, weights * kQ4kBytesPerWeight * (has_codebook ? kCodebookTimes : 1));
}

double share_of_product_rate(const Kernel& kernel) {
  if (kernel.kind != KernelKind::Attention || kernel.shape.size() != 5) return 1;
  if (block_type_of(kernel) != nullptr) return kQuantizedCacheShare;
  return kernel.shape[2] == 1 ? kOneQueryShare : kManyQueriesShare;
}

double seconds_on_one_core(const Kernel& kernel, const Machine& machine) {
  const bool is_plain = machine.compute_capability == 0;
  const double flops = static_cast<double>(kernel.flops) / (is_plain ? 1 : share_of_product_rate(kernel));
  return std::max(seconds_at(machine.core_read_rate, is_plain ? kernel.bytes.real() : bytes_as_q4_k(kernel)),
                  seconds_at(machine.core_flop_rate, flops));
}

}  // namespace

Nanoseconds cpu_kernel_time(const Kernel& kernel, const Machine& machine) {
  double seconds = seconds_at(machine.ram_rate, kernel.bytes.real());
  if (machine.cpu_cores > 0)
    seconds = std::max(seconds, seconds_on_one_core(kernel, machine) / machine.cpu_cores);
  // A row of a layer table has a time and no FLOPs. Whatever it computes, the CPU is not the faster.
  if (kernel.measured && kernel.flops == 0)
    seconds = std::max(seconds, to_seconds(kernel_time(kernel, machine)));
  return from_seconds(machine.cpu_kernel_latency.value + seconds);
}

}  // namespace offsim
