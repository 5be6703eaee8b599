#include "offsim/workloads/kernel_cost.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

// Milliseconds for a TFLOP, on a card of 100 TFLOP/s in 16 bits and 10 in fp32.
double teraflop_ms(int capability, KernelKind kind, const std::string& dtype) {
  Machine machine{.compute_capability = capability};
  machine.matmul_rate = machine.attention_rate = machine.convolution_rate = exact(100e12, Basis::Given, "");
  machine.fp32_rate = exact(10e12, Basis::Given, "");
  Kernel kernel;
  kernel.kind = kind;
  kernel.dtype = dtype;
  kernel.flops = 1'000'000'000'000;
  if (kind == KernelKind::Attention) kernel.shape = {1, 8, 4096, 4096, 64};
  return 1e3 * to_seconds(kernel_time(kernel, machine));
}

}  // namespace

TEST_CASE("from Ampere on, fp32 convolutions use TF32 and fp32 products do not") {
  CHECK(teraflop_ms(86, KernelKind::Convolution, "float32") == Approx(20));
  CHECK(teraflop_ms(86, KernelKind::Matmul, "float32") == Approx(100));
  CHECK(teraflop_ms(75, KernelKind::Convolution, "float32") == Approx(100));
}

TEST_CASE("Turing has tensor cores and fused attention for fp16, and none for bf16") {
  CHECK(teraflop_ms(75, KernelKind::Matmul, "float16") == Approx(10));
  CHECK(teraflop_ms(75, KernelKind::Attention, "float16") == Approx(10));
  CHECK(teraflop_ms(75, KernelKind::Matmul, "bfloat16") >= 100);
  CHECK(teraflop_ms(75, KernelKind::Attention, "bfloat16") >= 100);
  CHECK(teraflop_ms(80, KernelKind::Matmul, "bfloat16") == Approx(10));
}

TEST_CASE("unfused attention holds its scores in fp32") {
  Kernel kernel;
  kernel.kind = KernelKind::Attention;
  kernel.dtype = "bfloat16";
  kernel.shape = {1, 8, 4096, 4096, 64};
  CHECK(kernel_workspace(kernel, preset("t4")) > Bytes(std::int64_t{4} * 8 * 4096 * 4096));
  CHECK(kernel_workspace(kernel, preset("rtx-3060")) == Bytes(0));
}

TEST_CASE("fp8 products are faster from Ada on") {
  CHECK(teraflop_ms(86, KernelKind::Matmul, "float8_e4m3fn") == Approx(10));
  CHECK(teraflop_ms(89, KernelKind::Matmul, "float8_e4m3fn") == Approx(5));
}

TEST_CASE("fp4 products are faster from Blackwell on") {
  CHECK(teraflop_ms(90, KernelKind::Matmul, "nvfp4") == Approx(10));
  CHECK(teraflop_ms(120, KernelKind::Matmul, "nvfp4") == Approx(2.5));
}

}  // namespace offsim
