#include "offsim/replay/replay.hpp"
#include "offsim/core/spans.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "fixtures.hpp"
#include "lagging_backend.hpp"
#include "offsim/core/error.hpp"
#include "offsim/replay/groups.hpp"
#include "offsim/replay/scale.hpp"
#include "offsim/replay/weight_contents.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/load.hpp"
#include "support/catch.hpp"

namespace offsim {

TEST_CASE("a scale shrinks tensors, copies and kernel times alike") {
  const Workload workload = equal_blocks(3, "1MB", 4);
  Machine machine = preset("ideal");
  machine.compute_scale = exact(2, Basis::Given, "");
  const Workload scaled = scale_workload(workload, machine, 0.01);
  CHECK(bytes_of_tensors(scaled) == Bytes(30'000));
  CHECK(kernel_time(scaled.kernels.front(), machine) == Nanoseconds(80'000));
  const Program program = scale_program(lower(workload, "prefetch:group=3,flat=true"), scaled, 0.01);
  CHECK(count_operations(program).passes.front().h2d_bytes == Bytes(30'000));
}

TEST_CASE("no tensor is scaled away, and a scale outside 0 to 1 is refused") {
  const Workload workload = equal_blocks(3, "10", 1);
  CHECK(bytes_of_tensors(scale_workload(workload, preset("ideal"), 1e-6)) == Bytes(3));
  for (const double scale : {0.0, 1.5})
    CHECK_THROWS_WITH(scale_workload(workload, preset("ideal"), scale), Says("--scale"));
}

TEST_CASE("the host's own scale is a round fraction that makes the replay small and short") {
  CHECK(host_scale(equal_blocks(24, "1GB", 1), preset("ideal")) == 0.002);
  CHECK(host_scale(equal_blocks(1, "100MB", 0, 10), preset("ideal")) == 0.1);
  CHECK(host_scale(equal_blocks(3, "1kB", 1000), preset("ideal")) == 0.003);
  CHECK(host_scale(equal_blocks(3, "1kB", 1), preset("ideal")) == 1);
}

TEST_CASE("weights depend on the seed and the tensor, and floats are small") {
  Workload workload = equal_blocks(2, "4000", 0);
  for (Tensor& tensor : workload.tensors) tensor.dtype = "float32";
  const WeightContents weights(workload, 1);
  const TensorId first(0);
  CHECK(std::memcmp(weights.of(first), WeightContents(workload, 1).of(first), 4000) == 0);
  CHECK(std::memcmp(weights.of(first), WeightContents(workload, 2).of(first), 4000) != 0);
  CHECK(std::memcmp(weights.of(first), weights.of(TensorId(1)), 4000) != 0);
  std::vector<float> values(1000);
  std::memcpy(values.data(), weights.of(first), 4000);
  CHECK(std::all_of(values.begin(), values.end(), [](float value) {
    return std::abs(value) >= 1.0F / 128 && std::abs(value) < 1.0F / 32;
  }));
}

TEST_CASE("a replay that would not fit RAM is refused before anything is allocated") {
  const auto backend = make_host_backend();
  CHECK_THROWS_WITH(Replayer(*backend, equal_blocks(100, "1000GB", 1), preset("ideal")),
                    Says("of RAM") && Says("lower --scale"));
}

TEST_CASE("a replay whose timeline would not fit RAM is refused") {
  const Workload workload = equal_blocks(5000, "1", 0, 1'000'000);
  const auto backend = make_host_backend();
  Replayer replayer(*backend, workload, preset("ideal"));
  CHECK_THROWS_WITH(replayer.replay(lower(workload, "resident")), Says("of RAM") && Says("lower --steps"));
}

TEST_CASE("a schedule that does not fit the device is refused before the reference runs") {
  const Workload workload = equal_blocks(8, "10kB", 0);
  LaggingBackend backend(Lagging::ComputeStream, Bytes(30'000));
  Replayer replayer(backend, workload, preset("ideal"));
  CHECK_THROWS_WITH(replayer.replay(lower(workload, "resident")), Says("of device memory"));
  CHECK(backend.peak_device() == Bytes(0));
}

TEST_CASE("a replay that would run for more than a day is refused") {
  const Workload workload = equal_blocks(2, "10kB", 1e8);
  const auto backend = make_host_backend();
  Replayer replayer(*backend, workload, preset("ideal"));
  CHECK_THROWS_WITH(replayer.replay(lower(workload, "resident")), Says("the limit is a day"));
}

TEST_CASE("a model larger than the device is compared with blocking uploads, within the device's memory") {
  const Workload workload = equal_blocks(8, "10kB", 0);
  LaggingBackend backend(Lagging::ComputeStream, Bytes(30'000));
  Replayer replayer(backend, workload, preset("ideal"));
  const Replay replay = replayer.replay(
      lower(workload, "diffusers:offload_type=leaf_level,use_stream=true,record_stream=true"));
  CHECK_THAT(replay.reference, Says("blocking"));
  CHECK(replay.outputs_match);
  CHECK(backend.peak_device() <= Bytes(30'000));
  CHECK_THROWS_WITH(replayer.replay(lower(workload, "resident")), Says("of device memory"));
}

TEST_CASE("the prediction that a replay reports is the one made before anything ran") {
  const Workload workload = equal_blocks(4, "10kB", 0.01);
  const auto backend = make_host_backend();
  Replayer replayer(*backend, workload, preset("rtx-4090"));
  const Program program = lower(workload, "prefetch");
  const Nanoseconds before = replayer.predict(program).timing.total;
  const Replay replay = replayer.replay(program, {.repeats = 2, .time_groups = false});
  CHECK(replay.prediction.timing.total == before);
  CHECK(replayer.predict(program).timing.total == before);
  CHECK(replay.fastest <= replay.measured);
  CHECK(replay.measured <= replay.slowest);
}

TEST_CASE("a trace holds every kernel and upload twice, predicted and measured") {
  const Workload workload = equal_blocks(4, "10kB", 0.01, 3);
  const auto backend = make_host_backend();
  const Replay replay = Replayer(*backend, workload, preset("ideal"))
                            .replay(lower(workload, "prefetch"), {.repeats = 1, .trace = true});
  const Timeline& timeline = replay.timeline;
  const Table<TrackId, Track> tracks = tracks_of(timeline);
  CHECK_THAT(timeline.source, Says("on the host"));
  for (const char* side : {"predicted ", "measured "}) {
    for (const SpanKind kind : {SpanKind::Kernel, SpanKind::Upload}) {
      CHECK(std::ranges::count_if(spans_of(timeline), [&](const Span& span) {
              const Track& track = tracks[span.track];
              return span.kind == kind && track.kind == TrackKind::Stream && track.name.starts_with(side) &&
                     span.end > span.start;
            }) == 12);
    }
  }
  CHECK(replay.groups.size() == 4);
  CHECK(std::ranges::count_if(timeline.kernels, [&](const recorded::Kernel& kernel) {
          const recorded::Call& call = timeline.calls[kernel.call];
          return timeline.names[timeline.threads[call.thread].name] == "measured host" &&
                 timeline.names[call.name] == "cudaLaunchKernel" && call.end >= call.start;
        }) == 12);
}

TEST_CASE("groups are charged the time since the group before, and the largest difference comes first") {
  const Workload workload = equal_blocks(2, "10MB", 1);
  const Program program = lower(workload, "resident");
  Timeline predicted;
  simulate(workload, program, preset("ideal"), &predicted);
  const Nanoseconds ms(1'000'000);
  const auto groups =
      compare_groups(find_group_calls(workload, program), predicted, {ms, ms * 4, ms * 5, ms * 7});
  REQUIRE(groups.size() == 2);
  CHECK(groups[0].name == "blocks.1");
  CHECK(groups[0].time.predicted == ms * 2);
  CHECK(groups[0].time.measured == ms * 5);
  CHECK(groups[1].time.measured == ms * 2);
}

TEST_CASE("the groups of Flux are its blocks and the layers beside them") {
  const Workload workload = load_workload("flux-dev/transformer");
  const GroupCalls calls = find_group_calls(workload, lower(workload, "resident"));
  const std::set<std::string> names(calls.names.begin(), calls.names.end());
  CHECK(std::count_if(names.begin(), names.end(), [](const std::string& name) {
          return name.find("transformer_blocks.") != std::string::npos;
        }) == 19 + 38);
  CHECK(names.contains("x_embedder"));
}

}  // namespace offsim
