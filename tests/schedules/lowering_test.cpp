#include <algorithm>

#include "offsim/schedules/counts.hpp"
#include "offsim/schedules/hazards.hpp"
#include "offsim/schedules/schedule.hpp"
#include "programs.hpp"
#include "support/catch.hpp"
#include "support/random_workload.hpp"

namespace offsim {
namespace {

std::vector<std::string> varied_schedules() {
  return {"resident",
          "diffusers:num_blocks_per_group=2,non_blocking=true",
          "diffusers:non_blocking=true,version=0.34.0",
          "diffusers:use_stream=true,low_cpu_mem_usage=true",
          "diffusers:use_stream=true,disk=true,version=0.40.0",
          "diffusers:offload_type=leaf_level,use_stream=true,record_stream=true",
          "diffusers:offload_type=leaf_level,disk=true,version=0.35.2",
          "accelerate-model",
          "accelerate-sequential:offload_buffers=true",
          "prefetch:wrap=true,depth=3,streams=2",
          "prefetch:wrap=true,group=50,flat=true,wait=host"};
}

// A copy in which no pass recurs, so that no cycle can be found.
Workload unrolled(Workload workload) {
  for (Stage& stage : workload.stages) {
    for (PassId& pass : stage.passes) pass = workload.passes.add(workload.passes[pass]);
  }
  return workload;
}

Program unrolled(Program program) {
  for (std::vector<Repeat>& stage : program.stages) {
    std::vector<Repeat> singles;
    for (const Repeat& repeat : stage) {
      for (std::int64_t time = 0; time < repeat.times; ++time)
        singles.push_back({program.bodies.add(program.bodies[repeat.body])});
    }
    stage = singles;
  }
  return program;
}

std::vector<std::string> hazard_lines(const Workload& workload, const Program& program) {
  std::vector<std::string> lines;
  for (const Hazard& hazard : find_hazards(workload, program))
    lines.push_back(std::to_string(hazard.pass) + hazard.message);
  return lines;
}

// The simulator and the replayer rely on this.
bool uses_only_live_buffers(const Program& program) {
  Table<BufferId, bool> alive(program.buffers.size(), false);
  for (const BufferId buffer : program.loaded) alive[buffer] = true;
  const auto becomes = [&](BufferId buffer, bool now) {
    const bool before = alive[buffer];
    alive[buffer] = now;
    return before != now;
  };
  const Overloaded is_sound{[&](const op::Allocate& allocate) { return becomes(allocate.buffer, true); },
                            [&](const op::Free& free) { return becomes(free.buffer, false); },
                            [&](const op::Copy& copy) {
                              return alive[copy.from] && alive[copy.to] &&
                                     program.buffers[copy.from].tensors == program.buffers[copy.to].tensors;
                            },
                            [&](const op::HostCopy& copy) { return alive[copy.from] && alive[copy.to]; },
                            [](const auto&) { return true; }};
  std::vector<const Body*> bodies = bodies_in_order(program);
  bodies.insert(bodies.begin(), &program.setup);
  return std::all_of(bodies.begin(), bodies.end(), [&](const Body* body) {
    return std::all_of(body->ops.begin(), body->ops.end(),
                       [&](const Op& each) { return std::visit(is_sound, each); });
  });
}

op::HostWork host_work(const std::string& schedule) {
  const Program program = lower(equal_blocks(3, 8, 1, 3), schedule);
  op::HostWork total;
  for (const Op& each : bodies_in_order(program).back()->ops) {
    if (const auto* work = std::get_if<op::HostWork>(&each)) {
      total = {total.hooks + work->hooks, total.tensors + work->tensors, total.parameters + work->parameters};
    }
  }
  return total;
}

}  // namespace

TEST_CASE("Repeating a steady cycle gives what lowering and checking every pass gives") {
  for (std::uint32_t seed = 0; seed < 24; ++seed) {
    Workload workload = random_workload(seed);
    std::vector<PassId>& passes = workload.stages[workload.repeated_stage].passes;
    const std::size_t period = std::min<std::size_t>(passes.size(), 1 + seed % 3);
    while (passes.size() < 40) passes.push_back(passes[passes.size() - period]);
    passes.insert(passes.end(), 3, PassId(passes.front()));

    for (const std::string& schedule : varied_schedules()) {
      INFO("seed " << seed << ", " << schedule);
      const Program quick = lower(workload, schedule);
      const Program full = lower(unrolled(workload), schedule);
      const std::vector<const Body*> ours = bodies_in_order(quick);
      const std::vector<const Body*> theirs = bodies_in_order(full);
      CHECK(std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(),
                       [](const Body* a, const Body* b) { return *a == *b; }));
      CHECK(hazard_lines(workload, quick) == hazard_lines(workload, unrolled(quick)));
    }
  }
}

TEST_CASE("Every policy allocates, copies and frees only what it may") {
  for (std::uint32_t seed = 0; seed < 100; ++seed) {
    const Workload workload = random_workload(seed);
    for (const std::string& schedule : varied_schedules()) {
      INFO("seed " << seed << ", " << schedule);
      CHECK(uses_only_live_buffers(lower(workload, schedule)));
    }
    CHECK(find_hazards(workload, lower(workload, "resident")).empty());
    CHECK(find_hazards(workload, lower(workload, "accelerate-model")).empty());
  }
}

TEST_CASE("A million steps make a few bodies, and are counted in full") {
  const Workload workload = equal_blocks(200, 8, 1, 1'000'000, "embed,8,1\n");
  const std::string schedule = GENERATE("diffusers:use_stream=true", "prefetch:wrap=true");
  const Program program = lower(workload, schedule);
  CHECK(program.bodies.size() <= 3);
  CHECK(find_hazards(workload, program).empty());
  const ProgramCounts counts = count_operations(program);
  REQUIRE(counts.passes.size() == 1'000'000);
  CHECK(counts.passes[999'998].h2d_copies == (schedule.starts_with("prefetch") ? 200 : 201));
}

TEST_CASE("Host memory follows the references that the library keeps") {
  const Workload workload = equal_blocks(4, 100, 1, 2, "embed,10,1\n");
  const auto use = [&](const std::string& schedule, Place place) {
    return memory_use(lower(workload, schedule), place);
  };

  CHECK(use("resident", Place::Pageable).peak == Bytes(410));
  CHECK(use("resident", Place::Pageable).end == Bytes(0));
  CHECK(use("diffusers", Place::Pageable).peak == Bytes(410));
  CHECK(use("diffusers", Place::Pageable).end == Bytes(410));
  CHECK(use("diffusers:use_stream=true", Place::Pinned).end == Bytes(400));
  CHECK(use("diffusers:use_stream=true", Place::Pageable).end == Bytes(10));
  CHECK(use("diffusers:use_stream=true,low_cpu_mem_usage=true", Place::Pinned).peak == Bytes(100));
  CHECK(use("diffusers:use_stream=true,low_cpu_mem_usage=true", Place::Pageable).end == Bytes(410));
  CHECK(use("diffusers:disk=true", Place::Disk).end == Bytes(410));
  CHECK(use("diffusers:disk=true", Place::Pageable).end == Bytes(0));
  CHECK(use("accelerate-sequential", Place::Pageable).end == Bytes(410));
  CHECK(use("prefetch", Place::PinnedPacked).end == Bytes(400));
  CHECK(use("prefetch", Place::Pageable).end == Bytes(0));
}

TEST_CASE("Hooks cost host work for each call and each assignment") {
  CHECK(host_work("resident") == op::HostWork{});
  CHECK(host_work("diffusers") == op::HostWork{.hooks = 3, .tensors = 6});
  CHECK(host_work("accelerate-sequential") == op::HostWork{.hooks = 4, .parameters = 6});
}

TEST_CASE("A pipeline copies its last component back after the run, and a bare module stays") {
  const ProgramCounts pipeline = count_operations(lower(two_component_pipeline(), "accelerate-model"));
  CHECK(pipeline.passes[1].d2h_bytes == Bytes(400));
  CHECK(pipeline.passes[2].d2h_bytes == Bytes(0));
  CHECK(pipeline.passes[3].end_weight_bytes == Bytes(0));
  CHECK(count_operations(lower(equal_blocks(2, 8, 1, 1), "accelerate-model")).passes[0].end_weight_bytes ==
        Bytes(16));
}

}  // namespace offsim
