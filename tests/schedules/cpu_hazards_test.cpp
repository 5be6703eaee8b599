// Hazards of kernels on the CPU and over the link, of ranges, pools and state.
#include "offsim/schedules/hazards.hpp"
#include "programs.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

// A tensor of four experts, a pool with room for two, and a cache that can be on either side.
struct TwoProcessors {
  static constexpr StreamId kCopy{1}, kBack{2}, kCpu{3};
  static constexpr TensorId kExperts{0};

  TwoProcessors() {
    for (int index = 0; index < 4; ++index) {
      expert.push_back(program.buffers.add({.name = "expert",
                                            .bytes = Bytes(2),
                                            .tensors = {kExperts},
                                            .inside = pool,
                                            .anywhere = true,
                                            .slices = program.slices.add({index, 1, 4})}));
    }
    program.loaded = {host};
    program.setup.ops = {op::Allocate{pool}, op::Allocate{cache}, op::Allocate{host_cache}};
  }

  op::Launch launch(const Read& read, StreamId stream = kComputeStream) {
    body.reads.push_back(read);
    return {KernelId(0), static_cast<std::int32_t>(body.reads.size()) - 1, 1, stream};
  }
  op::Launch update(BufferId state, StreamId stream = kComputeStream) {
    return launch({.buffer = state, .kind = ReadKind::Update}, stream);
  }
  void add(const auto&... more) { (body.ops.emplace_back(more), ...); }
  void upload(int index) { add(op::Allocate{expert[index]}, op::Copy{host, expert[index], kCopy}); }

  // As "kind of tensor".
  std::string hazards() {
    program.stages = {{{program.bodies.add(body)}}};
    std::string found;
    for (const Hazard& hazard : find_hazards(workload, program)) {
      found += found.empty() ? "" : ", ";
      found += std::string(name_of(hazard.kind)) + " of " +
               (hazard.tensor == workload.tensors[kExperts].name ? "experts" : hazard.tensor);
    }
    return found;
  }

  Workload workload = equal_blocks(1, 8, 1, 1);
  Program program{.streams = {"compute", "copy", "back", "cpu"}, .cpu_stream = kCpu};
  BufferId host = program.buffers.add({"experts", Place::PinnedPacked, Bytes(8), {kExperts}});
  BufferId pool = program.buffers.add({"pool", Place::Device, Bytes(4)});
  BufferId cache = program.buffers.add({.name = "cache", .bytes = Bytes(8), .contents = Contents::State});
  BufferId host_cache = program.buffers.add(
      {.name = "host cache", .place = Place::Pinned, .bytes = Bytes(8), .contents = Contents::State});
  std::vector<BufferId> expert;
  Body body;
};

}  // namespace

TEST_CASE_METHOD(TwoProcessors, "a kernel must find its weights where its processor can read them") {
  SECTION("the CPU reads RAM, and the GPU pinned memory over the link") {
    add(launch({kExperts, host}, kCpu), launch({kExperts, host, SlicesId(1), ReadKind::OverLink}));
    CHECK(hazards().empty());
  }
  SECTION("the CPU cannot read the device") {
    upload(0);
    add(launch({kExperts, expert[0]}, kCpu));
    CHECK(hazards() == "absent of experts");
  }
  SECTION("the GPU cannot read pageable memory") {
    program.buffers[host].place = Place::Pageable;
    add(launch({kExperts, host, SlicesId(1), ReadKind::OverLink}));
    CHECK(hazards() == "absent of experts");
  }
  SECTION("one expert's buffer does not hold another") {
    const int read = GENERATE(0, 1, 2);
    upload(1);
    add(launch({kExperts, expert[1], SlicesId(read)}));
    CHECK(hazards() == (read == 1 ? "" : "absent of experts"));
  }
}

TEST_CASE_METHOD(TwoProcessors, "the views that are alive must fit their pool") {
  const bool frees = GENERATE(true, false);
  upload(0);
  upload(1);
  if (frees) add(op::Free{expert[0]});
  upload(2);
  CHECK(hazards() == (frees ? "" : "absent of experts"));
}

TEST_CASE_METHOD(TwoProcessors,
                 "an upload into a pool must wait for the readers of what has left that pool") {
  upload(0);
  SECTION("so it races without a wait") {
    const bool waits = GENERATE(true, false);
    add(launch({kExperts, expert[0]}), op::Free{expert[0]});
    if (waits) add(op::HostWaitStream{kComputeStream});
    upload(1);
    CHECK(hazards() == (waits ? "" : "reuse of experts"));
  }
  SECTION("and not for those of other memory") {
    add(update(cache), op::Free{cache});
    upload(1);
    CHECK(hazards().empty());
  }
  SECTION("unless the pool itself may have got that memory") {
    add(op::Free{expert[0]}, op::Free{pool}, update(cache), op::Free{cache}, op::Allocate{pool});
    upload(1);
    CHECK(hazards() == "reuse of cache");
  }
}

TEST_CASE_METHOD(TwoProcessors, "copies and kernels on either processor race over state unless they wait") {
  const bool waits = GENERATE(true, false);
  const auto wait_for = [&](StreamId stream) {
    if (waits) add(op::HostWaitStream{stream});
  };
  std::string race;
  SECTION("a download of what a kernel writes") {
    add(update(cache));
    wait_for(kComputeStream);
    add(op::Copy{cache, host_cache, kCopy, false});
    race = "unwaited of host cache";
  }
  SECTION("a kernel that writes what is being downloaded") {
    add(op::Copy{cache, host_cache, kCopy, false});
    wait_for(kCopy);
    add(update(cache));
    race = "reuse of host cache";
  }
  SECTION("the CPU reads what is being downloaded") {
    add(op::Copy{cache, host_cache, kComputeStream, false});
    wait_for(kComputeStream);
    add(launch({.buffer = host_cache}, kCpu));
    race = "unwaited of host cache";
  }
  SECTION("an upload of what the CPU writes") {
    add(update(host_cache, kCpu));
    wait_for(kCpu);
    add(op::Copy{host_cache, cache});
    race = "unwaited of cache";
  }
  SECTION("the host frees what the CPU uses") {
    add(update(host_cache, kCpu));
    wait_for(kCpu);
    add(op::Free{host_cache});
    race = "reuse of host cache";
  }
  CHECK(hazards() == (waits ? "" : race));
}

TEST_CASE_METHOD(TwoProcessors, "copying one expert back races only with readers of the same expert") {
  const int read = GENERATE(0, 1);
  upload(0);
  add(op::Copy{expert[0], host, kBack, false}, launch({kExperts, host, SlicesId(read)}, kCpu));
  CHECK(hazards() == (read == 0 ? "unwaited of experts" : ""));
}

}  // namespace offsim
