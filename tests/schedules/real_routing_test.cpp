// Caches and draws against real traces, which are read in place.
#include <cmath>
#include <filesystem>
#include <map>

#include "offsim/core/csv.hpp"
#include "offsim/core/files.hpp"
#include "offsim/schedules/language/expert_cache.hpp"
#include "offsim/workloads/language/route_files.hpp"
#include "offsim/workloads/language/router_model.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

const std::string kRealRouting = OFFSIM_TEST_DATA "/../../../shared/routing/";

bool has_real_routing() {
  if (std::filesystem::exists(kRealRouting)) return true;
  WARN("skipped: the real routing is not in ../shared/routing");
  return false;
}

// Only what a cache looks at: a layer for each size of expert, and a pass for each step.
Workload bare_mixture(const std::vector<Bytes>& sizes, ExpertLayer layer, std::int64_t steps) {
  Workload workload;
  workload.stages = {{.passes = std::vector<PassId>(steps)}};
  Mixture mixture;
  for (const Bytes size : sizes) {
    layer.fused = {workload.tensors.add({.bytes = size * layer.experts})};
    mixture.layers.push_back(layer);
  }
  mixture.routes = drawn_routes(mixture.layers, 1, 0);
  workload.mixture = std::make_shared<Mixture>(mixture);
  return workload;
}

std::vector<Bytes> sizes_in_remarks(const std::string& trace) {
  const std::string key = "expert_bytes=";
  std::vector<Bytes> sizes;
  for (std::size_t at = trace.find(key); at != std::string::npos; at = trace.find(key, at + 1))
    sizes.emplace_back(std::stoll(trace.substr(at + key.size(), 20)));
  return sizes;
}

double mean_share_used(const Workload& workload, std::int64_t tokens) {
  double used = 0;
  for (std::size_t layer = 0; layer < workload.mixture->layers.size(); ++layer)
    used += static_cast<double>(chosen_experts(workload, layer, {0, tokens}).size());
  return used / static_cast<double>(workload.mixture->layers.size() * workload.mixture->layers[0].experts);
}

}  // namespace

TEST_CASE("The published curves of LRU, LFU and Belady are reproduced at every budget", "[corpus]") {
  if (!has_real_routing()) return;
  const std::map<std::string, Eviction> rules{
      {"lru", Eviction::Lru}, {"lfu", Eviction::Lfu}, {"belady", Eviction::Belady}};
  for (const std::string name : {"qwen", "gptoss"}) {
    const std::string trace = read_file(kRealRouting + name + ".route.csv.gz");
    const RouteTable table = parse_routing(trace, name);
    Workload workload =
        bare_mixture(sizes_in_remarks(trace), {.experts = 128, .top_k = top_k_of(table, 0)}, table.steps);
    workload.stages.insert(workload.stages.begin(), Stage{.passes = {PassId()}});
    workload.repeated_stage = 1;
    set_routes(workload, table, 1);
    const CsvTable curve = read_csv(
        read_file(kRealRouting + name + "-curve.csv"), {"policy", "budget_mib", "hit_pct_decode"},
        [](const auto&) { return false; }, name);
    int points = 0;
    for (const CsvRow& row : curve.rows) {
      if (!rules.contains(row.cells[0])) continue;
      INFO(name << ", " << row.cells[0] << " at " << row.cells[1] << " MiB");
      const ExpertCacheSettings settings{.size = kMiB * std::stoll(row.cells[1]),
                                         .eviction = rules.at(row.cells[0])};
      CHECK(100 * expected_hit_rate(workload, settings) == Approx(std::stod(row.cells[2])).margin(0.5));
      ++points;
    }
    CHECK(points == 33);
  }
}

// These traces set the figures. tools/routing_fit.cpp leaves each out.
TEST_CASE("LRU hits about as often on drawn routing as on each real trace", "[corpus]") {
  if (!has_real_routing()) return;
  const std::map<std::string, std::int32_t> traces{{"olmoe_prose.jsonl.gz", 64},
                                                   {"qwen_prose.jsonl.gz", 60},
                                                   {"granite_prose.jsonl.gz", 40},
                                                   {"qwen.route.csv.gz", 128},
                                                   {"gptoss.route.csv.gz", 128}};
  for (const auto& [file, experts] : traces) {
    const RouteTable table = parse_routing(read_file(kRealRouting + file), file);
    const Workload drawn = bare_mixture(std::vector(table.layers.size(), Bytes(1)),
                                        {.experts = experts, .top_k = top_k_of(table, 0)}, table.steps);
    Workload real = drawn;
    set_routes(real, table);
    for (const std::int64_t parts : {8, 4, 2}) {
      INFO(file << ", with one in " << parts);
      const ExpertCacheSettings settings{.slots = std::ssize(table.layers) * experts / parts};
      CHECK(expected_hit_rate(drawn, settings) == Approx(expected_hit_rate(real, settings)).margin(0.05));
    }
  }
}

// Uploading only the used experts made gpt-oss-20b's prefill this much faster in llama.cpp's pull request
// 15346.
TEST_CASE("A micro-batch of a prompt leaves as many experts idle as was measured") {
  const ExpertLayer layer{
      .experts = 32, .top_k = 4, .router = std::make_shared<RouterModel>(realistic_router(32, 4, "gpt-oss"))};
  const Workload workload = bare_mixture(std::vector(96, Bytes(1)), layer, 1);
  for (const auto& [tokens, speedup] :
       std::map<int, double>{{128, 202.92 / 124.24}, {256, 372.75 / 253.18}, {512, 685.31 / 502.73}}) {
    CHECK(mean_share_used(workload, tokens) == Approx(1 / speedup).margin(0.05));
    CHECK(usual_distinct_experts(layer, tokens) / 32 ==
          Approx(mean_share_used(workload, tokens)).margin(0.02));
  }
}

TEST_CASE("A token takes top-k distinct experts, and draws do not depend on the order of asking") {
  const Workload one = bare_mixture({Bytes(1), Bytes(1)}, {.experts = 128, .top_k = 8}, 1);
  const Workload other = with_routing_seed(one, 0);
  const std::vector<ExpertLoad> late = chosen_experts(other, 1, {300, 1});
  for (std::int64_t token = 0; token < 300; ++token) CHECK(chosen_experts(one, 1, {token, 1}).size() == 8);
  CHECK(chosen_experts(one, 1, {300, 1}) == late);
  CHECK(chosen_experts(with_routing_seed(one, 1), 1, {300, 1}) != late);
}

}  // namespace offsim
