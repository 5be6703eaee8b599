// What every policy must do. A new policy joins by existing: its default, each of its switches and choices,
// and settings along each of its dials are checked here.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "offsim/core/error.hpp"
#include "offsim/schedules/counts.hpp"
#include "offsim/schedules/hazards.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/machine.hpp"
#include "programs.hpp"
#include "support/catch.hpp"
#include "support/random_workload.hpp"

namespace offsim {
namespace {

// Two lists of blocks with layers of their own, between an embedding and a head.
Workload two_lists(int passes) {
  std::string table = "name,bytes,compute_ms\nembed,1MB,1\n";
  for (int block = 0; block < 3; ++block)
    table += fmt::format("double.{0}.a,9MB,2\ndouble.{0}.b,5MB,1\n", block);
  for (int block = 0; block < 5; ++block)
    table += fmt::format("single.{0}.a,4MB,1\nsingle.{0}.b,3MB,1\n", block);
  Workload workload = parse_layer_table(table + "head,2MB,1\n", "table.csv");
  set_steps(workload, passes);
  return workload;
}

std::vector<std::string> settings_of(const Policy& policy, const Workload& workload) {
  std::vector<std::string> settings{policy.name};
  for (const OptionSpec& spec : policy.options) {
    if (spec.kind == OptionKind::Switch)
      settings.push_back(fmt::format("{}:{}={}", policy.name, spec.name, spec.default_value != "true"));
    if (spec.kind == OptionKind::Choice)
      settings.push_back(fmt::format("{}:{}={}", policy.name, spec.name, spec.choices.back()));
  }
  if (policy.dials == nullptr || !applies_to(policy, workload, preset("ideal"))) return settings;
  for (const Dial& dial : policy.dials(workload, preset("ideal"))) {
    for (const std::int64_t index : std::set<std::int64_t>{0, dial.last / 2, dial.last})
      settings.push_back(dial.at(index).schedule);
  }
  return settings;
}

template <class Check>
void for_each_program(const Workload& workload, const Check& check) {
  for (const Policy& policy : all_policies()) {
    int accepted = 0;
    for (const std::string& schedule : settings_of(policy, workload)) {
      INFO(workload.name << ", " << schedule);
      Program program;
      try {
        program = lower(workload, schedule);
      } catch (const RejectedOptions&) {
        continue;
      }
      ++accepted;
      check(policy, program);
    }
    CHECK((accepted > 0 || !applies_to(policy, workload, preset("ideal"))));
  }
}

std::vector<KernelId> kernels_of(const Workload& workload) {
  std::vector<KernelId> kernels;
  for (const Stage& stage : workload.stages) {
    for (const PassId pass : stage.passes) {
      for (const Step& each : workload.passes[pass].steps) {
        if (const auto* run = std::get_if<step::Run>(&each)) kernels.push_back(run->kernel);
      }
    }
  }
  return kernels;
}

// The kernels that it launches. Fails if a buffer is allocated while alive, or used or freed while not.
std::vector<KernelId> follow_buffers(const Program& program) {
  std::vector<KernelId> kernels;
  Table<BufferId, bool> alive(program.buffers.size(), false);
  for (const BufferId buffer : program.loaded) alive[buffer] = true;
  int faults = 0;
  const auto turn = [&](BufferId buffer, bool to) {
    faults += alive[buffer] == to ? 1 : 0;
    alive[buffer] = to;
  };
  const Overloaded follow{
      [&](const op::Allocate& allocate) { turn(allocate.buffer, true); },
      [&](const op::Free& free) { turn(free.buffer, false); },
      [&](const op::Copy& copy) { faults += alive[copy.from] && alive[copy.to] ? 0 : 1; },
      [&](const op::HostCopy& copy) { faults += alive[copy.from] && alive[copy.to] ? 0 : 1; },
      [&](const op::Launch& launch) { kernels.push_back(launch.kernel); },
      [](const auto&) {}};
  std::vector<const Body*> bodies = bodies_in_order(program);
  bodies.insert(bodies.begin(), &program.setup);
  for (const Body* body : bodies) {
    for (const Op& each : body->ops) std::visit(follow, each);
  }
  CHECK(faults == 0);
  return kernels;
}

}  // namespace

TEST_CASE("Every policy is safe where each block runs once and in order, and holds no weight twice") {
  Workload twice = two_component_pipeline();
  set_calls(twice, 2);
  for (const Workload& workload : {two_lists(4), equal_blocks(1, 100, 1, 3, "embed,1,1\n"), twice}) {
    for_each_program(workload, [&](const Policy&, const Program& program) {
      for (const Hazard& hazard : find_hazards(workload, program)) FAIL_CHECK(hazard.message);
      for (const Counts& pass : count_operations(program).passes)
        CHECK(pass.peak_weight_bytes <= totals(workload).weight_bytes);
      CHECK(follow_buffers(program) == kernels_of(workload));
    });
  }
}

TEST_CASE("Every policy uploads in a pass at least what it reads and did not hold") {
  const Workload workload = two_lists(4);
  for_each_program(workload, [&](const Policy&, const Program& program) {
    const std::vector<Counts> passes = count_operations(program).passes;
    CHECK(passes[1].end_weight_bytes + passes[2].h2d_bytes >= totals(workload).weight_bytes);
  });
}

TEST_CASE("Every policy settles into a cycle, so that a long run stores no more than a short one") {
  const Workload shorter = two_lists(40);
  const Workload longer = two_lists(160);
  for_each_program(shorter, [&](const Policy&, const Program& program) {
    CHECK(lower(longer, program.schedule).bodies.size() == program.bodies.size());
  });
}

TEST_CASE("Every policy's spelling gives the same program again, and a runtime has flags for it") {
  const Workload workload = two_component_pipeline();
  for_each_program(workload, [&](const Policy& policy, const Program& program) {
    const Program again = lower(workload, program.schedule);
    CHECK(again.schedule == program.schedule);
    CHECK((again.setup == program.setup && again.bodies == program.bodies));
    CHECK(flags_for(workload, program.schedule).has_value() ==
          (policy.flags != nullptr && !why_not_runnable(workload, program.schedule)));
  });
}

TEST_CASE(
    "On irregular models every policy runs each kernel, keeps its buffers straight and never deadlocks") {
  for (std::uint32_t seed = 0; seed < 20; ++seed) {
    const Workload workload = random_workload(seed);
    const std::vector<KernelId> kernels = kernels_of(workload);
    for_each_program(workload, [&](const Policy& policy, const Program& program) {
      CHECK(follow_buffers(program) == kernels);
      for (const Hazard& hazard : find_hazards(workload, program)) {
        // diffusers has races of its own, and cache-dit one where a leaf's weight is read outside its call.
        // The others can only miss a block that runs out of turn.
        const bool is_its_own =
            policy.name == "diffusers" || (policy.name == "cache-dit" && hazard.kind == HazardKind::Unwaited);
        if (hazard.kind == HazardKind::Deadlock || (hazard.kind != HazardKind::Absent && !is_its_own))
          FAIL_CHECK(hazard.message);
      }
    });
  }
}

}  // namespace offsim
