#include "by_hand.hpp"
#include "offsim/sim/memory/file_cache.hpp"
#include "support/catch.hpp"

namespace offsim::by_hand {

TEST_CASE("record_stream lets frees pile up as far as the launch queue lets the host run ahead") {
  const Workload workload = blocks(20, 1, 100, 1);
  const std::string schedule = kStreamed + ",record_stream=true";
  Machine machine = ideal();
  const Prediction unbounded = predict(workload, schedule, machine);
  CHECK(unbounded.timing.peak_device == kMB * 20);
  CHECK_THAT(unbounded.notes.at(0), Says("pile up"));
  CHECK(unbounded.passes[0].peak_weight_bytes == kMB);

  machine.launch_queue = 4;  // four queued blocks, and the one being uploaded
  CHECK(predict(workload, schedule, machine).timing.peak_device == kMB * 5);
}

TEST_CASE("out of memory, the allocator waits for deferred frees before it gives up") {
  Machine machine = ideal();
  machine.device_memory = kMB * 5;
  const Prediction result = predict(blocks(20, 1, 100, 1), kStreamed + ",record_stream=true", machine);
  CHECK(result.fits);
  CHECK(result.timing.peak_device == kMB * 5);
  CHECK(result.timing.total == kMs * (2000 + 4));  // the first upload of each five is exposed
}

TEST_CASE("a schedule that does not fit is timed as if memory were unlimited") {
  const Workload workload = blocks(4, 10, 3, 2);
  Machine machine = ideal();
  machine.device_memory = kMB * 40;
  CHECK(predict(workload, "resident", machine).fits);
  machine.device_memory = kMB * 40 - Bytes(1);
  const Prediction result = predict(workload, "resident", machine);
  CHECK_FALSE(result.fits);
  CHECK(result.timing.total == kMs * 24);
  CHECK(result.timing.peak_device == kMB * 40);

  machine.ram = kMB * 39;
  CHECK_FALSE(predict(workload, "accelerate-sequential", machine).fits);
}

TEST_CASE("the context and the cuBLAS workspace count towards the device peak") {
  Machine machine = ideal();
  machine.caching_allocators = true;
  machine.context = kMiB * 100;
  machine.workspace = kMiB * 32;
  const Timing timing = predict(blocks(1, 11, 3, 1), "resident", machine).timing;
  CHECK(timing.peak_device == kMiB * (100 + 32 + 12));
  CHECK(timing.peak_allocated == kMiB * 32 + Bytes(11'000'320));  // in blocks of 512 bytes

  machine.device_memory = kMiB * 99;
  CHECK_FALSE(predict(blocks(1, 0, 3, 1), "resident", machine).fits);
}

TEST_CASE("PyTorch pins in powers of two, and keeps the blocks for reuse") {
  Machine machine = ideal();
  machine.caching_allocators = true;
  machine.pin_rate = given(16'777'216e3);  // one block of 16 MiB in a millisecond
  const Workload workload = blocks(4, 10, 3, 1);
  const Timing up_front = predict(workload, kStreamed, machine).timing;
  CHECK(up_front.peak_pinned == kMiB * 64);
  CHECK(up_front.setup == kMs * 4);

  const Timing as_needed = predict(workload, kStreamed + ",low_cpu_mem_usage=true", machine).timing;
  CHECK(as_needed.peak_pinned == kMiB * 16);
  CHECK(as_needed.split.pinning == kMs);
}

TEST_CASE("files are read from disk on every pass unless RAM can cache them") {
  Machine machine = ideal();
  machine.disk_read_rate = given(0.5e9);
  machine.disk_write_rate = given(0.25e9);
  machine.ram = kMB * 40;
  const Workload workload = blocks(4, 10, 3, 2);
  const Timing cold = predict(workload, "diffusers:disk=true", machine).timing;
  CHECK(cold.setup == kMs * 160);
  CHECK(cold.total == kMs * (2 * 4 * (20 + 10) + 3));  // each kernel but the last runs during the next read
  CHECK(cold.split.disk == kMs * (8 * 20 - 7 * 3));

  machine.ram = kGiB;
  CHECK(predict(workload, "diffusers:disk=true", machine).timing.total == kMs * 2 * 4 * 13);
}

TEST_CASE("a cold page cache costs one read of each file, and a warm one none") {
  Machine machine = ideal();
  machine.disk_read_rate = given(0.5e9);
  const Workload workload = blocks(4, 10, 3, 3);
  const auto passes = [&] { return predict(workload, "diffusers:disk=true", machine).timing.passes; };
  const Nanoseconds cached = kMs * 4 * 13;
  machine.page_cache = PageCache::Cold;
  CHECK(passes() == std::vector{kMs * (4 * 30 + 3), cached, cached});
  machine.page_cache = PageCache::Warm;
  CHECK(passes() == std::vector{cached, cached, cached});

  // The process holds the block in use. Beside it, each file drives out the one that is needed next.
  machine.ram = kMB * 50;
  CHECK(passes().back() == cached);
  machine.ram = kMB * 40;
  CHECK(passes().back() == kMs * 4 * 30);
}

TEST_CASE("the page cache drops what was unused longest, also when the process grows") {
  const Workload workload = blocks(3, 10, 1, 1);
  FileCache cache(workload, Program(), {.ram = kMB * 25});
  const auto read = [&](int tensor) {
    return cache.access({.bytes = kMB * 10, .tensors = {TensorId(tensor)}});
  };
  for (const int tensor : {0, 1, 0, 2}) read(tensor);
  CHECK(read(0) == Bytes(0));
  CHECK(read(1) == kMB * 10);
  cache.set_weights_held(kMB * 6);
  CHECK(read(1) == Bytes(0));
  CHECK(read(0) == kMB * 10);
}

TEST_CASE(
    "the set-up holds the model twice while it pins, and each pool that is short says where and by how "
    "much") {
  Machine machine = ideal();
  machine.device_memory = kMB * 15;
  machine.ram = kMB * 45;
  machine.pinned_limit = kMB * 39;
  // Two blocks are on the device. Parameters stay pageable beside their pinned copies until the first
  // offload.
  const Prediction result = predict(blocks(4, 10, 3, 3), kStreamed, machine);
  CHECK_FALSE(result.fits);
  CHECK(result.timing.setup_peak_host == kMB * 80);
  using Found = std::tuple<MemoryPool, std::string, Bytes>;
  std::vector<Found> found;
  for (const Shortfall& each : result.shortfalls) found.emplace_back(each.pool, each.stage, each.over);
  CHECK(found == std::vector<Found>{{MemoryPool::Device, "model", kMB * 5},
                                    {MemoryPool::Ram, "set-up", kMB * 35},
                                    {MemoryPool::Pinned, "set-up", kMB}});
}

TEST_CASE("blocks cached for one stream do not serve another until the cache is emptied") {
  Workload workload = blocks(1, 1, 1, 1);
  workload.stages.push_back(workload.stages.front());
  workload.stages.back().name = "second";
  Program program{.streams = {"compute", "copy"}, .stages = {{{BodyId(0)}}, {{BodyId(1)}}}};
  const BufferId buffer = program.buffers.add({.bytes = kMiB * 30});
  program.bodies = {{{op::Allocate{buffer}, op::Free{buffer}}},
                    {{op::Allocate{buffer, StreamId(1)}, op::Free{buffer}}}};
  Machine machine = ideal();
  machine.caching_allocators = true;
  machine.context = kMiB * 100;
  const Timing kept = run_engine(workload, program, machine);
  CHECK(kept.stage_peak_device == std::vector{kMiB * 130, kMiB * 160});
  CHECK(kept.stage_peak_allocated == std::vector{kMiB * 30, kMiB * 30});

  machine.device_memory = kMiB * 130;  // a full device empties the cache by itself
  CHECK(run_engine_within(workload, program, machine).value().peak_device == kMiB * 130);
  machine.device_memory = kMiB * 129;
  CHECK_FALSE(run_engine_within(workload, program, machine));
  const Shortfall shortfall = simulate(workload, program, machine).shortfalls.at(0);
  CHECK(std::pair(shortfall.stage, shortfall.at_least) == std::pair(std::string("model"), kMiB));
  CHECK(std::pair(shortfall.peak_stage, shortfall.over) == std::pair(std::string("second"), kMiB * 31));

  machine.device_memory.reset();
  program.bodies.front().ops.emplace_back(op::EmptyCache{});
  CHECK(run_engine(workload, program, machine).stage_peak_device == std::vector{kMiB * 130, kMiB * 130});
}

}  // namespace offsim::by_hand
