#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <random>

#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/workloads/load.hpp"
#include "support/catch.hpp"

// The planner against exhaustive searches that share no code with it or with the simulator.
// Sizes are in MB and times in ms, so the link of 1 GB/s moves 1 in 1.
using namespace offsim;

namespace {

struct SmallModel {
  std::vector<int> sizes;
  std::vector<int> times;
  int memory = 0;
  int steps = 0;
};

SmallModel small_model(std::uint32_t seed, std::size_t layers, int steps) {
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  SmallModel model{.steps = steps};
  const int longest = 20 * up_to(6);
  int all = 0;
  for (std::size_t layer = 0; layer < layers; ++layer) {
    all += model.sizes.emplace_back(up_to(100));
    model.times.push_back(up_to(longest));
  }
  const int largest = *std::ranges::max_element(model.sizes);
  model.memory = largest + up_to(all - largest) - 1;
  return model;
}

PlanOutcome plan_for(const SmallModel& model) {
  std::string table = "name,bytes,compute_ms\n";
  for (std::size_t layer = 0; layer < model.sizes.size(); ++layer)
    table += fmt::format("blocks.{},{}MB,{}\n", layer, model.sizes[layer], model.times[layer]);
  Workload workload = parse_layer_table(table, "table.csv");
  set_steps(workload, model.steps);
  Machine machine = preset("ideal");
  set_link(machine, "1GB/s");
  machine.device_memory = Bytes(std::int64_t{1'000'000} * model.memory);
  return find_plan(workload, machine);
}

// When each kernel of the run ends; nothing if the memory is too small. Bit `k % cycle` of `stays` says that
// the layer of kernel k is still there from the pass before. Every other one is uploaded, in turn, as soon as
// there is room for it from then on.
std::vector<int> kernel_ends(const SmallModel& model, std::uint32_t stays, int cycle) {
  const int layers = static_cast<int>(model.sizes.size());
  const int count = layers * model.steps;
  const auto is_there = [&](int kernel) { return (stays >> kernel % cycle & 1U) != 0; };
  std::vector<int> held(count, 0);
  for (int kernel = 0; kernel < count; ++kernel) {
    for (int during = is_there(kernel) ? std::max(kernel - layers + 1, 0) : kernel; during <= kernel;
         ++during) {
      held[during] += model.sizes[kernel % layers];
      if (held[during] > model.memory) return {};
    }
    // A layer that stays after the last pass is not freed either.
    for (int during = kernel + 1; kernel + layers >= count && is_there(kernel + layers) && during < count;
         ++during) {
      held[during] += model.sizes[kernel % layers];
      if (held[during] > model.memory) return {};
    }
  }
  std::vector<int> ends;
  int link = 0;
  int issued_at = 0;
  for (int kernel = 0; kernel < count; ++kernel) {
    const int size = model.sizes[kernel % layers];
    int start = kernel > 0 ? ends.back() : 0;
    if (!is_there(kernel)) {
      int from = kernel;
      while (from > std::max(issued_at, kernel - layers + 1) && held[from - 1] + size <= model.memory)
        held[--from] += size;
      issued_at = from;
      link = std::max(link, from > 0 ? ends[from - 1] : 0) + size;
      start = std::max(start, link);
    }
    ends.push_back(start + model.times[kernel % layers]);
  }
  return ends;
}

}  // namespace

TEST_CASE("a plan is within 1% of the best of all sets of resident layers") {
  // The planner itself tries every set only up to 12 layers.
  const std::uint32_t seed = GENERATE(range(0U, 30U));
  const int layers = seed < 6 ? 13 + static_cast<int>(seed % 2) : 3 + static_cast<int>(seed % 7);
  const SmallModel model = small_model(seed, layers, seed % 3 == 0 ? 1 : seed < 6 ? 4 : 11);
  int best = std::numeric_limits<int>::max();
  for (std::uint32_t resident = 0; resident < 1U << layers; ++resident) {
    const std::vector<int> ends = kernel_ends(model, resident, layers);
    if (!ends.empty()) best = std::min(best, ends.back());
  }
  const PlanOutcome outcome = plan_for(model);
  CAPTURE(seed);
  REQUIRE(outcome.plan);
  const double total = outcome.prediction.timing.total.real() / 1e6;
  CHECK(total <= 1.01 * best);
  CHECK(total >= best);
}

TEST_CASE("the bound holds for every schedule, also one whose resident layers take turns") {
  const std::uint32_t seed = GENERATE(range(100U, 140U));
  const int layers = 2 + static_cast<int>(seed % 3);
  const SmallModel model = small_model(seed, layers, seed % 2 == 0 ? 14 : 1 + static_cast<int>(seed % 5));
  const PlanOutcome outcome = plan_for(model);
  REQUIRE(outcome.plan);
  const bool steady = model.steps == 14;
  CHECK(outcome.bound.scope == (steady ? BoundScope::Steady : BoundScope::Reserved));

  // A short run's bound holds for each pass, and a long one's for the mean of a cycle.
  double fastest = std::numeric_limits<double>::infinity();
  for (std::uint32_t stays = 0; stays < 1U << 2 * layers; ++stays) {
    const std::vector<int> ends = kernel_ends(model, stays, 2 * layers);
    if (ends.empty()) continue;
    const auto end_of = [&](int pass) { return pass == 0 ? 0 : ends[pass * layers - 1]; };
    if (steady) fastest = std::min(fastest, (end_of(13) - end_of(7)) / 6.0);
    for (int pass = 1; !steady && pass <= model.steps; ++pass)
      fastest = std::min<double>(fastest, end_of(pass) - end_of(pass - 1));
  }
  int compute = 0;
  int weights = 0;
  for (int layer = 0; layer < layers; ++layer) {
    compute += model.times[layer];
    weights += model.sizes[layer];
  }
  CAPTURE(seed);
  const double bound = outcome.bound.step.real() / 1e6;
  REQUIRE(fastest < std::numeric_limits<double>::infinity());
  CHECK(bound <= fastest);
  CHECK(bound >= std::max(compute, weights - model.memory));
}
