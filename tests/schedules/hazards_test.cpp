#include "offsim/schedules/hazards.hpp"
#include "programs.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

using Kinds = std::vector<std::string>;

constexpr StreamId kCopy{1};
constexpr StreamId kOtherCopy{2};
constexpr EventId kEvent{0};
constexpr EventId kOtherEvent{1};
constexpr BufferId kHostA{0};
constexpr BufferId kHostB{1};
constexpr BufferId kA{2};
constexpr BufferId kB{3};
constexpr BufferId kActivation{4};
constexpr BufferId kStaging{5};

constexpr op::Launch kReadA{KernelId(0), 0, 1};
constexpr op::Launch kReadNowhere{KernelId(0), 1, 1};
constexpr op::Allocate kAllocateA{kA, kCopy};
constexpr op::Allocate kAllocateB{kB, kCopy};
constexpr op::Copy kUploadA{kHostA, kA, kCopy, false};
constexpr op::Copy kUploadB{kHostB, kB, kCopy, false};
constexpr op::HostWaitStream kWaitForCopy{kCopy};

// Two tensors, a and b, each with a host buffer and a device buffer.
Program program_of(const std::vector<Op>& ops, int passes, const std::vector<Op>& setup) {
  const TensorId a(0);
  const TensorId b(1);
  Program program{.streams = {"compute", "copy", "other copy"}, .event_count = 2, .loaded = {kHostA, kHostB}};
  program.buffers = {{"a", Place::Pageable, Bytes(8), {a}}, {"b", Place::Pageable, Bytes(8), {b}},
                     {"a", Place::Device, Bytes(8), {a}},   {"b", Place::Device, Bytes(8), {b}},
                     {"x", Place::Device, Bytes(8), {}},    {"a", Place::Pinned, Bytes(8), {a}}};
  program.setup.ops = setup;
  program.stages = {{{program.bodies.add({ops, {{a, kA}, {a, BufferId()}}}), passes}}};
  return program;
}

std::vector<Hazard> hazards_in(const std::vector<Op>& ops, int passes = 1,
                               const std::vector<Op>& setup = {}) {
  return find_hazards(equal_blocks(2, 8, 1, passes), program_of(ops, passes, setup));
}

Kinds kinds_of(const std::vector<Hazard>& hazards) {
  Kinds kinds;
  for (const Hazard& hazard : hazards) kinds.emplace_back(name_of(hazard.kind));
  return kinds;
}

Kinds kinds_in(const std::vector<Op>& ops, int passes = 1, const std::vector<Op>& setup = {}) {
  return kinds_of(hazards_in(ops, passes, setup));
}

// Uploads and reads a, frees it, and then uploads b into the same pool.
Kinds kinds_around_free(const std::vector<Op>& before_free) {
  std::vector<Op> ops{kAllocateA, kUploadA, kWaitForCopy, kReadA};
  ops.insert(ops.end(), before_free.begin(), before_free.end());
  ops.insert(ops.end(), {op::Free{kA}, kAllocateB, kUploadB});
  return kinds_in(ops);
}

}  // namespace

TEST_CASE("An unwaited read names the tensor, the place and the missing wait, once") {
  const ModuleId block = equal_blocks(2, 8, 1, 1).modules.ids().back();
  const std::vector<Hazard> hazards =
      hazards_in({kAllocateA, kUploadA, op::Enter{block}, kReadA, kReadA, op::Exit{block}});
  REQUIRE(hazards.size() == 1);
  CHECK(hazards[0].kind == HazardKind::Unwaited);
  CHECK(hazards[0].component == "model");
  CHECK(hazards[0].tensor == "blocks.0.weight");
  CHECK(hazards[0].module == "blocks.1");
  CHECK(hazards[0].pass == 1);
  CHECK_THAT(hazards[0].message, Says("blocks.0.weight") && Says("wait for the copy stream"));
}

TEST_CASE("Any chain of waits from a copy to its reader makes the read safe") {
  const op::RecordEvent record{kEvent, kCopy};
  CHECK(kinds_in({kAllocateA, kUploadA, kWaitForCopy, kReadA}).empty());
  CHECK(kinds_in({kAllocateA, op::Copy{kHostA, kA, kCopy, true}, kReadA}).empty());
  CHECK(kinds_in({kAllocateA, op::Copy{kHostA, kA, kComputeStream, false}, kReadA}).empty());
  CHECK(kinds_in({kAllocateA, kUploadA, record, op::HostWaitEvent{kEvent}, kReadA}).empty());
  CHECK(kinds_in({kAllocateA, kUploadA, record, op::StreamWait{kOtherCopy, kEvent},
                  op::RecordEvent{kOtherEvent, kOtherCopy}, op::StreamWait{kComputeStream, kOtherEvent},
                  kReadA})
            .empty());
  CHECK(kinds_in({kReadA}, 1, {kAllocateA, kUploadA}).empty());
}

TEST_CASE("A wait for the wrong stream, or for an event recorded too early, does not help") {
  CHECK(kinds_in({kAllocateA, kUploadA, op::HostWaitStream{kOtherCopy}, kReadA}) == Kinds{"unwaited"});
  CHECK(kinds_in({op::RecordEvent{kEvent, kCopy}, kAllocateA, kUploadA,
                  op::StreamWait{kComputeStream, kEvent}, kReadA}) == Kinds{"unwaited"});
}

TEST_CASE("Freed memory may be overwritten only after its readers on other streams") {
  CHECK(kinds_around_free({}) == Kinds{"reuse"});
  CHECK(kinds_around_free({op::RecordStream{kA, kCopy}}) == Kinds{"reuse"});
  CHECK(kinds_around_free({op::RecordStream{kA, kComputeStream}}).empty());
  CHECK(kinds_around_free({op::HostWaitStream{kComputeStream}}).empty());
  CHECK(kinds_around_free({op::RecordEvent{kEvent, kComputeStream}, op::StreamWait{kCopy, kEvent}}).empty());
}

TEST_CASE("A buffer from another pool, or allocated before the free, cannot be the freed memory") {
  CHECK(kinds_in({kAllocateA, kUploadA, kWaitForCopy, kReadA, op::Free{kA}, op::Allocate{kB, kOtherCopy},
                  op::Copy{kHostB, kB, kOtherCopy, false}})
            .empty());
  CHECK(kinds_in({kAllocateA, kUploadA, kWaitForCopy, kReadA, kAllocateB, op::Free{kA}, kUploadB}).empty());
}

TEST_CASE("Copying into a live buffer races with its readers") {
  CHECK(kinds_in({kAllocateA, kUploadA, kWaitForCopy, kReadA, kUploadA}) == Kinds{"reuse"});
}

TEST_CASE("A copy stream that writes into the compute stream's pool can hit an activation") {
  CHECK(kinds_in({op::Allocate{kActivation}, op::Launch{KernelId(0)}, op::Free{kActivation}, op::Allocate{kA},
                  kUploadA}) == Kinds{"reuse"});
}

TEST_CASE("The host must not refill a staging buffer, or read a download, before the copy ends") {
  const op::HostCopy fill{kHostA, kStaging};
  const op::Copy upload{kStaging, kA, kCopy, false};
  CHECK(kinds_in({op::Allocate{kStaging}, fill, kAllocateA, upload, fill}) == Kinds{"reuse"});
  CHECK(kinds_in({op::Allocate{kStaging}, fill, kAllocateA, upload, kWaitForCopy, fill}).empty());
  CHECK(kinds_in({kAllocateA, kUploadA, kWaitForCopy, op::Allocate{kStaging},
                  op::Copy{kA, kStaging, kCopy, false}, op::HostCopy{kStaging, kHostA}}) ==
        Kinds{"unwaited"});
}

TEST_CASE("A race between one pass and the next is found in a million passes") {
  const std::vector<Op> ops{kAllocateA, kUploadA, kWaitForCopy, kReadA, op::Free{kA}};
  CHECK(hazards_in(ops).empty());
  const std::vector<Hazard> hazards = hazards_in(ops, 1'000'000);
  REQUIRE(hazards.size() == 1);
  CHECK(hazards[0].kind == HazardKind::Reuse);
  CHECK(hazards[0].pass == 2);
}

TEST_CASE("A weight is absent if it has no buffer, was freed, or was never filled") {
  CHECK(kinds_in({kReadNowhere}) == Kinds{"absent"});
  CHECK(kinds_in({kAllocateA, kUploadA, kWaitForCopy, op::Free{kA}, kReadA}) == Kinds{"absent"});
  CHECK(kinds_in({kAllocateA, kReadA}) == Kinds{"absent"});
  CHECK(kinds_in({op::Allocate{kStaging}, kAllocateA, op::Copy{kStaging, kA, kCopy, true}, kReadA}) ==
        Kinds{"absent"});
}

TEST_CASE("Weights that share device memory must lie inside it and apart") {
  const auto kinds_with_b_at = [](std::int64_t offset, const std::vector<Op>& between) {
    std::vector<Op> ops{op::Allocate{kActivation}, kAllocateA, kUploadA};
    ops.insert(ops.end(), between.begin(), between.end());
    ops.insert(ops.end(), {kAllocateB, kUploadB});
    Program program = program_of(ops, 1, {});
    program.buffers[kActivation].bytes = Bytes(16);
    program.buffers[kA].inside = program.buffers[kB].inside = kActivation;
    program.buffers[kB].offset = Bytes(offset);
    return kinds_of(find_hazards(equal_blocks(2, 8, 1, 1), program));
  };
  CHECK(kinds_with_b_at(8, {}).empty());
  CHECK(kinds_with_b_at(7, {}) == Kinds{"reuse"});
  CHECK(kinds_with_b_at(7, {op::Free{kA}}).empty());
  CHECK(kinds_with_b_at(9, {}) == Kinds{"absent"});
}

TEST_CASE("A wait for an event that nothing has recorded is a deadlock") {
  CHECK(kinds_in({op::HostWaitEvent{kEvent}}) == Kinds{"deadlock"});
  CHECK(kinds_in({op::StreamWait{kCopy, kEvent}, op::RecordEvent{kEvent, kComputeStream}}) ==
        Kinds{"deadlock"});
}

}  // namespace offsim
