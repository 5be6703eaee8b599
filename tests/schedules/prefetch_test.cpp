#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "offload_case.hpp"
#include "offsim/schedules/counts.hpp"
#include "offsim/schedules/hazards.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/load.hpp"
#include "programs.hpp"
#include "support/catch.hpp"
#include "support/random_workload.hpp"

namespace offsim {
namespace {

// Each pass's time in milliseconds, with one copy stream that moves a byte a millisecond and no other cost.
std::vector<std::int64_t> ideal_times(const Workload& workload, const std::string& schedule) {
  const Program program = lower(workload, schedule);
  std::int64_t host = 0;
  Table<StreamId, std::int64_t> streams(program.streams.size(), 0);
  Table<EventId, std::int64_t> events(program.event_count, 0);
  const auto queue = [&](StreamId stream, std::int64_t time) {
    return streams[stream] = std::max(streams[stream], host) + time;
  };
  const Overloaded run{
      [&](const op::Copy& copy) { queue(copy.stream, program.buffers[copy.to].bytes.count()); },
      [&](const op::Launch& launch) {
        queue(kComputeStream, workload.kernels[launch.kernel].measured->count() / 1'000'000);
      },
      [&](const op::RecordEvent& record) { events[record.event] = queue(record.stream, 0); },
      [&](const op::StreamWait& wait) {
        streams[wait.stream] = std::max(streams[wait.stream], events[wait.event]);
      },
      [&](const op::HostWaitEvent& wait) { host = std::max(host, events[wait.event]); },
      [&](const op::HostWaitStream& wait) { host = std::max(host, streams[wait.stream]); },
      [](const auto&) {}};
  std::vector<std::int64_t> times;
  for (const Body* body : bodies_in_order(program)) {
    const std::int64_t start = streams[kComputeStream];
    for (const Op& each : body->ops) std::visit(run, each);
    times.push_back(streams[kComputeStream] - start);
  }
  return times;
}

ProgramCounts counts_of(const Workload& workload, const std::string& schedule) {
  return count_operations(lower(workload, schedule));
}

std::set<std::string> uploaded_in(const Workload& workload, const Program& program, const Body& body) {
  std::set<std::string> names;
  for (const Op& each : body.ops) {
    const auto* copy = std::get_if<op::Copy>(&each);
    if (copy == nullptr) continue;
    for (const TensorId tensor : program.buffers[copy->to].tensors)
      names.insert(workload.tensors[tensor].name);
  }
  return names;
}

std::set<std::string> streamed_in(const std::string& case_name) {
  const Workload workload =
      read_offload_case(OFFSIM_TEST_DATA "/offload_cases/" + case_name + ".json.gz").workload;
  const Program program = lower(workload, "prefetch");
  return uploaded_in(workload, program, program.bodies[BodyId(0)]);
}

// Fails if a streamed buffer dies unread, and returns the most that are alive at once.
std::size_t most_streamed_buffers(const Program& program) {
  std::map<BufferId, std::set<TensorId>> unread;
  std::size_t most = 0;
  bool all_read = true;
  for (const Body* body : bodies_in_order(program)) {
    const Overloaded follow{[&](const op::Allocate& allocate) {
                              const std::vector<TensorId>& tensors = program.buffers[allocate.buffer].tensors;
                              if (allocate.stream != kComputeStream)
                                unread[allocate.buffer] = {tensors.begin(), tensors.end()};
                              most = std::max(most, unread.size());
                            },
                            [&](const op::Launch& launch) {
                              for (std::int32_t index = 0; index < launch.read_count; ++index) {
                                const Read& read = body->reads[launch.first_read + index];
                                if (unread.contains(read.buffer)) unread[read.buffer].erase(read.tensor);
                              }
                            },
                            [&](const op::Free& free) {
                              all_read &= unread[free.buffer].empty();
                              unread.erase(free.buffer);
                            },
                            [](const auto&) {}};
    for (const Op& each : body->ops) std::visit(follow, each);
  }
  CHECK(all_read);
  CHECK(unread.empty());
  return most;
}

}  // namespace

TEST_CASE("prefetch hides the shorter of copy and compute, except at the ends of a pass") {
  const std::int64_t blocks = GENERATE(1, 2, 5);
  const std::int64_t copy = GENERATE(3, 10);
  const std::string wait = GENERATE("prefetch:wait=event", "prefetch:wait=host");
  constexpr std::int64_t kCompute = 7;
  const Workload workload = equal_blocks(static_cast<int>(blocks), copy, kCompute, 4);
  const std::int64_t slower = std::max(copy, kCompute);
  const std::int64_t cold = copy + (blocks - 1) * slower + kCompute;
  const std::int64_t steady =
      blocks == 1 ? cold : blocks * slower;  // a lone block has nothing to hide behind

  CHECK(ideal_times(workload, wait) == std::vector(4, cold));
  CHECK(ideal_times(workload, wait + ",wrap=true") == std::vector{cold, steady, steady, steady});
  CHECK(ideal_times(workload, wait + ",depth=0") == std::vector(4, blocks * (copy + kCompute)));
}

TEST_CASE("Without wrap, a pass's first upload waits for the layers after the last pass's blocks") {
  const Workload workload = equal_blocks(2, 3, 7, 2, "", "head,1,20\n");
  CHECK(ideal_times(workload, "prefetch") == std::vector<std::int64_t>{3 + 14 + 20, 3 + 14 + 20});
  CHECK(ideal_times(workload, "prefetch:wrap=true") == std::vector<std::int64_t>{3 + 14 + 20, 14 + 20});
}

TEST_CASE("The first upload overlaps the layers before the blocks, unless depth is 0") {
  const Workload workload = equal_blocks(2, 3, 7, 1, "embed,1,20\n");
  CHECK(ideal_times(workload, "prefetch").at(0) == 20 + 14);
  CHECK(ideal_times(workload, "prefetch:depth=0").at(0) == 20 + 6 + 14);
}

TEST_CASE("prefetch holds depth + 1 groups beside the resident weights") {
  const Workload workload = equal_blocks(12, 100, 1, 2, "embed,7,1\n");
  const ProgramCounts counts = counts_of(workload, "prefetch:group=2,depth=2,resident=3");
  CHECK(counts.setup.h2d_bytes == Bytes(7 + 300));
  CHECK(counts.setup.pin_bytes == Bytes(900));
  CHECK(counts.passes[1].h2d_bytes == Bytes(900));
  CHECK(counts.passes[1].h2d_copies == 9);
  CHECK(counts.passes[1].peak_weight_bytes == Bytes(7 + 300 + 3 * 200));
  CHECK(counts.passes[1].copy_waits + counts.passes[1].compute_waits == 0);

  CHECK(counts_of(workload, "prefetch:group=5,flat=true").passes[1].h2d_copies == 3);
  CHECK(counts_of(workload, "prefetch:group=5,wait=host").passes[1].copy_waits == 3);
  CHECK(counts_of(workload, "prefetch:resident=99").passes[1].h2d_copies == 0);
}

TEST_CASE("A window longer than the model holds each group once") {
  const Counts pass = counts_of(equal_blocks(3, 100, 1, 4), "prefetch:depth=5,wrap=true").passes[2];
  CHECK(pass.peak_weight_bytes == Bytes(300));
  CHECK(pass.h2d_bytes == Bytes(300));
  const Workload again = parse_layer_table("name,bytes,compute_ms\nb.0,1,1\nb.1,2,1\nb.0,1,1\n", "table.csv");
  CHECK(counts_of(again, "prefetch:depth=2").passes[0].peak_weight_bytes == Bytes(3));
}

TEST_CASE("Resident blocks are the first to run, not the first declared") {
  const Workload workload =
      parse_layer_table("name,bytes,compute_ms\nb.2,1,1\nb.0,1,1\nb.1,1,1\n", "table.csv");
  const Program program = lower(workload, "prefetch:resident=1");
  CHECK(uploaded_in(workload, program, program.setup) == std::set<std::string>{"b.2.weight"});
}

TEST_CASE("Copy streams take groups in turn") {
  const Program program = lower(equal_blocks(5, 1, 1, 1), "prefetch:streams=3");
  std::vector<std::string> streams;
  for (const Op& each : program.bodies[BodyId(0)].ops) {
    if (const auto* copy = std::get_if<op::Copy>(&each)) streams.push_back(program.streams[copy->stream]);
  }
  CHECK(streams == std::vector<std::string>{"copy 1", "copy 2", "copy 3", "copy 1", "copy 2"});
}

TEST_CASE("prefetch finds block lists at any depth") {
  const std::set<std::string> t5 = streamed_in("0.43.0/l_tied_t5");
  CHECK(t5.contains("encoder.block.1.layer.0.SelfAttention.q.weight"));
  CHECK_FALSE(t5.contains("shared.weight"));
  const std::set<std::string> vae = streamed_in("0.43.0/m_vae_decode");
  CHECK(vae.contains("decoder.up_blocks.0.resnets.0.conv1.weight"));
  CHECK_FALSE(vae.contains("decoder.conv_in.weight"));
  CHECK(streamed_in("0.43.0/a_mha").contains("blocks.0.attn.out_proj.weight"));
}

TEST_CASE("A Sequential of unlike layers is not a block list") {
  CHECK_FALSE(streamed_in("0.43.0/o_shared").contains("head.out.weight"));
}

TEST_CASE("Without a block list, the root's children are the blocks") {
  const Workload workload = parse_layer_table("name,bytes,compute_ms\na,1,1\nb,2,1\nc,4,1\n", "table.csv");
  const Counts pass = counts_of(workload, "prefetch").passes[0];
  CHECK(pass.h2d_bytes == Bytes(7));
  CHECK(pass.peak_weight_bytes == Bytes(6));
}

TEST_CASE("In a pipeline, a component is on the device only during its stage") {
  const ProgramCounts counts = counts_of(two_component_pipeline(), "prefetch:resident=1");
  CHECK(counts.setup.end_weight_bytes == Bytes(0));
  CHECK(counts.passes[0].end_weight_bytes == Bytes(0));
  CHECK(counts.passes[1].h2d_bytes == Bytes(400));
  CHECK(counts.passes[2].h2d_bytes == Bytes(200));
  CHECK(counts.passes[2].end_weight_bytes == Bytes(200));
  CHECK(counts.passes[3].end_weight_bytes == Bytes(0));
}

TEST_CASE("On random workloads prefetch is safe, bounded, and uploads only what it then reads") {
  for (std::uint32_t seed = 0; seed < 300; ++seed) {
    const Workload workload = random_workload(seed);
    for (std::uint32_t switches = 0; switches < 8; ++switches) {
      const std::uint32_t mix = seed + 7 * switches;
      const std::size_t depth = mix % 5;
      const bool flat = (switches & 1U) != 0;
      const std::string schedule = fmt::format(
          "prefetch:group={},depth={},streams={},resident={},flat={},wrap={},wait={}", 1 + mix % 3, depth,
          1 + mix / 3 % 4, mix % 7 % 4, flat, (switches & 2U) != 0, switches < 4 ? "event" : "host");
      INFO("seed " << seed << ", " << schedule);
      const Program program = lower(workload, schedule);
      for (const Hazard& hazard : find_hazards(workload, program)) FAIL(hazard.message);
      const std::size_t most = most_streamed_buffers(program);
      if (flat) CHECK(most <= depth + 1);
      const ProgramCounts counts = count_operations(program);
      CHECK(counts.passes.back().end_weight_bytes == counts.setup.end_weight_bytes);
      CHECK(std::all_of(counts.passes.begin(), counts.passes.end(),
                        [](const Counts& pass) { return pass.d2h_copies == 0; }));
    }
  }
}

}  // namespace offsim
