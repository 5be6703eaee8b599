#include "offsim/sim/sweep.hpp"

#include <algorithm>

#include "offsim/sim/tune.hpp"
#include "offsim/workloads/load.hpp"
#include "support/catch.hpp"

using namespace offsim;

namespace {

constexpr Bytes kMB{1'000'000};

Workload four_blocks() {
  Workload workload = parse_layer_table(
      "name,bytes,compute_ms\nembed,0,0\nb.0,10MB,1\nb.1,10MB,1\nb.2,10MB,1\nb.3,10MB,1\n", "t.csv");
  set_steps(workload, 4);
  return workload;
}

Machine with_memory(Bytes memory) {
  Machine machine = preset("ideal");
  machine.device_memory = memory;
  return machine;
}

const std::string kStreamed = "diffusers:offload_type=block_level,num_blocks_per_group=1,use_stream=true";

}  // namespace

TEST_CASE("the recommendation passes over rows that do not fit, race, or cannot be run") {
  const Sweep result = sweep(four_blocks(), with_memory(kMB * 25),
                             {"diffusers", "accelerate-sequential", kStreamed, kStreamed + ",version=0.34.0",
                              "prefetch:wrap=true", "resident"});
  std::vector<std::string> order;
  for (const SweepRow& row : result.rows)
    order.push_back((row.on_frontier ? "* " : "") + row.prediction.schedule);
  // 16, 17, 23, 23, 32 and 48 ms, in 40, 20, 20, 20, 10 and 10 MB.
  CHECK(order == std::vector<std::string>{"resident", "* prefetch:wrap=true", kStreamed,
                                          kStreamed + ",version=0.34.0", "* accelerate-sequential",
                                          "diffusers:offload_type=block_level,num_blocks_per_group=1"});
  CHECK_FALSE(result.rows[3].prediction.hazards.empty());
  CHECK(result.recommended == 2);
}

TEST_CASE("of rows within 3% of the fastest, the one with least RAM is recommended") {
  // Streaming pins a second copy of the weights, and saves three uploads of 1 ms in each pass.
  const auto recommended_at = [](double compute_scale) {
    Machine machine = preset("ideal");
    machine.compute_scale = exact(compute_scale, Basis::Given, "");
    const Sweep result = sweep(four_blocks(), machine, {kStreamed, "accelerate-sequential"});
    CHECK(result.baseline == result.recommended);
    return result.rows.at(result.recommended.value()).prediction.policy;
  };
  CHECK(recommended_at(10) == "diffusers");              // 167 ms against 176
  CHECK(recommended_at(30) == "accelerate-sequential");  // 487 ms against 496
}

TEST_CASE("nothing is recommended when nothing fits") {
  CHECK_FALSE(sweep(four_blocks(), with_memory(kMB * 9), {}).recommended);
}

TEST_CASE("rejected points are skipped, and points that mean the same make one row") {
  const Sweep result =
      sweep(four_blocks(), preset("ideal"),
            {"diffusers:num_blocks_per_group=1..2,use_stream=false|true,record_stream=true"});
  CHECK(result.skipped.size() == 2);
  REQUIRE(result.rows.size() == 1);
  CHECK(result.rows[0].prediction.notes.size() == 1);
  CHECK_THROWS_WITH(sweep(four_blocks(), preset("ideal"), {"diffusers:record_stream=true"}),
                    Says("every point"));
  CHECK_THROWS_WITH(sweep(four_blocks(), preset("ideal"), {"resident", "prefech"}),
                    Says("did you mean prefetch?"));
}

TEST_CASE("a merged row keeps the notes of each of its points") {
  Machine machine = preset("ideal");
  machine.compute_scale = exact(100, Basis::Given, "");  // so that deferred frees pile up
  const Sweep result = sweep(four_blocks(), machine,
                             {"diffusers:num_blocks_per_group=1..2,use_stream=true,record_stream=true"});
  const std::vector<std::string>& notes = result.rows.at(0).prediction.notes;
  REQUIRE(notes.size() == 2);
  CHECK_THAT(notes[0], Says("pile up"));
  CHECK_THAT(notes[1], Says("num_blocks_per_group"));
}

TEST_CASE("tuning fills spare memory with resident blocks") {
  std::string csv = "name,bytes,compute_ms\n";
  for (int block = 0; block < 60; ++block) csv += "b." + std::to_string(block) + ",1MB,0.01\n";
  Workload workload = parse_layer_table(csv, "t.csv");
  set_steps(workload, 4);
  // Depth 2 streams through three blocks' worth.
  CHECK_THAT(tune(workload, with_memory(kMB * 44), find_policy("prefetch"))->schedule, Says("resident=41"));
}

TEST_CASE("a tuned runtime is as fast as the best of all its settings that fit") {
  const auto [policy, pattern] = GENERATE(table<std::string, std::string>({
      {"sglang",
       "sglang:prefetch=1..4,resident_layers=0..12,residency_policy=leading|strided,"
       "residency_lifetime=stage|permanent"},
      {"vllm", "vllm:group_size=1..12,num_in_group=1..12,prefetch_step=1..4"},
      {"musubi", "musubi:blocks_to_swap=0..12,use_pinned_memory=true,h2d_only=false|true,ring_size=1..3"},
      {"mmgp", "mmgp:pinnedMemory=true,asyncTransfers=true|false,budgets=1..120"},
  }));
  const int megabytes = GENERATE(45, 85);
  std::string csv = "name,bytes,compute_ms\n";
  for (int block = 0; block < 12; ++block) csv += "b." + std::to_string(block) + ",10MB,0.6\n";
  Workload workload = parse_layer_table(csv, "t.csv");
  set_steps(workload, 6);
  const Machine machine = with_memory(kMB * megabytes);
  const std::vector<SweepRow> rows = sweep(workload, machine, {pattern}).rows;
  const Prediction& best =
      std::ranges::find_if(rows, [](const SweepRow& row) { return is_usable(row.prediction); })->prediction;
  const Prediction tuned = tune(workload, machine, find_policy(policy)).value();
  INFO(tuned.schedule << " against " << best.schedule);
  CHECK(is_usable(tuned));
  CHECK(tuned.timing.total == best.timing.total);
}

TEST_CASE("tuning keeps the margin, gives up pinning if it must, and shows what cannot fit") {
  const Policy& sglang = find_policy("sglang");
  Machine slow_link = with_memory(kMB * 40);
  set_link(slow_link, "1GB/s");
  CHECK(tune(four_blocks(), slow_link, sglang)->timing.peak_device == kMB * 40);
  CHECK(tune(four_blocks(), slow_link, sglang, kMB)->timing.peak_device <= kMB * 39);
  CHECK_FALSE(tune(four_blocks(), with_memory(kMB * 9), sglang)->fits);

  Machine unpinned = with_memory(kMB * 25);
  unpinned.pinned_limit = Bytes(0);
  CHECK_THAT(tune(four_blocks(), unpinned, sglang)->schedule, Says("pin_cpu_memory=false"));
}

TEST_CASE("the plan is the fastest row that fits, beside a tuned row for each policy that has dials") {
  Machine machine = with_memory(kMB * 35);
  set_link(machine, "1GB/s");
  const std::vector<SweepRow> rows = sweep_with_plan(four_blocks(), machine).rows;
  const auto plan =
      std::ranges::find_if(rows, [](const SweepRow& row) { return row.prediction.schedule == kPlanRow; });
  REQUIRE(plan != rows.end());
  for (const SweepRow& row : rows) {
    if (is_usable(row.prediction)) CHECK(plan->prediction.timing.total <= row.prediction.timing.total);
  }
  CHECK(std::ranges::count(rows, true, &SweepRow::tuned) ==
        std::ranges::count_if(all_policies(), [&](const Policy& policy) {
          return policy.dials != nullptr && applies_to(policy, four_blocks(), machine);
        }));
}
