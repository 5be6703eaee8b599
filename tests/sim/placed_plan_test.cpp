// Plans and bounds for small generated language models.
#include <fmt/format.h>

#include <random>

#include "by_hand.hpp"
#include "offsim/schedules/plan/placed_plan.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/sim/plan/generation_bound.hpp"
#include "offsim/sim/plan/placed/placed_search.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/workloads/language/ggml_graph.hpp"
#include "offsim/workloads/language/gguf_workload.hpp"
#include "offsim/workloads/language/routes.hpp"
#include "support/catch.hpp"

namespace offsim::by_hand {
namespace {

struct DecoderShape {
  std::int64_t layers = 0;
  std::int64_t hidden = 0;
  std::int64_t experts = 0;  // of which a token takes two
  std::int64_t prompt = 1;
  std::int64_t steps = 16;
};

Workload generated_decoder(const DecoderShape& shape) {
  const std::int64_t hidden = shape.hidden;
  GgufHeader header{.origin = "generated.gguf", .is_whole = true};
  header.values = {{"general.architecture", "llama"},
                   {"llama.block_count", shape.layers},
                   {"llama.embedding_length", hidden},
                   {"llama.attention.head_count", hidden / 128},
                   {"llama.attention.head_count_kv", 2},
                   {"llama.expert_count", shape.experts},
                   {"llama.expert_used_count", std::min<std::int64_t>(shape.experts, 2)}};
  const auto add = [&](const std::string& name, const std::vector<std::int64_t>& extents) {
    GgufTensor tensor{name + ".weight", extents, find_gguf_type(extents.size() == 1 ? "f32" : "f16"), 1};
    for (const std::int64_t extent : extents) tensor.elements *= extent;
    tensor.bytes = tensor.type->row_bytes(tensor.elements);
    header.tensors.push_back(tensor);
  };
  for (const char* name : {"token_embd", "output"}) add(name, {hidden, 4 * hidden});
  add("output_norm", {hidden});
  for (std::int64_t layer = 0; layer < shape.layers; ++layer) {
    const std::string block = fmt::format("blk.{}.", layer);
    for (const char* name : {"attn_norm", "ffn_norm"}) add(block + name, {hidden});
    for (const char* name : {"attn_q", "attn_output"}) add(block + name, {hidden, hidden});
    for (const char* name : {"attn_k", "attn_v"}) add(block + name, {hidden, 256});
    if (shape.experts > 0) add(block + "ffn_gate_inp", {hidden, shape.experts});
    for (const char* name : {"ffn_gate", "ffn_up", "ffn_down"}) {
      if (shape.experts > 0) add(block + name + "_exps", {hidden, hidden, shape.experts});
      if (shape.experts == 0) add(block + name, {hidden, 3 * hidden});
    }
  }
  Workload workload = gguf_workload(header);
  const auto decoder = std::make_shared<Decoder>(*workload.decoder);
  decoder->prompt_tokens = shape.prompt;
  workload.decoder = decoder;
  find_mixture(workload);
  use_ggml_passes(workload, shape.steps);
  return workload;
}

template <class Value>
Value one_of(std::mt19937& random, const std::vector<Value>& values) {
  return values[random() % values.size()];
}

Machine generated_desktop(std::mt19937& random) {
  Machine machine = preset(one_of<std::string>(random, {"rtx-4070", "rtx-4090"}));
  set_link(machine, one_of<std::string>(random, {"6GB/s", "25GB/s", "50GB/s"}));
  machine.ram_rate = given(one_of<double>(random, {40e9, 60e9, 150e9}));
  machine.cpu_cores = one_of<int>(random, {2, 8});
  machine.ram.reset();
  machine.pinnable_share = 1;
  machine.native_context = machine.native_process_ram = machine.system_ram = Bytes();
  return machine;
}

Bytes share_of_weights(const Workload& workload, double share) {
  return Bytes::rounded(totals(workload).weight_bytes.real() * share);
}

// A mixture's plan is timed on the routing that its search saw, since another draw may rank two plans
// otherwise.
std::optional<Nanoseconds> planned_total(const Workload& workload, const Machine& machine) {
  const planning::PlacedSearch search(workload, machine, Bytes(), false);
  const auto plan = search.best(machine.device_memory, planning::Effort::Thorough, planning::Choices::All);
  if (!plan) return std::nullopt;
  const Prediction run =
      simulate(workload, lower_placement(workload, placement_of(workload, *plan)), machine);
  CHECK((run.fits && run.hazards.empty()));
  CHECK(generation_bound(workload, machine).step <= run.step);
  return run.timing.total;
}

TEST_CASE("more of any memory gives a language model a plan that is no slower") {
  constexpr double kSearchNoise = 0.002;  // the search is greedy, so it may miss so small a gain
  for (std::uint32_t seed = 0; seed < 6; ++seed) {
    std::mt19937 random(seed);
    const Workload workload = generated_decoder({.layers = one_of<std::int64_t>(random, {3, 4, 6}),
                                                 .hidden = one_of<std::int64_t>(random, {1024, 4096}),
                                                 .experts = seed % 3 == 2 ? 8 : 0,
                                                 .prompt = one_of<std::int64_t>(random, {1, 40, 600}),
                                                 .steps = 32});
    const Machine desktop = generated_desktop(random);
    const double usual = one_of<double>(random, {0.3, 0.5, 0.7});
    for (const auto limit : {&Machine::device_memory, &Machine::ram, &Machine::pinned_limit}) {
      Machine machine = desktop;
      machine.device_memory = share_of_weights(workload, usual);
      std::optional<Nanoseconds> with_less;
      for (int tenths = 0; tenths <= 12; tenths += 2) {
        machine.*limit = share_of_weights(workload, tenths / 10.0);
        CAPTURE(seed, tenths, limit == &Machine::ram, limit == &Machine::pinned_limit);
        const std::optional<Nanoseconds> total = planned_total(workload, machine);
        REQUIRE((total || !with_less));
        if (with_less) CHECK(total->real() / with_less->real() <= 1 + kSearchNoise);
        with_less = total;
      }
      CHECK(with_less);
    }
  }
}

// The output, or the attention or the rest of a layer.
std::size_t part_of_decoder(const std::string& name) {
  if (!name.starts_with("blk.")) return 0;
  return 1 + 2 * static_cast<std::size_t>(name[4] - '0') + (name.find("ffn") != std::string::npos ? 1 : 0);
}

TEST_CASE("no placement of a small language model beats the bound for the memory that it takes") {
  constexpr std::array kPlacings{Placing::Resident, Placing::Streamed, Placing::Cpu};
  constexpr int kWays = 3 * 3 * 3 * 3 * 3;
  for (std::uint32_t seed = 0; seed < 4; ++seed) {
    std::mt19937 random(seed);
    const Workload workload =
        generated_decoder({.layers = 2, .hidden = 2048, .experts = seed % 2 == 0 ? 0 : 4, .steps = 8});
    Machine machine = generated_desktop(random);
    double nearest = 1e9;
    for (int way = 0; way < 2 * kWays; ++way) {
      PlacedPlan plan = all_resident_plan(workload);
      for (const TensorId tensor : workload.tensors.ids()) {
        int digits = way;
        for (std::size_t part = part_of_decoder(workload.tensors[tensor].name); part > 0; --part) digits /= 3;
        plan.decode.placings[tensor] = kPlacings[digits % 3];
      }
      plan.decode.placings[workload.decoder->input.front().tensor] = Placing::Cpu;
      plan.decode.ahead = way >= kWays;
      plan.prefill = plan.decode;
      machine.device_memory.reset();
      const Timing timing =
          run_engine(workload, lower_placement(workload, placement_of(workload, plan)), machine);
      machine.device_memory = timing.peak_device;
      nearest = std::min(nearest, steady_step(workload, timing.passes).real() /
                                      generation_bound(workload, machine).step.real());
    }
    CAPTURE(seed);
    CHECK(nearest >= 1);
    CHECK(nearest < 1.1);
  }
}

// The GPU reads 1000 GB/s. The CPU's 50 are all that the RAM has, so the link gains only while the GPU
// computes.
TEST_CASE("the link works beside the GPU where the CPU takes all of the RAM's bandwidth") {
  const Workload workload = generated_decoder({.layers = 48, .hidden = 1024, .steps = 200});
  Machine machine = preset("ideal");
  set_link(machine, "25GB/s");
  machine.ram_rate = given(50e9);
  const double read =
      (totals(workload).weight_bytes - workload.tensors[workload.decoder->input.front().tensor].bytes).real();
  machine.device_memory = Bytes::rounded(0.9 * read);
  // The CPU reads x = missing - 25 * gpu, where gpu = (read - x) / 1000, in nanoseconds.
  const double cache = 48.0 * 100 * 2 * 256 * 2;
  const double on_cpu = (0.1 * read + cache - 0.025 * (read + cache)) / (1 - 0.025);
  const double least = (read + cache - on_cpu) / 1000 + on_cpu / 50;
  const PlanOutcome outcome = find_plan(workload, machine);
  CHECK(generation_bound(workload, machine).step.real() == Approx(least).epsilon(0.01));
  CHECK(outcome.prediction.step.real() < 0.95 * (0.9 * read / 1000 + (0.1 * read + cache) / 50));
}

TEST_CASE("a plan reads from the disk only what neither the device nor the RAM can hold") {
  const Workload workload = generated_decoder({.layers = 24, .hidden = 1024});
  Machine machine = preset("ideal");
  machine.disk_read_rate = given(1e8);
  const double read =
      (totals(workload).weight_bytes - workload.tensors[workload.decoder->input.front().tensor].bytes).real();
  machine.device_memory = machine.ram = Bytes::rounded(0.3 * read);
  for (const Bytes pinned : {Bytes(), share_of_weights(workload, 0.1)}) {
    machine.pinned_limit = pinned;
    const PlanOutcome outcome = find_plan(workload, machine);
    REQUIRE(outcome.plan);
    CHECK(outcome.prediction.fits);
    CHECK(to_seconds(outcome.prediction.step) == Approx(0.4 * read / 1e8).epsilon(0.03));
  }
}

TEST_CASE("a counted pool turns away an expert that is chosen once, and takes in one that is chosen often") {
  Workload workload = generated_decoder({.layers = 1, .hidden = 1024, .experts = 8, .steps = 1});
  set_routes(workload, {.prompt = 1, .steps = 1, .layers = {{.starts = {0, 2, 4}, .experts = {0, 1, 0, 1}}}});
  ExpertCache cache(workload, {.slots = 2, .eviction = Eviction::Counted, .cpu_share = 1});
  const std::vector<ExpertLoad> usual{{0, 1}, {1, 1}};
  const std::vector<ExpertLoad> other{{0, 1}, {5, 1}};
  std::int64_t position = 1;
  for (int token = 0; token < 10; ++token) cache.look_up(0, position++, usual);
  CHECK(cache.look_up(0, position++, other).on_cpu == std::vector<ExpertLoad>{{5, 1}});
  CHECK(cache.look_up(0, position++, usual).hits == usual);
  for (int token = 0; token < 20; ++token) cache.look_up(0, position++, other);
  CHECK(cache.held() == std::vector<ExpertId>{{0, 0}, {0, 5}});
}

// Each token takes 2 of 8 experts at random, so a device with room for half of them misses one in each layer.
TEST_CASE("without foresight, a device finds its share of experts that are chosen at random") {
  Workload workload = generated_decoder({.layers = 2, .hidden = 1024, .experts = 8, .steps = 1000});
  draw_routing(workload, {}, 0);
  const Bytes expert(3L * 1024 * 1024 * 2);
  Machine machine = preset("ideal");
  set_link(machine, "1GB/s");
  machine.ram_rate = given(1e9);
  machine.device_memory = totals(workload).weight_bytes - expert * 8 +
                          cache_bytes(*workload.decoder, 0, 1000) -
                          workload.tensors[workload.decoder->input.front().tensor].bytes;
  const Nanoseconds unforeseen = step_without_foresight(workload, machine);
  CHECK(unforeseen.real() == Approx(2 * expert.real()).epsilon(0.1));
  CHECK(generation_bound(workload, machine).step.real() < 0.6 * unforeseen.real());
}

}  // namespace
}  // namespace offsim::by_hand
