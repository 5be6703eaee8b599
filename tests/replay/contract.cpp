#include "contract.hpp"

#include <algorithm>

#include "fixtures.hpp"
#include "offsim/core/spans.hpp"
#include "offsim/replay/replay.hpp"
#include "offsim/schedules/schedule.hpp"
#include "split_layer.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

constexpr Bytes kSize{4099};  // ends in the middle of a word
constexpr StreamId kFirst{1};
constexpr StreamId kSecond{2};

// A prepared back end with a few blocks.
class Bench {
 public:
  Bench(Backend& tested, const Machine& target) : backend(tested) {
    backend.prepare(workload_, target);
    restart();
    for (std::int64_t index = 0; index < kSize.count(); ++index) source[index] = std::byte(index % 61);
  }
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;
  ~Bench() {
    backend.release(Memory::Device, device, kSize * 2);
    for (std::byte* block : {source, result}) backend.release(Memory::Pinned, block, kSize);
  }

  void restart() { backend.begin_run(3); }
  void upload(StreamId stream, int offset = 0) {
    backend.copy({Direction::Upload, device + offset, source, kSize}, stream);
  }
  void download(StreamId stream) { backend.copy({Direction::Download, result, device, kSize}, stream); }
  [[nodiscard]] bool came_back() const { return std::equal(source, source + kSize.count(), result); }

  std::uint64_t output_of(const std::vector<int>& kernels, int offset = 0) {
    restart();
    upload(kComputeStream, offset);
    for (const int kernel : kernels) {
      const WeightView weight{TensorId(kernel), device + offset, kSize};
      backend.launch(KernelId(kernel), {&weight, 1});
    }
    backend.host_wait(kComputeStream);
    return backend.output();
  }

  Backend& backend;
  std::byte* device = backend.allocate(Memory::Device, kSize * 2);
  std::byte* source = backend.allocate(Memory::Pinned, kSize);
  std::byte* result = backend.allocate(Memory::Pinned, kSize);

 private:
  Workload workload_ = two_kernels();

  static Workload two_kernels() {
    // Enough steps that the host back end's shortest run leaves each kernel brief.
    Workload workload = equal_blocks(2, std::to_string(kSize.count()), 0.01, 500);
    REQUIRE(workload.kernels.size() == 2);
    return workload;
  }
};

void check_streams(Bench& bench) {
  Backend& backend = bench.backend;
  const DeviceEvent event = backend.create_event(false);
  const auto clear = [&] {
    backend.poison(bench.device, kSize, kFirst);
    bench.download(kFirst);
    backend.host_wait(kFirst);
    CHECK(std::count(bench.result, bench.result + kSize.count(), kPoison) == kSize.count());
  };
  {
    INFO("work on one stream runs in order");
    clear();
    bench.upload(kFirst);
    bench.download(kFirst);
    backend.host_wait(kFirst);
    CHECK(bench.came_back());
  }
  {
    INFO("a stream waits for the record before its wait, and not for a later one");
    clear();
    bench.upload(kFirst);
    backend.record(event, kFirst);
    backend.stream_wait(kSecond, event);
    bench.download(kSecond);
    backend.record(event, kSecond);
    backend.host_wait(event);
    CHECK(backend.done(event));
    CHECK(bench.came_back());
  }
  {
    INFO("pageable memory goes up and comes back");
    clear();
    std::vector<std::byte> up(bench.source, bench.source + kSize.count());
    std::vector<std::byte> down(up.size());
    backend.copy({Direction::Upload, bench.device, up.data(), kSize, false}, kSecond);
    backend.copy({Direction::Download, down.data(), bench.device, kSize, false}, kSecond);
    backend.copy({.pinned = false}, kSecond);
    backend.host_wait(kSecond);
    CHECK(up == down);
  }
  {
    INFO("time does not run backwards on a stream");
    const DeviceEvent before = backend.create_event(true);
    const DeviceEvent after = backend.create_event(true);
    backend.record(before, kFirst);
    bench.upload(kFirst);
    backend.record(after, kFirst);
    backend.host_wait(after);
    CHECK(backend.elapsed(before, after) >= Nanoseconds(0));
  }
}

void check_output(Bench& bench) {
  const std::uint64_t expected = bench.output_of({0, 1});
  CHECK(bench.output_of({0, 1}) == expected);
  CHECK(bench.output_of({0, 1}, 3) == expected);
  CHECK(bench.output_of({1, 0}) != expected);
  CHECK(bench.output_of({0}) != expected);
  for (const int index : {0, 1, 7, 2047, 2048, 4095, 4098}) {
    for (const std::byte bit : {std::byte{0x01}, std::byte{0x80}}) {
      INFO("byte " << index);
      bench.source[index] ^= bit;
      CHECK(bench.output_of({0, 1}) != expected);
      bench.source[index] ^= bit;
    }
  }

  INFO("a NaN does not hide the bytes after it");
  std::fill_n(bench.source, 64, kPoison);
  const std::uint64_t with_nan = bench.output_of({0, 1});
  bench.source[100] ^= std::byte{1};
  CHECK(bench.output_of({0, 1}) != with_nan);
}

}  // namespace

const std::vector<std::string>& safe_schedules() {
  static const std::vector<std::string> schedules{
      "resident",
      "prefetch",
      "prefetch:group=2,depth=2,streams=2,wrap=true,flat=true",
      "prefetch:resident=2,wait=host",
      "diffusers:offload_type=block_level,num_blocks_per_group=2",
      "diffusers:offload_type=block_level,num_blocks_per_group=2,disk=true",
      "diffusers:offload_type=leaf_level,use_stream=true,record_stream=true",
      "diffusers:offload_type=leaf_level,use_stream=true,low_cpu_mem_usage=true",
      "accelerate-model",
      "accelerate-sequential",
  };
  return schedules;
}

void check_device_contract(Backend& backend, const Machine& target) {
  Bench bench(backend, target);
  check_streams(bench);
  check_output(bench);
}

void check_replay_contract(Backend& backend, const Machine& target) {
  for (const double scale : {1.0, 0.013}) {
    INFO("kernels on the CPU and over the link, ranges, a pool and state, at a scale of " << scale);
    const SplitLayer layer;
    const Replay replay = Replayer(backend, layer.workload, layer.program, target, scale)
                              .replay(layer.program, {.repeats = 1, .trace = true});
    CHECK(replay.prediction.hazards.empty());
    CHECK(replay.outputs_match);
    CHECK(std::ranges::count(spans_of(replay.timeline), SpanKind::CpuKernel, &Span::kind) == 2L * 3);
  }

  const Workload workload = equal_blocks(5, "40001", 0.01);
  Replayer replayer(backend, workload, target);
  const ReplayOptions quick{.repeats = 1, .time_groups = false};
  for (const std::string& schedule : safe_schedules()) {
    INFO(schedule);
    const Replay replay = replayer.replay(lower(workload, schedule), quick);
    CHECK(replay.prediction.hazards.empty());
    CHECK(replay.outputs_match);
    REQUIRE(replay.passes.size() == 2);
    CHECK(replay.passes[0].measured + replay.passes[1].measured == replay.measured);
  }

  {
    INFO("a reader stages weights from files and from pageable memory");
    const Replay replay =
        replayer.replay(lower(workload, plan_with_reader(100'000)), {.repeats = 1, .trace = true});
    CHECK(replay.prediction.hazards.empty());
    CHECK(replay.outputs_match);
    const Table<TrackId, Track> tracks = tracks_of(replay.timeline);
    CHECK(std::ranges::count_if(spans_of(replay.timeline), [&](const Span& span) {
            return tracks[span.track].name == "measured reader";
          }) == 2L * 5);
  }

  INFO("a weight that is not on the device changes the output");
  Program absent = lower(workload, "resident");
  absent.bodies.front().reads.back().buffer = {};
  CHECK_FALSE(replayer.replay(absent, quick).outputs_match);
}

}  // namespace offsim
