// Kernels on the CPU and over the link, ranges, state and native hosts, on programs written by hand.
#include "by_hand.hpp"
#include "offsim/core/spans.hpp"
#include "offsim/schedules/waste.hpp"
#include "offsim/sim/engine/engine.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "support/catch.hpp"

namespace offsim::by_hand {
namespace {

// One tensor of ten experts of 10 MB. The link moves 1 MB in a millisecond, and the RAM 4 MB.
struct TenExperts {
  static constexpr StreamId kCopy{1};
  static constexpr StreamId kCpu{2};

  explicit TenExperts(Place home = Place::PinnedPacked) {
    host = program.buffers.add({"experts", home, kMB * 100, {tensor}});
    program.loaded = {host};
    if (home == Place::Pageable) program.mapped = {host};
    machine.ram_rate = given(4e9);
  }

  SlicesId experts(int count) { return program.slices.add({0, count, 10}); }
  void launch(Kernel kernel, const Read& read, StreamId stream) {
    program.kernels.push_back(std::move(kernel));
    const KernelId id(workload.kernels.size() + program.kernels.size() - 1);
    body.ops.emplace_back(op::Launch{id, static_cast<std::int32_t>(body.reads.size()), 1, stream});
    body.reads.push_back(read);
  }
  void run_on_cpu(int count) {
    launch({.op = "experts", .bytes = kMB * 10 * count}, {tensor, host, experts(count)}, kCpu);
  }
  void upload(int count) {
    const BufferId part = program.buffers.add(
        {.name = "part", .bytes = kMB * 10 * count, .tensors = {tensor}, .slices = experts(count)});
    add(op::Allocate{part, kCopy}, op::Copy{host, part, kCopy, false}, op::Free{part});
  }
  void add(const auto&... more) { (body.ops.emplace_back(more), ...); }

  Prediction run(int steps = 1, Timeline* timeline = nullptr) {
    set_steps(workload, steps);
    program.bodies = {body};
    program.stages = {{{BodyId(0), steps}}};
    const Prediction prediction = simulate(workload, program, machine, timeline);
    CHECK(prediction.hazards.empty());
    CHECK(run_engine(workload, program, machine, {.direct_device = false, .skip_steady = false}) ==
          prediction.timing);
    return prediction;
  }

  Workload workload = parse_layer_table("name,bytes,compute_ms\nexperts,100MB,1\n", "experts.csv");
  TensorId tensor{0};
  Program program{.streams = {"compute", "copy", "cpu"}, .cpu_stream = kCpu};
  BufferId host;
  Body body;
  Machine machine = ideal();
};

}  // namespace

TEST_CASE("a token goes from the GPU to the CPU and back, and its handovers are not counted") {
  TenExperts model;
  const auto handover = [&](Place place) {
    const BufferId id = model.program.buffers.add(
        {.name = "handover", .place = place, .bytes = kMB, .contents = Contents::Handover});
    model.program.setup.ops.emplace_back(op::Allocate{id});
    return id;
  };
  const BufferId on_gpu = handover(Place::Device), on_cpu = handover(Place::PinnedPacked);
  model.launch({.measured = kMs * 3}, {.buffer = on_gpu, .kind = ReadKind::Update}, kComputeStream);
  model.add(op::Copy{on_gpu, on_cpu});
  model.run_on_cpu(2);
  model.add(op::HostWaitStream{TenExperts::kCpu}, op::Copy{on_cpu, on_gpu});
  model.body.experts_read = 2;
  model.body.experts_present = 1;

  const Prediction result = model.run(10);
  CHECK(result.timing.split ==
        TimeSplit{
            .compute = kMs * 30, .cpu_compute = kMs * 50, .exposed_upload = kMs * 10, .copy_back = kMs * 10});
  CHECK(result.counts == Counts{.experts_read = 20, .experts_present = 10});
}

TEST_CASE("the CPU and the GPU compute at the same time") {
  TenExperts model;
  model.run_on_cpu(4);
  model.add(op::Launch{KernelId(0)}, op::HostWaitStream{TenExperts::kCpu});
  CHECK(model.run().timing.split == TimeSplit{.compute = kMs, .cpu_compute = kMs * 9});
}

TEST_CASE("an upload and a kernel on the CPU share the RAM's bandwidth") {
  TenExperts model;
  SECTION("a kernel beside an earlier upload gets the 3 MB a millisecond that are left") {
    model.upload(4);
    model.run_on_cpu(6);
    const Timing timing = model.run().timing;
    CHECK(timing.split.cpu_compute == kMs * 20);
    CHECK(timing.total == kMs * 40);
  }
  SECTION("and all of it once the upload has ended") {
    model.upload(1);
    model.run_on_cpu(7);
    CHECK(model.run().timing.total == kMs * 20);  // 80 MB in all
  }
  SECTION("an upload waits while an earlier kernel takes all of it") {
    model.run_on_cpu(8);
    model.upload(1);
    CHECK(model.run().timing.total == kMs * (20 + 10));
  }
  SECTION("an upload takes its turn between kernels that were issued before it") {
    model.run_on_cpu(4);
    model.run_on_cpu(3);
    model.upload(1);
    CHECK(model.run().timing.total == kMs * 20);  // 80 MB in all
  }
  SECTION("neither is slowed where the RAM has enough for both") {
    model.machine.cpu_cores = 1;
    model.machine.core_read_rate = given(2e9);
    model.upload(4);
    model.run_on_cpu(2);
    const Timing timing = model.run().timing;
    CHECK(timing.split.cpu_compute == cpu_kernel_time(model.program.kernels.front(), model.machine));
    CHECK(timing.total == kMs * 40);
  }
}

TEST_CASE("a kernel that reads over the link takes the longer of its own time and its bytes' time") {
  const auto [own_ms, total_ms] = GENERATE(table<int, int>({{5, 20}, {30, 30}}));
  TenExperts model;
  model.launch({.measured = kMs * own_ms}, {model.tensor, model.host, model.experts(2), ReadKind::OverLink},
               kComputeStream);
  const Prediction alone = model.run(3);
  CHECK(alone.timing.split ==
        TimeSplit{.compute = kMs * own_ms * 3, .exposed_upload = kMs * (total_ms - own_ms) * 3});
  CHECK(alone.counts == Counts{.h2d_bytes = kMB * 60});

  model.upload(1);
  CHECK(model.run().timing.total == kMs * (total_ms + 10));
}

TEST_CASE("a copy of state counts as traffic, and not as weights") {
  TenExperts model;
  const BufferId whole = model.program.buffers.add(
      {.name = "cache", .place = Place::PinnedPacked, .bytes = kMB * 8, .contents = Contents::State});
  const BufferId filled =
      model.program.buffers.add({.name = "cache", .bytes = kMB * 2, .contents = Contents::State});
  model.program.setup.ops = {op::Allocate{whole}};
  model.add(op::Allocate{filled}, op::Copy{whole, filled}, op::Copy{filled, whole}, op::Free{filled});
  const Prediction result = model.run();
  CHECK(result.timing.total == kMs * 4);
  CHECK(result.counts == Counts{.h2d_bytes = kMB * 2,
                                .d2h_bytes = kMB * 2,
                                .h2d_copies = 1,
                                .d2h_copies = 1,
                                .blocking_copies = 2});
}

TEST_CASE("a native program pays its own costs and memory, and not Python's") {
  TenExperts model;
  model.program.native = true;
  model.program.in_pytorch = GENERATE(false, true);
  Machine& machine = model.machine;
  machine.caching_allocators = true;
  machine.launch_cost = machine.hook_cost = machine.device_malloc_cost = given(1);
  machine.native_launch_cost = given(0.002);
  machine.context = kMB * 600;
  machine.workspace = kMB * 8;
  machine.native_context = kMB * 300;
  machine.process_ram = kMB * 2000;
  machine.native_process_ram = kMB * 200;
  const BufferId activation = model.program.buffers.add({.name = "activation", .bytes = Bytes(1000)});
  model.add(op::HostWork{.hooks = 1}, op::Allocate{activation}, op::Launch{KernelId(0)},
            op::Free{activation});

  const Prediction result = model.run();
  const bool in_pytorch = model.program.in_pytorch;
  CHECK(result.timing.total == kMs * (2 + 1));
  CHECK(result.context == kMB * (in_pytorch ? 608 : 300));
  CHECK(result.timing.peak_device == result.context + Bytes(1000));
  CHECK(result.timing.peak_host == kMB * (100 + (in_pytorch ? 2000 : 200)));
}

TEST_CASE("ranges of a mapped tensor fault in as they are read, and only they come from the disk") {
  TenExperts model(Place::Pageable);
  model.machine.disk_read_rate = given(1e9);
  const bool on_cpu = GENERATE(true, false);
  if (on_cpu) {
    model.run_on_cpu(2);
    model.add(op::HostWaitStream{TenExperts::kCpu});
  } else {
    model.upload(2);
  }
  const Nanoseconds token = kMs * (on_cpu ? 5 : 20);
  SECTION("with room for the file, nothing does") {
    CHECK(model.run(2).timing.peak_mapped == kMB * 40);
    const Timing timing = model.run(1000).timing;
    CHECK(timing.peak_mapped == kMB * 100);
    CHECK(timing.peak_host == Bytes(0));
    CHECK(timing.total == token * 1000);
  }
  SECTION("a cold file is read once") {
    model.machine.page_cache = PageCache::Cold;
    CHECK(model.run(1000).timing.total == token * 1000 + kMs * 100);
  }
  SECTION("with room for three quarters of it, a quarter of each range does") {
    model.machine.ram = kMB * 75;
    const Timing timing = model.run(1000).timing;
    CHECK(timing.total == (token + kMs * 5) * 1000);
    CHECK(timing.split.disk == kMs * 5000);
    CHECK(timing.peak_mapped == kMB * 75);
    CHECK(timing.mapped_reads == kMB * 25);
  }
}

TEST_CASE("the steady passes of a long run on the CPU are skipped") {
  TenExperts model(Place::Pageable);
  model.machine.ram = kMB * 75;
  model.upload(1);
  model.run_on_cpu(2);
  model.add(op::HostWaitStream{TenExperts::kCpu});
  model.run(1000);
  std::size_t skipped = 0;
  run_engine(model.workload, model.program, model.machine, {.skipped_passes = &skipped});
  CHECK(skipped > 980);
}

TEST_CASE("a timeline shows the CPU's kernels on a track of their own, and as the cause of a stall") {
  TenExperts model;
  model.run_on_cpu(2);
  Timeline timeline;
  model.run(1, &timeline);
  std::vector<std::string> found;
  for (const Span& span : spans_of(timeline)) {
    if (span.end - span.start == kMs * 5 && span.kind != SpanKind::Pass)
      found.push_back(fmt::format("{}: {}", tracks_of(timeline)[span.track].name, span.name));
  }
  CHECK(found == std::vector<std::string>{"CPU: experts", "stalls: CPU compute: experts"});
  CHECK(timeline.kernels.empty());
}

TEST_CASE("each range that is uploaded and never read is wasted") {
  TenExperts model;
  const BufferId pool = model.program.buffers.add({.name = "pool", .bytes = kMB * 30});
  model.program.setup.ops = {op::Allocate{pool}};
  std::vector<BufferId> views;
  for (int expert = 0; expert < 3; ++expert) {
    views.push_back(model.program.buffers.add({.name = "expert",
                                               .bytes = kMB * 10,
                                               .tensors = {model.tensor},
                                               .inside = pool,
                                               .anywhere = true,
                                               .slices = model.program.slices.add({expert, 1, 10})}));
    model.add(op::Allocate{views.back()}, op::Copy{model.host, views.back()});
  }
  model.launch({}, {model.tensor, views[1]}, kComputeStream);
  for (const BufferId view : views) model.add(op::Free{view});
  const Prediction result = model.run(5);
  CHECK(result.timing.peak_device == kMB * 30);
  CHECK(result.counts.h2d_bytes == kMB * 150);
  CHECK(wasted_upload_bytes(model.workload, model.program) == kMB * 100);
}

}  // namespace offsim::by_hand
