#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/plan/layout.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/sim/sweep.hpp"
#include "offsim/workloads/load.hpp"
#include "support/catch.hpp"
#include "support/random_workload.hpp"

using namespace offsim;

namespace {

constexpr Bytes kPlanMB{1'000'000};
constexpr Nanoseconds kPlanMs{1'000'000};

// On the ideal link, each layer takes 10 ms to upload.
Workload equal_layers(int layers, int compute_ms, int steps) {
  std::string table = "name,bytes,compute_ms\n";
  for (int layer = 0; layer < layers; ++layer)
    table += fmt::format("blocks.{},100MB,{}\n", layer, compute_ms);
  Workload workload = parse_layer_table(table, "table.csv");
  set_steps(workload, steps);
  return workload;
}

Machine card_of(std::string_view name, Bytes memory) {
  Machine machine = preset(name);
  machine.device_memory = memory;
  return machine;
}

Bytes bytes_at_home(const Workload& workload, const Plan& plan, Home home) {
  Bytes sum;
  for (const WeightGroup& group : plan.components.front().groups) {
    if (group.keep == Keep::Run || group.home != home) continue;
    for (const TensorId tensor : group.tensors) sum += workload.tensors[tensor].bytes;
  }
  return sum;
}

}  // namespace

TEST_CASE("with room for one layer nothing overlaps, and the bound proves it") {
  const PlanOutcome outcome = find_plan(equal_layers(6, 4, 10), card_of("ideal", kPlanMB * 100));
  CHECK(outcome.prediction.step == kPlanMs * 6 * (10 + 4));
  CHECK(outcome.bound.step == kPlanMs * 6 * (10 + 4));
  CHECK(outcome.bound.compute == kPlanMs * 24);
  CHECK(outcome.bound.link == kPlanMs * 50);
}

TEST_CASE("spare memory hides copies that would otherwise bound the step") {
  // Streaming all 12 layers takes 120 ms. With 6 resident and 2 slots, each upload has 2 kernels to hide
  // behind.
  const PlanOutcome outcome = find_plan(equal_layers(12, 5, 10), card_of("ideal", kPlanMB * 800));
  CHECK(outcome.prediction.step == kPlanMs * 60);
  CHECK(outcome.bound.step == kPlanMs * 60);
  CHECK(outcome.prediction.passes[5].h2d_bytes == kPlanMB * 600);
}

TEST_CASE("a model that just fits stays resident") {
  const Workload workload = parse_layer_table("name,bytes,compute_ms\na,100MB,1\nb,0,1\n", "table.csv");
  CHECK(find_plan(workload, card_of("ideal", kPlanMB * 100)).prediction.timing.total == kPlanMs * 2);
}

TEST_CASE("an impossible budget gives the smallest one that works") {
  const Workload table =
      parse_layer_table("name,bytes,compute_ms\na,70MB,1\nb,300MB,1\nc,20MB,1\n", "table.csv");
  CHECK(find_plan(table, card_of("ideal", kPlanMB * 299)).needs.memory == kPlanMB * 300);
  CHECK(find_plan(table, card_of("ideal", kPlanMB * 300), {.margin = kPlanMB}).needs.memory == kPlanMB * 301);

  const std::uint32_t seed = GENERATE(range(0U, 8U));
  const std::string_view gpu = seed % 2 == 0 ? "ideal" : "rtx-4090";
  const Workload workload = random_workload(seed);
  const PlanOutcome refused = find_plan(workload, card_of(gpu, Bytes(1)));
  CAPTURE(seed);
  REQUIRE(refused.needs.memory);
  CHECK(find_plan(workload, card_of(gpu, *refused.needs.memory)).plan);
  CHECK_FALSE(
      find_plan(workload, card_of(gpu, *refused.needs.memory - (gpu == "ideal" ? Bytes(1) : kMiB))).plan);
}

TEST_CASE("plans are safe, keep their margin, survive their file, and no policy beats them or their bound") {
  const std::uint32_t seed = GENERATE(range(0U, 24U));
  Workload workload = random_workload(seed);
  if (seed % 4 >= 2) set_steps(workload, 24);
  const std::string_view gpu = seed % 2 == 0 ? "ideal" : "t4";
  const Bytes margin = default_margin(preset(gpu));
  const std::vector<FrontierPoint> ends = find_frontier(workload, preset(gpu), margin, 2);
  const Bytes memory((ends.front().memory * 2 + ends.back().memory).count() / 3);
  const Machine machine = card_of(gpu, memory);

  PlanRequest request;
  std::vector<Prediction> policies;
  for (const SweepRow& row : sweep(workload, within_margin(machine, margin),
                                   {"accelerate-model", "comfyui:novram=true,async_offload=2|4",
                                    "diffusers:offload_type=leaf_level,use_stream=true",
                                    "prefetch:depth=0..2,resident=0|2,wrap=true,flat=true"})
                                 .rows) {
    request.rivals.push_back({row.prediction.schedule});
    if (is_usable(row.prediction))
      policies.push_back(simulate(workload, lower(workload, row.prediction.schedule), machine));
  }
  const PlanOutcome outcome = find_plan(workload, machine, request);
  CAPTURE(seed);
  REQUIRE(outcome.plan);
  const Program program = lower(workload, plan_to_json(workload, *outcome.plan, "a test"));
  CHECK(is_usable(simulate(workload, program, within_margin(machine, margin))));
  CHECK(run_engine(workload, program, machine) == outcome.prediction.timing);
  CHECK(outcome.bound.step <= outcome.prediction.step);
  CHECK_FALSE(policies.empty());
  for (const Prediction& policy : policies) {
    CAPTURE(policy.schedule);
    CHECK(outcome.prediction.timing.total <= policy.timing.total);
    CHECK(outcome.bound.step <= policy.step);
  }
}

TEST_CASE("the planner's estimate is the simulator's time, host costs included") {
  Machine machine = preset("h100");
  machine.caching_allocators = false;
  machine.device_malloc_cost = {};
  machine.pin_rate = machine.wake_cost = machine.first_touch_rate = machine.host_free_rate = {};
  Workload workload = parse_layer_table(
      "name,bytes,compute_ms\na,9MB,0.1\nb,2MB,0.3\nc,30MB,0.01\na,9MB,0.2\nd,1MB,0.01\ne,12MB,0.9\n",
      "table.csv");
  set_steps(workload, 5);
  const planning::Profile profile = planning::profile_of(workload, ComponentId(0), machine);
  const int host = GENERATE(0, 1, 2, 3);  // pinned, pageable, and from disk with and without a reader
  planning::Allowance allowance{.device = kPlanMB * 44, .lasting = kPlanMB * 44};
  if (host == 1) allowance.host.pinned = kPlanMB * 35;
  if (host >= 2) {
    allowance.host = {kPlanMB * 35, kPlanMB * (host == 2 ? 35 : 0)};
    machine.ram = machine.system_ram + machine.process_ram;  // a plan uses the disk only when the RAM is full
  }
  const planning::Grouping grouping =
      planning::search(profile, allowance, machine, planning::Effort::Quick).value();
  Plan plan{.staging = grouping.ring > Bytes(0), .read_ahead = grouping.ring};
  plan.components.add(planning::component_plan(profile, grouping));
  CHECK(planning::estimate(profile, grouping, machine)->time ==
        Approx(run_engine(workload, lower_plan(workload, plan), machine).total.real()).epsilon(1e-5));
}

TEST_CASE("a slow host makes the plan move small layers together") {
  std::string table = "name,bytes,compute_ms\n";
  for (int layer = 0; layer < 200; ++layer) table += fmt::format("blocks.{},1MB,0.06\n", layer);
  Workload workload = parse_layer_table(table, "table.csv");
  set_steps(workload, 10);
  Machine machine = card_of("ideal", kPlanMB * 150);
  machine.hook_cost = exact(1e-3, Basis::Given, "");
  const PlanOutcome outcome = find_plan(workload, machine);
  // More than 50 layers stream, and the 12 ms of compute hide 12 hooks at most.
  CHECK(outcome.prediction.passes[5].h2d_copies <= 12);
  CHECK(outcome.prediction.step == kPlanMs * 12);
}

TEST_CASE("weights go to pageable memory and then to disk only as far as the host is short") {
  const Workload workload = equal_layers(40, 5, 10);
  Machine machine = card_of("rtx-4090", kGiB * 2);
  const PlanOutcome free = find_plan(workload, machine);
  CHECK(bytes_at_home(workload, *free.plan, Home::Pinned) >= kPlanMB * 2700);

  machine.pinned_limit = kPlanMB * 1500;
  const PlanOutcome unpinned = find_plan(workload, machine);
  CHECK(unpinned.prediction.timing.peak_pinned <= kPlanMB * 1500);
  CHECK(bytes_at_home(workload, *unpinned.plan, Home::Pinned) >= kPlanMB * 1100);
  CHECK(bytes_at_home(workload, *unpinned.plan, Home::Disk) == Bytes(0));

  machine.pinned_limit.reset();
  const Bytes taken = machine.system_ram + machine.process_ram;
  machine.ram = taken + kPlanMB * 2000;
  const PlanOutcome spilled = find_plan(workload, machine);
  REQUIRE(spilled.plan);
  CHECK(spilled.prediction.timing.peak_host <= machine.process_ram + kPlanMB * 2000);
  CHECK(bytes_at_home(workload, *spilled.plan, Home::Pinned) >= kPlanMB * 1600);
  // 4000 MB of weights, less 2000 in RAM and 1238 on the device, at 3 GB/s.
  CHECK(to_seconds(spilled.bound.disk) == Approx(0.254).margin(0.001));
  CHECK(spilled.bound.step <= spilled.prediction.step);

  machine.ram = taken + kPlanMB * 50;
  const PlanOutcome refused = find_plan(workload, machine);
  CHECK(refused.needs.ram == taken + kMiB * 96);  // one layer, in whole MiB
  CHECK_FALSE(refused.needs.memory);
  machine.ram = refused.needs.ram;
  CHECK(find_plan(workload, machine).plan);
}

TEST_CASE("the frontier runs from one layer to the whole model, and a target takes the least memory") {
  const Workload workload = equal_layers(12, 5, 10);
  const std::vector<FrontierPoint> frontier = find_frontier(workload, preset("ideal"), Bytes(), 12);
  CHECK(frontier.front().memory == kPlanMB * 100);
  CHECK(frontier.front().step == kPlanMs * 180);
  CHECK(frontier.back().total == kPlanMs * 600);
  CHECK(std::ranges::is_sorted(frontier, {}, &FrontierPoint::memory));

  // With 7 slots, 6 resident layers leave one slot, which is idle whenever its own layer runs.
  CHECK(least_memory_for(workload, preset("ideal"), Bytes(), kPlanMs * 60) == kPlanMB * 800);
  CHECK_FALSE(least_memory_for(workload, preset("ideal"), Bytes(), kPlanMs * 59));
  CHECK_FALSE(least_memory_for(workload, card_of("ideal", kPlanMB * 700), Bytes(), kPlanMs * 60));
}

TEST_CASE("uploads on two streams cannot overlap compute in the memory of one layer") {
  const Workload workload = equal_layers(6, 4, 10);
  const Timing timing =
      run_engine(workload, lower(workload, "comfyui:novram=true,async_offload=2"), preset("ideal"));
  CHECK(timing.passes[5] == kPlanMs * 60);
  CHECK(timing.peak_device == kPlanMB * 200);
}
