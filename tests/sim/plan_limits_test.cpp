#include <algorithm>

#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/workloads/load.hpp"
#include "sim/raised_limits.hpp"
#include "support/catch.hpp"

// Plans where the device, the RAM or pinned memory is short.
using namespace offsim;

namespace {

Bytes megabytes(std::int64_t count) { return Bytes(1'000'000) * count; }

double step_ms(const PlanOutcome& outcome) { return outcome.prediction.step.real() / 1e6; }

// Its link takes 10 GB/s, a copy within RAM 4 GB/s, a pageable upload 2 GB/s and its disk 1 GB/s.
Machine with_slow_host(std::int64_t memory_mb) {
  Machine machine = preset("ideal");
  machine.device_memory = megabytes(memory_mb);
  machine.host_copy_rate = exact(4e9, Basis::Given, "");
  machine.pageable_upload_rate = exact(2e9, Basis::Given, "");
  machine.disk_read_rate = exact(1e9, Basis::Given, "");
  return machine;
}

}  // namespace

TEST_CASE("layers take turns being resident where that saves uploads") {
  // With 8 layers and room for 4, three fixed residents leave 5 uploads of 10 ms. A layer that stays is held
  // while 7 others run, and 3 are held at any time, so turns can save 8 * 3 / 7 uploads and no more.
  const Workload workload = table_of(std::vector(8, std::pair<std::int64_t, double>(100, 0.001)), 100);
  const Machine machine = with_slow_host(400);
  const PlanOutcome outcome = find_plan(workload, machine);
  CHECK(step_ms(outcome) == Approx(10 * (8 - 24.0 / 7)).epsilon(0.01));
  const Program program = lower(workload, plan_to_json(workload, outcome.plan.value(), "a test"));
  CHECK(run_engine(workload, program, machine) == outcome.prediction.timing);
}

TEST_CASE("where the host's copies set the pace, the bound counts them and the plan keeps the reader busy") {
  const Workload workload = table_of(std::vector(400, std::pair<std::int64_t, double>(5, 0.25)), 10);
  Machine machine = with_slow_host(500);
  double host_ms = 0;
  SECTION("1000 MB are neither on the device nor pinned") {
    machine.pinned_limit = megabytes(500);
    host_ms = 1000 / 4.0;
  }
  SECTION("700 MB come from the disk, and 300 MB from pageable memory") {
    machine.pinned_limit = megabytes(500);
    machine.ram = machine.system_ram + machine.process_ram + megabytes(800);
    host_ms = 700 / 1.0 + 300 / 4.0;
  }
  const PlanOutcome outcome = find_plan(workload, machine, {.quick = true});
  CHECK(outcome.bound.host.real() / 1e6 == Approx(host_ms));
  CHECK(outcome.bound.step.real() / 1e6 >= host_ms);
  CHECK(step_ms(outcome) >= outcome.bound.step.real() / 1e6);
  CHECK(step_ms(outcome) <= 1.05 * host_ms);
}

TEST_CASE("a layer needs no buffer while the activations of another peak") {
  Workload workload = table_of({{100, 1}, {10, 1}}, 4);
  std::vector<Step>& steps = workload.passes.front().steps;
  std::int64_t activation_mb = 10;  // for the first kernel, and 100 for the second
  for (const Step& each : std::exchange(steps, {})) {
    if (std::holds_alternative<step::Run>(each)) {
      steps.insert(steps.end(),
                   {step::Allocate{0, megabytes(std::exchange(activation_mb, 100))}, each, step::Free{0}});
    } else {
      steps.push_back(each);
    }
  }
  CHECK(find_plan(workload, with_slow_host(109)).needs.memory == megabytes(110));
  const PlanOutcome outcome = find_plan(workload, with_slow_host(110));
  CHECK(step_ms(outcome) == Approx(10 + 1 + 1 + 1));
}

TEST_CASE("more device memory, RAM or pinned memory does not give a slower plan") {
  const std::uint32_t seed = GENERATE(range(0U, 12U));
  const RaisedLimits drawn = draw_raised_limits(seed, 8);
  Nanoseconds before = find_plan(drawn.workload, drawn.machines.front()).prediction.timing.total;
  for (std::size_t raise = 1; raise < drawn.machines.size(); ++raise) {
    const PlanOutcome outcome = find_plan(drawn.workload, drawn.machines[raise]);
    CAPTURE(seed, raise);
    REQUIRE(outcome.plan);
    CHECK(outcome.bound.step <= outcome.prediction.step);
    CHECK(outcome.prediction.timing.total.real() <= 1.005 * before.real());
    before = std::min(before, outcome.prediction.timing.total);
  }
}
