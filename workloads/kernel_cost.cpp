#include "offsim/workloads/kernel_cost.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "offsim/workloads/causal.hpp"
#include "offsim/workloads/language/ggml_cost.hpp"

// docs/machines.md says how each type runs on each generation.
namespace offsim {
namespace {

constexpr int kAmpere = 80;  // the first with bf16 and TF32
constexpr int kAda = 89;     // the first with fp8
constexpr int kHopper = 90;
constexpr int kBlackwell = 100;  // the first with fp4

constexpr double kTf32ShareOf16Bit = 0.5;
constexpr double kFp8TimesBf16 = 2;
constexpr double kHopperFp8TimesBf16 = 1.8;
constexpr double kFp4TimesBf16 = 4;
constexpr double kEmulatedBf16ShareOfFp32 = 0.56;

// PyTorch's unfused attention works in fp32. At its peak it holds the scores, their softmax and a mask of
// them, beside copies of the keys, the values and (twice) the queries. Six kernels pass over the scores.
constexpr double kHeldBytesPerScore = 9;
constexpr double kMovedBytesPerScore = 36;
constexpr double kHeldBytesPerOperandElement = 8;

// Fused attention works in square tiles of about this many queries and keys.
constexpr double kAttentionTile = 128;

// A convolution of this size runs at the rate of a product. Its operands are copied to cuDNN's layout and
// back, and the bias is added apart, which makes three passes over them (the VAE of tests/data/h100).
constexpr double kLargeConvolutionFlops = 64e9;
constexpr double kLayoutPasses = 3;

bool lacks_bf16(const Kernel& kernel, const Machine& machine) {
  return !has_bf16(machine) && kernel.dtype == "bfloat16";
}

bool is_unfused_attention(const Kernel& kernel, const Machine& machine) {
  return kernel.kind == KernelKind::Attention && lacks_bf16(kernel, machine) && kernel.shape.size() == 5;
}

double extent(const Kernel& kernel, std::size_t axis) { return static_cast<double>(kernel.shape[axis]); }

// An attention's shape is its batch, heads, queries, keys and head size.
double scores_of(const Kernel& kernel) {
  return extent(kernel, 0) * extent(kernel, 1) * extent(kernel, 2) * extent(kernel, 3);
}

// Under a causal mask, fused attention skips the tiles above the diagonal.
double executed_flops(const Kernel& kernel, const Machine& machine) {
  const auto flops = static_cast<double>(kernel.flops);
  if (!is_causal(kernel) || kernel.shape.size() != 5 || is_unfused_attention(kernel, machine)) return flops;
  return flops * std::min(1.0, (extent(kernel, 2) + kAttentionTile) / std::max(1.0, 2 * extent(kernel, 3)));
}

// Without cuDNN, the windows of one image are copied out side by side. A convolution's shape is its batch,
// input and output channels, positions and window.
double unfolded_bytes(const Kernel& kernel, const Machine& machine) {
  if (kernel.kind != KernelKind::Convolution || !lacks_bf16(kernel, machine)) return 0;
  if (kernel.shape.size() != 5 || kernel.shape[4] == 1) return 0;
  return 2 * extent(kernel, 1) * extent(kernel, 3) * extent(kernel, 4);
}

double arithmetic_rate(const Kernel& kernel, const Machine& machine) {
  const int capability = machine.compute_capability;
  const bool convolves = kernel.kind == KernelKind::Convolution;
  // PyTorch lets cuDNN use TF32 by default, and not cuBLAS.
  if (kernel.dtype == "float32" && convolves && capability >= kAmpere)
    return kTf32ShareOf16Bit * machine.convolution_rate.value;
  if (kernel.dtype == "float32" || kernel.dtype == "float64" || is_unfused_attention(kernel, machine))
    return machine.fp32_rate.value;
  if (lacks_bf16(kernel, machine)) return kEmulatedBf16ShareOfFp32 * machine.fp32_rate.value;
  if (kernel.kind == KernelKind::Attention) return machine.attention_rate.value;
  if (convolves) return machine.convolution_rate.value;
  if (kernel.dtype == "nvfp4" && capability >= kBlackwell) return kFp4TimesBf16 * machine.matmul_rate.value;
  if (!kernel.dtype.starts_with("float8") || capability < kAda) return machine.matmul_rate.value;
  return (capability == kHopper ? kHopperFp8TimesBf16 : kFp8TimesBf16) * machine.matmul_rate.value;
}

// ggml converts a cache of any type to 16 bits, and has fused attention on every GPU.
double ggml_float_rate(const Kernel& kernel, const Machine& machine) {
  return kernel.kind == KernelKind::Attention ? machine.attention_rate.value
                                              : arithmetic_rate(kernel, machine);
}

double memory_seconds(const Kernel& kernel, const Machine& machine) {
  if (kernel.kind != KernelKind::Norm) {
    const bool narrow_loads = kernel.strided && kernel.flops == 0;
    return seconds_at(narrow_loads ? machine.strided_rate : machine.memory_rate, kernel.bytes.real());
  }
  // PyTorch gives each row one thread block, and a group norm has as few as 32 rows.
  const double rows = kernel.shape.empty() ? 0 : static_cast<double>(kernel.shape.front());
  const double idleness = rows > 0 ? std::max(1.0, machine.norm_rows / rows) : 1;
  return idleness * seconds_at(machine.strided_rate, kernel.bytes.real());
}

// What the further kernels of an unfused operator read and write.
double unfused_traffic(const Kernel& kernel, const Machine& machine) {
  if (is_unfused_attention(kernel, machine)) return kMovedBytesPerScore * scores_of(kernel);
  const double unfolded = unfolded_bytes(kernel, machine);
  return unfolded > 0 ? unfolded * extent(kernel, 0) : 0;
}

// None unless cuDNN runs it on tensor cores.
std::optional<double> large_convolution_seconds(const Kernel& kernel, const Machine& machine) {
  if (kernel.kind != KernelKind::Convolution || !machine.caching_allocators || lacks_bf16(kernel, machine))
    return std::nullopt;
  const bool is_tf32 = kernel.dtype == "float32" && machine.compute_capability >= kAmpere;
  if (kernel.shape.size() != 5 || kernel.shape[4] == 1 || !(is_tf32 || kernel.dtype.ends_with("float16")))
    return std::nullopt;
  return seconds_at(machine.matmul_rate, static_cast<double>(kernel.flops)) /
             (is_tf32 ? kTf32ShareOf16Bit : 1) +
         seconds_at(machine.strided_rate, kLayoutPasses * kernel.bytes.real());
}

double roofline_seconds(const Kernel& kernel, const Machine& machine) {
  if (kernel.library == KernelLibrary::Ggml)
    return ggml_seconds(kernel, machine, ggml_float_rate(kernel, machine));
  const double rate = arithmetic_rate(kernel, machine);
  const double flops = executed_flops(kernel, machine);
  double seconds = std::max(rate > 0 ? flops / rate : 0, memory_seconds(kernel, machine));
  if (const std::optional<double> large = large_convolution_seconds(kernel, machine))
    seconds = std::lerp(seconds, *large, std::min(1.0, flops / kLargeConvolutionFlops));
  return machine.kernel_latency.value + seconds +
         seconds_at(machine.memory_rate, unfused_traffic(kernel, machine));
}

double slowdown(const Figure& from, const Figure& to) { return seconds_at(to, from.value); }

double rescaled_seconds(const Kernel& kernel, double measured, const Machine& from, const Machine& to) {
  // A trace's kernel shows neither its FLOPs nor its bytes, so each is taken to bound half of its time.
  if (kernel.flops == 0 && kernel.bytes == Bytes(0)) {
    if (from.matmul_rate.value == 0) return measured;
    return measured *
           (slowdown(from.matmul_rate, to.matmul_rate) + slowdown(from.memory_rate, to.memory_rate)) / 2;
  }
  const double there = roofline_seconds(kernel, from);
  const double here = roofline_seconds(kernel, to);
  if (there == 0) return here;
  if (measured <= there) return here * measured / there;
  // Time beyond the roofline is mostly traffic that the kernel's description leaves out.
  return here + (measured - there) * slowdown(from.memory_rate, to.memory_rate);
}

double unscaled_nanoseconds(const Kernel& kernel, const Machine& machine) {
  if (!kernel.measured) return 1e9 * roofline_seconds(kernel, machine);
  if (!machine.timed_on) return kernel.measured->real();
  return 1e9 * rescaled_seconds(kernel, to_seconds(*kernel.measured), *machine.timed_on, machine);
}

}  // namespace

bool has_bf16(const Machine& machine) {
  return machine.compute_capability == 0 || machine.compute_capability >= kAmpere;
}

Nanoseconds kernel_time(const Kernel& kernel, const Machine& machine) {
  return Nanoseconds::rounded(unscaled_nanoseconds(kernel, machine) * machine.compute_scale.value);
}

Bytes kernel_workspace(const Kernel& kernel, const Machine& machine) {
  if (!machine.caching_allocators || kernel.library == KernelLibrary::Ggml) return Bytes(0);
  if (is_unfused_attention(kernel, machine)) {
    const double operands =
        extent(kernel, 0) * extent(kernel, 1) * (extent(kernel, 2) + extent(kernel, 3)) * extent(kernel, 4);
    return Bytes::rounded(kHeldBytesPerScore * scores_of(kernel) + kHeldBytesPerOperandElement * operands);
  }
  if (kernel.kind != KernelKind::Convolution) return Bytes(0);
  if (lacks_bf16(kernel, machine)) return Bytes::rounded(unfolded_bytes(kernel, machine));
  if (!kernel.dtype.ends_with("float16")) return Bytes(0);
  // A measured convolution's launches are its layout copies. An estimated one's are equal parts, such as
  // tiles.
  return kernel.measured ? kernel.bytes : Bytes(kernel.bytes.count() / std::max(1, kernel.launches));
}

}  // namespace offsim
