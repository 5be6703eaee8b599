#include "fake_gpu.hpp"

#include "../contract.hpp"
#include "../fixtures.hpp"
#include "installed.hpp"
#include "offsim/core/error.hpp"
#include "offsim/replay/cuda/cuda_backend.hpp"
#include "offsim/replay/cuda/kernel_plan.hpp"
#include "offsim/replay/replay.hpp"
#include "offsim/schedules/schedule.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

using fake::Installed;
using fake::open;
using fake::Order;

constexpr ReplayOptions kOneRun{.repeats = 1, .verify = false, .time_groups = false};

// Kernels sized for this rate are small enough for the CPU.
Machine slow_machine() {
  Machine machine = preset("ideal");
  machine.matmul_rate.value = 1e9;
  return machine;
}

Program without_waits_on(Program program, bool compute_stream) {
  for (Body& body : program.bodies) {
    std::erase_if(body.ops, [&](const Op& each) {
      const auto* wait = std::get_if<op::StreamWait>(&each);
      return wait != nullptr && (wait->stream == kComputeStream) == compute_stream;
    });
  }
  return program;
}

}  // namespace

TEST_CASE("the CUDA back end keeps the contract in whatever order streams run") {
  const Order order = GENERATE(Order::Lazy, Order::CopiesFirst, Order::KernelsFirst, Order::Random);
  CAPTURE(order);
  const Installed gpu({.order = order});
  const auto backend = open();
  check_device_contract(*backend, slow_machine());
  check_replay_contract(*backend, slow_machine());
}

TEST_CASE("a missing wait changes the output when the other stream gets ahead") {
  const bool kernels_race = GENERATE(true, false);
  const Installed gpu({.order = kernels_race ? Order::KernelsFirst : Order::CopiesFirst});
  const auto backend = open();
  const Workload workload = equal_blocks(5, "4000", 0.01);
  Replayer replayer(*backend, workload, slow_machine());
  const Program safe = lower(workload, "prefetch");
  CHECK(replayer.replay(safe, kOneRun).outputs_match);
  const Replay racing = replayer.replay(without_waits_on(safe, kernels_race), kOneRun);
  CHECK_FALSE(racing.prediction.hazards.empty());
  CHECK_FALSE(racing.outputs_match);
}

TEST_CASE("the failure of any one CUDA call is reported, and leaks nothing") {
  const Workload workload = equal_blocks(1, "100", 0.001, 1);
  const auto use_everything = [&] {
    const auto backend = open();
    Replayer replayer(*backend, workload, slow_machine());
    replayer.replay(lower(workload, "prefetch"), {.repeats = 1, .time_groups = false});
  };
  fake::install({});
  use_everything();
  const std::int64_t calls = fake::calls_made();
  // Most calls are the same few, repeated for timing.
  std::vector<std::int64_t> unreported;
  for (std::int64_t call = 0; call < calls; call += call < 100 || call > calls - 250 ? 1 : 47) {
    const Installed gpu({.failing_call = call});
    try {
      use_everything();
      unreported.push_back(calls - call);
    } catch (const std::runtime_error&) {
      continue;  // reported, as it should be
    }
  }
  // An executor's destructor waits once more for streams that are idle: one for the reference, two here.
  CAPTURE(unreported);
  CHECK(unreported.size() <= 3);
}

TEST_CASE("opening the CUDA back end says what is missing") {
  const auto check = [](const fake::Gpu& described, const std::string& words) {
    const Installed gpu(described);
    CHECK_THROWS_AS(open(), Unavailable);
    CHECK_THROWS_WITH(open(), Says(words));
  };
  check({.driver_version = 0}, "no NVIDIA driver");
  check({.driver_version = 11040}, "supports CUDA 11.4");
  check({.devices = 0}, "no CUDA-capable device");
  check({.capability = 70}, "too old");
}

TEST_CASE("a model larger than the GPU is compared with a blocking schedule") {
  // The back end keeps 256 MiB free, and cuBLASLt's workspace takes 32 MiB.
  const Installed gpu({.memory = (kMiB * 288).count() + 100'000});
  const auto backend = open();
  const Workload workload = equal_blocks(20, "10000", 0.01, 1);
  const Replay replay =
      Replayer(*backend, workload, slow_machine()).replay(lower(workload, "prefetch"), kOneRun);
  CHECK_THAT(replay.reference, Says("blocking"));
  CHECK(replay.outputs_match);
}

TEST_CASE("the replayer's machine has no caching allocator and measured call costs") {
  const Installed gpu({});
  Machine target = preset("h100");
  target.matmul_rate.value = 1e9;
  const Workload workload = equal_blocks(2, "100", 0.01);
  const Machine machine = open()->prepare(workload, target).machine;
  CHECK_FALSE(machine.caching_allocators);
  CHECK(machine.launch_cost.basis == Basis::Measured);
  CHECK(machine.copy_call_cost.basis == Basis::Measured);
  CHECK(machine.device_memory == kGiB);
}

TEST_CASE("a replay beyond the pinning limit says what to lower") {
  const Installed gpu({.pinned_limit = 200'000});
  const auto backend = open();
  const Workload workload = equal_blocks(5, "100kB", 0.01, 1);
  Replayer replayer(*backend, workload, slow_machine());
  CHECK_THROWS_WITH(replayer.replay(lower(workload, "prefetch"), kOneRun),
                    Says("cudaHostAlloc") && Says("lower --scale"));
}

TEST_CASE("a layer-table row becomes products that take its time, less the reading of its weight") {
  const double milliseconds = GENERATE(1.02, 3.0, 500.0);
  const Kernel row{
      .kind = KernelKind::Matmul, .dtype = "uint8", .measured = from_seconds(milliseconds / 1e3)};
  double flops = 0;
  for (const cuda::Launch& each :
       cuda::plan_kernel(row, Bytes(1'000'000'000), {.product_rate = 1e14, .memory_rate = 1e12}).launches) {
    const cuda::ProductShape& shape = std::get<cuda::launch::Multiply>(each).shape;
    flops += 2 * static_cast<double>(shape.m * shape.n * shape.k);
  }
  CHECK(flops == Approx((milliseconds - 1) * 1e11).epsilon(0.005));
}

TEST_CASE("Flux's attention holds a quarter of its scores at a time") {
  const Kernel kernel{.kind = KernelKind::Attention, .dtype = "bfloat16", .shape = {1, 24, 4608, 4608, 128}};
  CHECK(cuda::plan_kernel(kernel, {}, {}).tile == std::int64_t{24} * 4608 * 4608 / 4);
}

}  // namespace offsim
