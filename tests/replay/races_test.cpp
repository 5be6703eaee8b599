#include <algorithm>

#include "contract.hpp"
#include "fixtures.hpp"
#include "lagging_backend.hpp"
#include "offsim/replay/replay.hpp"
#include "offsim/schedules/schedule.hpp"
#include "split_layer.hpp"
#include "support/catch.hpp"
#include "support/random_workload.hpp"

namespace offsim {
namespace {

constexpr ReplayOptions kOnce{.repeats = 1, .time_groups = false};

bool has(const Replay& replay, HazardKind kind) {
  const std::vector<Hazard>& hazards = replay.prediction.hazards;
  return std::any_of(hazards.begin(), hazards.end(),
                     [&](const Hazard& hazard) { return hazard.kind == kind; });
}

template <class Removed>
Program without(Program program) {
  for (Body& body : program.bodies) {
    std::erase_if(body.ops, [](const Op& each) { return std::holds_alternative<Removed>(each); });
  }
  return program;
}

}  // namespace

TEST_CASE("the contract holds whichever stream lags") {
  LaggingBackend backend(GENERATE(Lagging::CopyStreams, Lagging::ComputeStream));
  check_device_contract(backend, preset("ideal"));
  check_replay_contract(backend, preset("ideal"));
  CHECK(backend.live_blocks() == 0);
}

TEST_CASE("diffusers 0.34.0 with streams gives a wrong output when copies lag, and the newest does not") {
  const Workload workload = equal_blocks(4, "10kB", 0);
  LaggingBackend backend(Lagging::CopyStreams);
  Replayer replayer(backend, workload, preset("ideal"));
  const std::string schedule = "diffusers:offload_type=leaf_level,use_stream=true";

  const Replay old = replayer.replay(lower(workload, schedule + ",version=0.34.0"), kOnce);
  CHECK(has(old, HazardKind::Unwaited));
  CHECK_FALSE(old.outputs_match);
  CHECK(replayer.replay(lower(workload, schedule), kOnce).outputs_match);
}

TEST_CASE("without record_stream an upload overwrites a weight that a lagging kernel has yet to read") {
  const Workload workload = equal_blocks(4, "10kB", 0);
  LaggingBackend backend(Lagging::ComputeStream);
  Replayer replayer(backend, workload, preset("ideal"));
  const Program safe =
      lower(workload, "diffusers:offload_type=leaf_level,use_stream=true,record_stream=true");
  CHECK(replayer.replay(safe, kOnce).outputs_match);

  const Replay unsafe = replayer.replay(without<op::RecordStream>(safe), kOnce);
  CHECK(has(unsafe, HazardKind::Reuse));
  CHECK_FALSE(has(unsafe, HazardKind::Unwaited));
  CHECK_FALSE(unsafe.outputs_match);
}

TEST_CASE("poison exposes an early read that the previous pass's bytes would hide") {
  const Workload workload = equal_blocks(1, "10kB", 0);
  const Tensor& tensor = workload.tensors.front();
  Program program{.streams = {"compute", "copy"}, .stages = {{{BodyId(0)}, {BodyId(1)}}}};
  const BufferId host = program.buffers.add({"host", Place::Pageable, tensor.bytes, {TensorId(0)}});
  const BufferId device = program.buffers.add({"device", Place::Device, tensor.bytes, {TensorId(0)}});
  program.loaded = {host};
  const StreamId copy(1);
  for (const bool blocking : {true, false}) {
    program.bodies.add(
        {.ops = {op::Allocate{device, copy}, op::Copy{host, device, copy, blocking},
                 op::Launch{KernelId(0), 0, 1}, op::HostWaitStream{kComputeStream}, op::Free{device}},
         .reads = {{TensorId(0), device}}});
  }

  LaggingBackend backend(Lagging::CopyStreams);
  Replayer replayer(backend, workload, preset("ideal"));
  CHECK(replayer.replay(program, {.repeats = 1, .verify = false, .time_groups = false}).outputs_match);
  CHECK_FALSE(replayer.replay(program, kOnce).outputs_match);
}

TEST_CASE("leaving out any wait of a layer that is split between the GPU and the CPU changes its output") {
  const SplitLayer safe;
  const std::vector<Op>& ops = safe.program.bodies.front().ops;
  LaggingBackend backends[]{LaggingBackend(Lagging::CopyStreams), LaggingBackend(Lagging::ComputeStream)};
  int waits = 0;
  for (std::size_t index = 0; index < ops.size(); ++index) {
    if (!std::holds_alternative<op::StreamWait>(ops[index]) &&
        !std::holds_alternative<op::HostWaitStream>(ops[index]))
      continue;
    INFO("operation " << index);
    ++waits;
    Program racing = safe.program;
    racing.bodies.front().ops[index] = op::HostWork{};
    bool differs = false;
    for (LaggingBackend& backend : backends) {
      const Replay replay = Replayer(backend, safe.workload, racing, preset("ideal")).replay(racing, kOnce);
      CHECK_FALSE(replay.prediction.hazards.empty());
      differs |= !replay.outputs_match;
    }
    CHECK(differs);
  }
  CHECK(waits == 4);
}

TEST_CASE("a reader that does not wait for room overwrites what a lagging upload has yet to read") {
  const Workload workload = equal_blocks(5, "10kB", 0);
  Program program = lower(workload, plan_with_reader(20'000));
  LaggingBackend backend(Lagging::FirstCopyStream);
  Replayer replayer(backend, workload, preset("ideal"), GENERATE(1.0, 0.0137));
  CHECK(replayer.replay(program, kOnce).outputs_match);

  for (Body& body : program.bodies) {
    std::erase_if(body.ops, [&](const Op& each) {
      const auto* wait = std::get_if<op::StreamWait>(&each);
      return wait != nullptr && wait->stream == program.reader_stream;
    });
  }
  const Replay unsafe = replayer.replay(program, kOnce);
  CHECK(has(unsafe, HazardKind::Reuse));
  CHECK_FALSE(unsafe.outputs_match);
}

TEST_CASE("turns, a shared pool and groups larger than the ring match whichever stream lags") {
  const Workload workload = equal_blocks(5, "10kB", 0, 6);
  const std::string members =
      GENERATE(as<std::string>(), R"("pooled": true)", R"("groups": [["blocks.1", "blocks.2"]])",
               R"("turns": [["blocks.0"], ["blocks.3"], ["blocks.4"]])");
  std::string plan = plan_with_reader(GENERATE(9'000, 15'000));
  plan.insert(1, members + ", ");
  LaggingBackend backend(GENERATE(Lagging::CopyStreams, Lagging::FirstCopyStream, Lagging::ComputeStream));
  CHECK(Replayer(backend, workload, preset("ideal")).replay(lower(workload, plan), kOnce).outputs_match);
}

TEST_CASE("a kernel that reads another expert than the one uploaded changes the output") {
  SplitLayer layer;
  layer.program.bodies.front().reads.front().slices = SlicesId(2);
  LaggingBackend backend(Lagging::CopyStreams);
  const Replay replay =
      Replayer(backend, layer.workload, layer.program, preset("ideal")).replay(layer.program, kOnce);
  CHECK(has(replay, HazardKind::Absent));
  CHECK_FALSE(replay.outputs_match);
}

TEST_CASE("on random workloads, a schedule without hazards matches whichever stream lags") {
  LaggingBackend backend(GENERATE(Lagging::CopyStreams, Lagging::ComputeStream));
  int safe = 0;
  for (std::uint32_t seed = 0; seed < 25; ++seed) {
    const Workload workload = random_workload(seed);
    Replayer replayer(backend, workload, preset("ideal"), 0.001);
    for (const std::string& schedule : safe_schedules()) {
      INFO("seed " << seed << ", " << schedule);
      const Replay replay = replayer.replay(lower(workload, schedule), kOnce);
      if (has(replay, HazardKind::Absent)) CHECK_FALSE(replay.outputs_match);
      if (!replay.prediction.hazards.empty()) continue;
      ++safe;
      CHECK(replay.outputs_match);
    }
  }
  CHECK(safe >= 100);
}

}  // namespace offsim
