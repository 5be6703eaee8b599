#include <algorithm>
#include <random>

#include "offsim/schedules/counts.hpp"
#include "offsim/schedules/hazards.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/load.hpp"
#include "support/catch.hpp"
#include "support/random_workload.hpp"

using namespace offsim;

namespace {

Workload five_layers() {
  Workload workload = parse_layer_table(
      "name,bytes,compute_ms\nembed,1,1\nblocks.0,10,1\nblocks.1,100,1\nblocks.0,10,1\nblocks.2,1000,1\n"
      "head,10000,1\n",
      "table.csv");
  set_steps(workload, 4);
  return workload;
}

std::string plan_with(const std::string& members) {
  return R"({"format": "offsim-plan", "version": 1, )" + members + "}";
}

Plan random_plan(const Workload& workload, std::uint32_t seed) {
  std::mt19937 random(seed);
  // A file with no decisions gives each module a group, and keeps resident what no hook can move.
  Plan plan = parse_plan(workload, plan_with(R"("staging": true)"), "plan.json");
  plan.arena = random() % 2 == 0;
  plan.staging = random() % 2 == 0;
  Bytes largest;
  for (const ComponentId id : plan.components.ids()) {
    ComponentPlan& own = plan.components[id];
    own.pooled = random() % 4 == 0;
    if (every_pass_of(workload, id).size() == 1) own.period = 1 + static_cast<std::int32_t>(random() % 3);
    for (WeightGroup& group : own.groups) {
      if (group.keep != Keep::Run && random() % 2 == 0) group.keep = static_cast<Keep>(random() % 4);
      if (random() % 3 == 0) group.home = static_cast<Home>(random() % 3);
      if (group.keep == Keep::Pass && own.period > 1) group.stays = random() % (1U << own.period);
      for (const TensorId tensor : group.tensors) largest = std::max(largest, workload.tensors[tensor].bytes);
    }
    own.buffer = least_buffer(workload, id, own, plan.arena) * (random() % 2 == 0 ? 1 : 3);
    own.early = random() % 2 == 0;
    if (random() % 4 == 0) own.activations = kMiB * 4;
    if (random() % 3 == 0) own.depth = random() % 3;
  }
  if (plan.staging) plan.read_ahead = Bytes(largest.count() * static_cast<std::int64_t>(random() % 6) / 2);
  return plan;
}

// What `apply` would do at the markers: everything but kernels, syncs and activations.
std::vector<std::size_t> weight_operations(const Program& program) {
  std::vector<std::size_t> kinds;
  for (const std::vector<Repeat>& stage : program.stages) {
    for (const Repeat& repeat : stage) {
      for (std::int64_t time = 0; time < repeat.times; ++time) {
        for (const Op& op : program.bodies[repeat.body].ops) {
          if (std::holds_alternative<op::Enter>(op) || std::holds_alternative<op::Copy>(op) ||
              std::holds_alternative<op::StreamWait>(op))
            kinds.push_back(op.index());
        }
      }
    }
  }
  return kinds;
}

}  // namespace

TEST_CASE("a hand-written plan moves what it says") {
  const Workload workload = five_layers();
  const auto steady = [&](const std::string& members) {
    const Program program = lower(workload, plan_with(members));
    CHECK(find_hazards(workload, program).empty());
    return count_operations(program).passes[2];
  };
  CHECK(steady(R"("depth": 0)").h2d_bytes == Bytes(11121));
  CHECK(steady(R"("depth": 0)").peak_weight_bytes == Bytes(10000));
  CHECK(steady(R"("resident": ["embed", "head"])").h2d_bytes == Bytes(1120));
  CHECK(steady(R"("resident": "blocks")").h2d_bytes == Bytes(10001));
  CHECK(steady(R"("pass_resident": ["blocks.0"])").h2d_bytes == Bytes(11111));
  CHECK(steady(R"("groups": [["embed", "blocks"]], "buffer": "20kB")").h2d_copies == 2);
  CHECK(steady(R"("disk": ["blocks.2"])").disk_read_bytes == Bytes(1000));
  CHECK(steady(R"("policy": "resident")").h2d_copies == 0);
}

TEST_CASE("a mistake in a plan is named") {
  const Workload workload = five_layers();
  const auto load = [&](const std::string& members) { return lower(workload, plan_with(members)); };
  CHECK_THROWS_WITH(load(R"("resident": ["blocks.7"])"), Says("resident[0]") && Says("blocks.2"));
  CHECK_THROWS_WITH(load(R"("residents": [])"), Says("resident"));
  CHECK_THROWS_WITH(load(R"("resident": ["blocks"], "pass_resident": ["blocks.1"])"), Says("overlaps"));
  CHECK_THROWS_WITH(load(R"("buffer": 9999)"), Says("10000 bytes work"));
  CHECK_THROWS_WITH(load(R"("policy": "resident", "depth": 1)"), Says("contradicts"));
  CHECK_THROWS_WITH(load(R"("staging": false, "read_ahead": "1MB")"), Says("contradicts"));
  CHECK_THROWS_WITH(load(R"("policy": "plan.json")"), Says("must be a policy"));
  CHECK_THROWS_WITH(lower(workload, R"({"format": "offsim-plan", "version": 2})"), Says("version"));
  CHECK_THROWS_WITH(lower(workload, "../missing.json"), Says("../missing.json"));

  const Workload other = parse_layer_table("name,bytes,compute_ms\nembed,2,1\n", "other.csv");
  CHECK_THROWS_WITH(lower(workload, plan_to_json(other, random_plan(other, 1), "")), Says("another model"));
}

TEST_CASE("any plan is safe, and its file lowers alike with or without the workload") {
  const std::uint32_t seed = GENERATE(range(0U, 120U));
  Workload workload = random_workload(seed);
  if (seed % 5 == 0) set_calls(workload, 2);
  const Plan plan = random_plan(workload, seed);
  const Program program = lower_plan(workload, plan);
  const std::vector<Hazard> hazards = find_hazards(workload, program);
  CAPTURE(seed);
  CHECK((hazards.empty() ? "" : hazards.front().message).empty());

  const std::string text = plan_to_json(workload, plan, "a test");
  CHECK((lower(workload, text).bodies == program.bodies));
  CHECK((weight_operations(lower(plan_workload(text, "plan.json"), text)) == weight_operations(program)));
}
