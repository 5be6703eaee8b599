#include "offsim/workloads/language/ggml_cost.hpp"

#include <algorithm>
#include <cmath>

#include "offsim/workloads/quantization/gguf_types.hpp"

// The kernels are those of ggml/src/ggml-cuda in llama.cpp. docs/appendix/published.md says how well this
// does.
namespace offsim {
namespace {

constexpr double kMostVectorTokens = 8;  // MMVQ_MAX_BATCH_SIZE; more go through the tiles of mmq.cuh
constexpr double kWidestTileTokens = 128;
constexpr double kTileTokenStep = 8;
// Before Blackwell, which multiplies it as it is, MXFP4 is looked up in a table (gpt-oss-20b in llama.cpp
// pull 20586).
constexpr double kMxfp4Times = 1.9;
constexpr int kFirstWithFp4 = 100;
// The blocks of K-quants and I-quants have scales within scales; Q4_K_M against Q4_0 in the published runs.
constexpr std::int64_t kSuperblockElements = 256;
constexpr double kSuperblockTimes = 1.2;

// A kernel's loads make shorter requests than a copy engine's. The share is that of the one report that we
// have (dphnAI/sonar pull 598), which does not name its slot.
constexpr double kInPlaceShareOfPcie = 0.57;
constexpr double kSlowestCoherentLink = 100e9;  // bytes a second

bool is_product_of_blocks(const Kernel& kernel) {
  if (kernel.kind != KernelKind::Matmul || kernel.shape.size() != 4) return false;
  const GgufType* type = find_gguf_type(kernel.dtype);
  return type != nullptr && type->block_elements > 1;
}

double times_as_long_as_q4_0(const Kernel& kernel, const Machine& machine) {
  if (kernel.dtype == "mxfp4") return machine.compute_capability < kFirstWithFp4 ? kMxfp4Times : 1;
  return find_gguf_type(kernel.dtype)->block_elements == kSuperblockElements ? kSuperblockTimes : 1;
}

// A tile is as wide as the batch, if it can be, however few of the batch's tokens chose the expert. So each
// expert that is read costs one tile at least, and half a tile more than it needs on average.
double flops_of_whole_tiles(const Kernel& kernel) {
  const auto flops = static_cast<double>(kernel.flops);
  const auto tokens = static_cast<double>(kernel.shape[1]);
  if (kernel.experts == 0 || tokens <= kMostVectorTokens) return flops;
  const double width = std::min(kWidestTileTokens, std::ceil(tokens / kTileTokenStep) * kTileTokenStep);
  const double one_tile_each = 2 * width * kernel.experts * static_cast<double>(kernel.shape[2]) *
                               static_cast<double>(kernel.shape[3]);
  return tokens <= width ? one_tile_each : std::max(one_tile_each, flops + one_tile_each / 2);
}

}  // namespace

double ggml_seconds(const Kernel& kernel, const Machine& machine, double float_rate) {
  const auto flops = static_cast<double>(kernel.flops);
  const double latency = machine.ggml_latency.value * kernel.launches;
  const double reading =
      seconds_at(machine.ggml_memory_share, seconds_at(machine.memory_rate, kernel.bytes.real()));
  if (!is_product_of_blocks(kernel) || machine.compute_capability == 0)
    return latency + std::max(reading, float_rate > 0 ? flops / float_rate : 0);
  // A thread block unpacks a tile and then multiplies it, so the two times add up.
  const double multiplying =
      seconds_at(machine.ggml_matmul_share, seconds_at(machine.matmul_rate, flops_of_whole_tiles(kernel)));
  return latency + reading + multiplying * times_as_long_as_q4_0(kernel, machine);
}

Nanoseconds time_over_link(Bytes bytes, const Machine& machine) {
  const bool is_pcie =
      machine.compute_capability > 0 && machine.pinned_upload_rate.value < kSlowestCoherentLink;
  return from_seconds(seconds_at(machine.pinned_upload_rate, bytes.real()) /
                      (is_pcie ? kInPlaceShareOfPcie : 1));
}

}  // namespace offsim
