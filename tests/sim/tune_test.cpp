#include "offsim/sim/tune.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/schedules/neighbours.hpp"
#include "offsim/sim/sweep.hpp"
#include "offsim/workloads/catalog.hpp"
#include "offsim/workloads/load.hpp"
#include "support/catch.hpp"

namespace offsim::tune_test {

TEST_CASE("on a real card a tuned row fits, leaves its margin, and is within 2% of the best hand setting") {
  const auto [policy, by_hand] = GENERATE(table<std::string, std::string>({
      {"cache-dit",
       "cache-dit:async_transfer=true,prefetch_limit=true,transfer_buckets=1|2,persistent_buckets=160|180,"
       "persistent_bins=8|32"},
      {"zero-inference",
       "zero-inference:prefetch_bucket_size=0|1e7,max_live_parameters=1e8,param_persistence_threshold=1e9,"
       "model_persistence_threshold=4.6e9|4.8e9|5e9"},
      {"vllm", "vllm:group_size=4..8,num_in_group=2..3"},
      {"accelerate-auto", "accelerate-auto:max_memory=10GiB|10.5GiB|11GiB"},
  }));
  const Workload llama = load_entry(*find_in_catalog("llama-3-8b"));
  const Machine card = preset("rtx-3060");
  Machine smaller = card;
  *smaller.device_memory -= kMiB * 256;

  const Prediction tuned = tune(llama, card, find_policy(policy), kMiB * 256).value();
  INFO(tuned.schedule);
  CHECK(is_usable(tuned));
  CHECK(run_engine_within(llama, lower(llama, tuned.schedule), smaller));
  const std::vector<SweepRow> rows = sweep(llama, smaller, {by_hand}).rows;
  const auto best = std::ranges::find_if(rows, is_usable, &SweepRow::prediction);
  REQUIRE(best != rows.end());
  CHECK(tuned.timing.total.real() <= 1.02 * best->prediction.timing.total.real());
}

TEST_CASE("tuning steps back from a card so full that the allocator keeps emptying its cache") {
  const Workload flux = select_component(load_entry(*find_in_catalog("flux-dev")), "transformer");
  Machine card = preset("rtx-4090");
  card.device_memory = kGiB * 12;
  const auto with_persistent = [&](const char* elements) {
    const std::string schedule = fmt::format(
        "zero-inference:prefetch_bucket_size=6e7,max_live_parameters=1.2e8,"
        "param_persistence_threshold=4e7,model_persistence_threshold={}",
        elements);
    return run_engine_within(flux, lower(flux, schedule), card).value().total.real();
  };
  const double by_hand = std::min(with_persistent("4.6e9"), with_persistent("4.9e9"));
  CHECK(tune(flux, card, find_policy("zero-inference"))->timing.total.real() <= 1.02 * by_hand);
}

TEST_CASE("every tuned row fits wherever one of its policy's usual settings does") {
  std::string table = "name,bytes,compute_ms\n";
  for (int block = 0; block < 8; ++block)
    table += fmt::format("b.{0}.x,130MB,2\nb.{0}.y,{1}MB,3\n", block, 70 + block);
  Workload workload = parse_layer_table(table, "t.csv");
  set_steps(workload, 3);
  Machine machine = preset("rtx-4090");
  machine.device_memory = machine.context + kMiB * GENERATE(700, 1100);
  for (const Policy& policy : all_policies()) {
    if (policy.dials == nullptr || !applies_to(policy, workload, machine)) continue;
    const Prediction tuned = tune(workload, machine, policy).value();
    const Prediction usual = sweep(workload, machine, {policy.name}).rows.front().prediction;
    INFO(tuned.schedule);
    if (!is_usable(usual)) continue;
    CHECK(is_usable(tuned));
    CHECK(tuned.timing.total <= usual.timing.total);
  }
}

TEST_CASE("tuning keeps to the modes that the runtime has for the model") {
  Workload flux = select_component(load_entry(*find_in_catalog("flux-dev")), "transformer");
  set_steps(flux, 3);
  const std::string schedule = tune(flux, preset("rtx-3060"), find_policy("musubi")).value().schedule;
  INFO(schedule);
  CHECK(flags_for(flux, schedule));
  CHECK_THAT(tune(flux, preset("rtx-4080"), find_policy("comfyui"))->schedule, !Says("disable_dynamic_vram"));
}

TEST_CASE("where the fastest setting races, tuning finds the fastest that does not") {
  Workload workload =
      parse_layer_table("name,bytes,compute_ms\nembed,0,0\nb.0,10MB,1\nb.1,10MB,1\nb.2,10MB,1\n", "t.csv");
  set_steps(workload, 4);
  // That release does not wait for the last group. Its copies overlap kernels, which accelerate's do not.
  static constexpr const char* kRacing = "diffusers:offload_type=block_level,use_stream=true,version=0.34.0";
  Policy policy = find_policy("accelerate-sequential");
  policy.dials = [](const Workload&, const Machine&) {
    return std::vector<Dial>{{0, [](std::int64_t) { return Setting{kRacing}; }}};
  };
  const Prediction racing = simulate(workload, lower(workload, kRacing), preset("ideal"));
  const Prediction tuned = tune(workload, preset("ideal"), policy).value();
  REQUIRE_FALSE(racing.hazards.empty());
  CHECK(tuned.schedule == "accelerate-sequential");
  CHECK(racing.timing.total < tuned.timing.total);
}

TEST_CASE("a dial with a setting for each of thousands of rows is tuned to within 0.1% of its best") {
  // Each copy takes 1 ms, and hides all the kernels. Beside three blocks in flight, 1,234 can stay.
  std::string table = "name,bytes,compute_ms\n";
  for (int block = 0; block < 3000; ++block) table += fmt::format("b.{},1MB,0.0001\n", block);
  Workload workload = parse_layer_table(table, "t.csv");
  set_steps(workload, 2);
  Machine machine = preset("ideal");
  set_link(machine, "1GB/s");
  machine.device_memory = Bytes(1'237'000'000);
  // An estimate that is far too low leaves the search to find them.
  Policy policy = find_policy("prefetch");
  policy.options.clear();
  policy.dials = [](const Workload&, const Machine&) {
    const auto at = [](std::int64_t index) {
      return Setting{fmt::format("prefetch:depth=2,resident={}", index),
                     Bytes(index * 1'000'000 + 900'000'000)};
    };
    return std::vector<Dial>{{3000, at}};
  };
  const Prediction tuned = tune(workload, machine, policy).value();
  CHECK(tuned.fits);
  CHECK(to_seconds(tuned.timing.total) <= 1.001 * 2 * (3000 - 1234) * 1e-3);
}

TEST_CASE("a neighbour differs in one option, in each part that shares its value") {
  std::vector<std::string> near;
  for (const auto& own :
       neighbours_of("lightx2v;vae=resident;unet=lightx2v:lazy_load=true", find_policy("lightx2v")))
    near.insert(near.end(), own.begin(), own.end());
  CHECK(near ==
        std::vector<std::string>{
            "lightx2v:cpu_offload=false;vae=resident:;unet=lightx2v:cpu_offload=false,lazy_load=true",
            "lightx2v:offload_granularity=phase;vae=resident:;unet=lightx2v:offload_granularity=phase,"
            "lazy_load=true",
            "lightx2v:;vae=resident:;unet=lightx2v:"});
}

}  // namespace offsim::tune_test
