#include "by_hand.hpp"
#include "offsim/schedules/plan/plan.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/workloads/quantization/weight_storage.hpp"
#include "offsim/workloads/recorded_on.hpp"
#include "support/catch.hpp"

namespace offsim::by_hand {
namespace {

Workload pretrained_blocks(int count, int megabytes, int steps) {
  Workload workload = blocks(count, megabytes, 0, steps);
  workload.libraries["diffusers"] = "0.43.0";
  return workload;
}

// The system keeps 7 MB, and the process takes 3.
Machine computer_with(Bytes ram) {
  Machine machine = ideal();
  machine.ram = ram;
  machine.system_ram = kMB * 7;
  machine.process_ram = kMB * 3;
  machine.disk_read_rate = given(0.5e9);
  return machine;
}

}  // namespace

TEST_CASE("the system and the process take their share of the RAM, and so does the limit on pinning") {
  const Workload table = blocks(4, 10, 1, 2);
  const Prediction just = predict(table, "accelerate-sequential", computer_with(kMB * 50));
  CHECK(just.fits);
  CHECK(just.timing.peak_host == kMB * 43);
  CHECK(just.timing.peak_mapped == Bytes(0));
  for (const int ram : {49, 5}) {
    const Shortfall lack = predict(table, "accelerate-sequential", computer_with(kMB * ram)).shortfalls.at(0);
    CHECK(std::tuple(lack.pool, lack.limit, lack.over) ==
          std::tuple(MemoryPool::Ram, kMB * ram, kMB * (50 - ram)));
  }

  Machine machine = computer_with(kMB * 100);
  machine.pinnable_share = 0.25;
  const Shortfall lack = predict(table, "prefetch", machine).shortfalls.at(0);
  CHECK(std::pair(lack.pool, lack.over) == std::pair(MemoryPool::Pinned, kMB * 15));
  machine.pinned_limit = kMB * 40;
  CHECK(predict(table, "prefetch", machine).fits);
}

TEST_CASE("mapped weights need no RAM, but are read again from the disk if it cannot cache them") {
  const Workload workload = pretrained_blocks(4, 10, 3);
  const Prediction cached = predict(workload, "accelerate-sequential", computer_with(kMB * 50));
  CHECK(std::pair(cached.timing.peak_host, cached.timing.peak_mapped) == std::pair(kMB * 3, kMB * 40));
  CHECK(cached.step == kMs * 40);
  CHECK(cached.notes.empty());

  const Prediction short_of_ram = predict(workload, "accelerate-sequential", computer_with(kMB * 45));
  CHECK(short_of_ram.fits);
  CHECK(short_of_ram.timing.peak_resident == kMB * 38);
  CHECK(short_of_ram.step == kMs * (40 + 80));
  CHECK_THAT(short_of_ram.notes.at(0), Says("read from the disk"));
}

TEST_CASE("a file stays mapped beside the copies until its last tensor is replaced") {
  const Timing leaves = predict(pretrained_blocks(4, 10, 2), "diffusers:offload_type=leaf_level").timing;
  CHECK(std::pair(leaves.peak_host, leaves.peak_mapped) == std::pair(kMB * 40, kMB * 40));
  CHECK(leaves.peak_resident == kMB * (30 + 40));

  const Timing resident = predict(pretrained_blocks(8, 4000, 1), "resident").timing;
  CHECK(std::pair(resident.peak_host, resident.peak_mapped) ==
        std::pair(Bytes(0), kMB * 8000));  // two to a shard
}

TEST_CASE("weights that loading converts are copies, which no plan can leave on the disk") {
  Workload workload = pretrained_blocks(4, 10, 2);
  Machine machine = computer_with(kMB * 25);
  machine.device_memory = kMB * 20;
  const PlanOutcome mapped = find_plan(workload, machine, {});
  REQUIRE(mapped.plan);
  CHECK(mapped.prediction.timing.peak_host <= kMB * 18);

  set_weight_storage(workload, "fp8");
  machine.device_memory = kMB * 10;
  CHECK(predict(workload, "accelerate-sequential", machine).timing.peak_host == kMB * (3 + 20));
  const PlanOutcome copied = find_plan(workload, machine, {});
  CHECK_FALSE(copied.plan);
  CHECK(copied.needs.ram >= kMB * 30);
  machine.ram = copied.needs.ram;
  CHECK(find_plan(workload, machine, {}).plan);
}

TEST_CASE("bitsandbytes loads every weight through the device, whatever is offloaded later") {
  Workload workload = pretrained_blocks(4, 10, 1);
  workload.components.front().quantization = {.type = "4bit"};
  Machine machine = ideal();
  machine.device_memory = kMB * 39;
  const Prediction offloaded = predict(workload, "accelerate-sequential", machine);
  CHECK(offloaded.shortfalls.at(0).stage == "set-up");
  CHECK(std::pair(offloaded.timing.peak_device, offloaded.timing.peak_host) == std::pair(kMB * 40, kMB * 40));
  CHECK(predict(workload, "resident").timing.peak_host == Bytes(0));
}

TEST_CASE("a copy-back faults in no pages where malloc has kept a small block") {
  const auto step_with = [](int megabytes, const std::string& schedule) {
    Machine machine = ideal();
    machine.first_touch_rate = given(1e9);
    machine.heap_block_limit = kMB * 32;
    return predict(blocks(4, megabytes, 0, 3), schedule, machine).step;
  };
  CHECK(step_with(20, "diffusers:offload_type=leaf_level") == kMs * 80 * 2);
  CHECK(step_with(40, "diffusers:offload_type=leaf_level") == kMs * 160 * 3);
  CHECK(step_with(20, "diffusers:num_blocks_per_group=4") ==
        kMs * 80 * 3);  // freed together, they are trimmed
}

TEST_CASE("quantised tensors cost Python time in each product and each move") {
  Workload workload = blocks(4, 10, 0, 1);
  for (Tensor& tensor : workload.tensors) tensor.elements = tensor.bytes.count();
  for (Kernel& kernel : workload.kernels) kernel.kind = KernelKind::Matmul;
  Machine machine = ideal();
  machine.quantized_call_cost = given(1e-3);
  machine.quantized_tensor_cost = given(2e-3);
  CHECK(predict(workload, "accelerate-sequential", machine).timing.total == kMs * 40);
  workload.components.front().quantization = {.type = "int8"};
  CHECK(predict(workload, "accelerate-sequential", machine).timing.total == kMs * (40 + 4 * 3));
}

TEST_CASE("a trace without activations can show that a schedule does not fit, but not that it does") {
  Workload workload = blocks(4, 10, 1, 1);
  Machine machine = ideal();
  machine.device_memory = kMB * 40;
  CHECK(predict(workload, "resident", machine).fit_is_known);
  workload.recorded_on = kRecordedInTrace;
  CHECK_FALSE(predict(workload, "resident", machine).fit_is_known);
  machine.device_memory = kMB * 39;
  const Prediction too_large = predict(workload, "resident", machine);
  CHECK((too_large.fit_is_known && !too_large.fits));
}

}  // namespace offsim::by_hand
