#include "offsim/workloads/quantization/weight_storage.hpp"

#include <algorithm>

#include <nlohmann/json.hpp>
#include "offsim/core/json.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/load.hpp"
#include "support/catch.hpp"

using namespace offsim;

namespace {

constexpr std::int64_t kSide = 512;
constexpr std::int64_t kElements = kSide * kSide;

// One bfloat16 Linear of 512 by 512 in a block, times `rows` rows.
Workload one_linear(std::int64_t rows, const Json& more = Json::object()) {
  Json json = Json::parse(R"({"format": "offsim-workload", "version": 1, "name": "one",
    "components": [{"name": "model",
      "modules": [{"name": "", "class": "Linear", "kind": "linear", "children": [], "tensors": [0]}],
      "tensors": [{"name": "blocks.0.fc.weight", "kind": "parameter", "dtype": "bfloat16", "elements": 262144,
                   "bytes": 524288}],
      "kernels": [{"op": "mm", "kind": "matmul", "dtype": "bfloat16"}],
      "passes": [{"entry": "forward", "steps": [["enter", 0], ["kernel", 0, [0]], ["exit", 0]]}]}],
    "stages": [{"name": "model", "component": 0, "passes": [[0, 1]]}]})");
  json["components"][0]["kernels"][0].update({{"shape", {1, rows, kSide, kSide}},
                                              {"flops", 2 * rows * kElements},
                                              {"bytes", 2 * (kElements + 2 * rows * kSide)}});
  json["components"][0].update(more);
  return parse_workload(dump_json(json), "one.json");
}

Workload stored_as(Workload workload, std::string_view type) {
  set_weight_storage(workload, type);
  return workload;
}

struct PassCost {
  std::vector<Kernel> kernels;
  std::int64_t traffic = 0;
  std::int64_t peak = 0;
};

PassCost cost_of_pass(const Workload& workload) {
  PassCost cost;
  std::map<std::int32_t, std::int64_t> slots;
  std::int64_t live = 0;
  for (const Step& each : workload.passes[PassId(0)].steps) {
    if (const auto* run = std::get_if<step::Run>(&each)) {
      cost.traffic += cost.kernels.emplace_back(workload.kernels[run->kernel]).bytes.count();
    } else if (const auto* allocate = std::get_if<step::Allocate>(&each)) {
      cost.peak = std::max(cost.peak, live += slots[allocate->slot] = allocate->bytes.count());
    } else if (const auto* free = std::get_if<step::Free>(&each)) {
      live -= slots.at(free->slot);
    }
  }
  return cost;
}

Workload two_denoisers(const std::string& boundaries) {
  const std::string component =
      R"("modules": [{"name": "", "class": "M", "kind": "other", "children": [], "tensors": []}],
    "tensors": [], "kernels": [], "passes": [{"entry": "forward", "steps": []}]})";
  return parse_workload(R"({"format": "offsim-workload", "version": 1, "name": "two", "pipeline": "P",
    "first_denoiser_steps": )" +
                            boundaries + R"(,
    "components": [{"name": "transformer", )" +
                            component + R"(, {"name": "transformer_2", )" + component + R"(],
    "stages": [{"name": "transformer", "component": 0, "passes": [[0, 4]]},
               {"name": "transformer_2", "component": 1, "passes": [[0, 12]]}]})",
                        "two.json");
}

std::vector<std::size_t> passes_after(Workload workload, std::int64_t steps) {
  set_denoising_steps(workload, steps, 2);
  std::vector<std::size_t> passes;
  for (const Stage& stage : workload.stages) passes.push_back(stage.passes.size());
  return passes;
}

}  // namespace

TEST_CASE("a matrix has the bytes of its codes, scales and zero points") {
  const auto [type, bytes] = GENERATE(table<std::string, std::int64_t>(
      {{"awq", kElements / 2 + kElements / 128 * 2 + kElements / 128 / 2},
       {"gptq", kElements / 2 + kElements / 128 * 2 + kElements / 128 / 2 + 4 * kSide},
       {"w8a8", kElements + 4 * kSide},
       {"nvfp4", kElements / 2 + kElements / 16},
       {"mxfp4", kElements / 2 + kElements / 32},
       {"Q8_0", kElements + kElements / 32 * 2},
       {"q4_0", kElements / 2 + kElements / 32 * 2}}));
  CHECK(totals(stored_as(one_linear(8), type)).weight_bytes == Bytes(bytes));
}

TEST_CASE("AWQ's product reads the packed matrix, with no further kernel or memory") {
  const Workload workload = stored_as(one_linear(8), "awq");
  const PassCost cost = cost_of_pass(workload);
  CHECK(cost.kernels.size() == 1);
  CHECK(cost.peak == 0);
  CHECK(cost.traffic == totals(workload).weight_bytes.count() + kSide * 8 * 2 * 2);
}

TEST_CASE("w8a8 quantises the input and multiplies in fp8") {
  const PassCost cost = cost_of_pass(stored_as(one_linear(100), "w8a8"));
  REQUIRE(cost.kernels.size() == 2);
  CHECK(cost.kernels[0].bytes == Bytes(kSide * 100 * 3));
  CHECK(cost.kernels[1].dtype == "float8_e4m3fn");
  CHECK(cost.kernels[1].flops == kElements * 100 * 2);
  CHECK(cost.peak == 100 * kSide);
}

TEST_CASE("layerwise casting widens a weight before its layer and narrows it afterwards") {
  const PassCost cost = cost_of_pass(stored_as(one_linear(8), "fp8"));
  REQUIRE(cost.kernels.size() == 3);
  CHECK(cost.kernels[0].bytes == Bytes(3 * kElements));
  CHECK(cost.kernels[2].bytes == Bytes(3 * kElements));
  CHECK(cost.peak == 2 * kElements);
}

TEST_CASE("PyTorch unpacks Q8_0 by a product with the scales and a cast") {
  const PassCost cost = cost_of_pass(stored_as(one_linear(8), "q8_0"));
  const double unpacking = static_cast<double>(cost.traffic - cost.kernels.back().bytes.count());
  CHECK(cost.kernels.size() == 3);
  CHECK(unpacking / kElements == Approx(34.0 / 32 + 2 + 2 + 2).epsilon(0.02));
  CHECK(static_cast<double>(cost.peak) / kElements == Approx(2 + 2).epsilon(0.02));
}

// Whole-file bits for each weight, from llama.cpp's tools/quantize/README.md for Llama 3.1 8B.
TEST_CASE("a GGUF mix of Llama has the size that llama.cpp publishes") {
  static const Workload llama = load_workload("llama-3-8b");
  const auto [mix, bits] = GENERATE(table<std::string, double>(
      {{"q2_k", 3.16}, {"q3_k_m", 4.00}, {"iq4_xs", 4.46}, {"q4_k_m", 4.89}, {"q5_k_m", 5.70}}));
  const Workload stored = stored_as(llama, mix);
  const Totals sum = totals(stored);
  CHECK(8 * sum.weight_bytes.real() / static_cast<double>(sum.parameters) == Approx(bits).margin(0.01));
  // llama.cpp's products read the blocks, so nothing is unpacked.
  CHECK(std::ranges::all_of(stored.kernels,
                            [](const Kernel& it) { return it.library == KernelLibrary::Ggml; }));
}

TEST_CASE("a file keeps how its weights are quantised") {
  const auto written_and_read = [](std::string_view type) {
    const Workload workload =
        parse_workload(dump_json(workload_to_json(stored_as(one_linear(8), type))), "w");
    return workload.components[ComponentId(0)].quantization;
  };
  CHECK(written_and_read("4bit").type == "4bit");
  CHECK(written_and_read("4bit").while_loading);
  CHECK(written_and_read("4bit").checkpoint_bytes == Bytes(2 * kElements));
  CHECK(written_and_read("q4_k").type == "q4_k_m");
  CHECK_FALSE(written_and_read("q4_k").while_loading);
}

TEST_CASE("a recording's store_as is applied when it is read") {
  const auto with_format = [](const std::string& format) {
    return one_linear(
        8, Json::parse(R"({"store_as": {"type": "w8a8", "groups": [{"tensors": [0], "format": )" + format +
                       "}]}}"));
  };
  const Workload blocks = with_format(R"({"like": "w8a8", "group_rows": 128, "group_columns": 128})");
  CHECK(totals(blocks).weight_bytes == Bytes(kElements + 64));  // 4 by 4 blocks with a float32 each
  CHECK_THROWS_WITH(with_format(R"({"like": "fp7"})"), Says("like") && Says("awq"));
  CHECK_THROWS_WITH(with_format(R"({"like": "awq", "bits": 0})"), Says("bits"));
}

TEST_CASE("steps are shared between two denoisers at the recorded boundary") {
  using Passes = std::vector<std::size_t>;
  const Workload known = two_denoisers("[1, 1, 1, 2]");
  CHECK(passes_after(known, 1) == Passes{2});
  CHECK(passes_after(known, 3) == Passes{2, 4});
  CHECK(passes_after(known, 4) == Passes{4, 4});
  CHECK(passes_after(known, 20) == Passes{20, 20});
  CHECK(passes_after(two_denoisers("[]"), 20) == Passes{10, 30});
  CHECK_THROWS_WITH(two_denoisers("[2]"), Says("first_denoiser_steps"));
}

TEST_CASE("a denoiser's turns are steps only if no VAE runs between them") {
  using Passes = std::vector<std::size_t>;
  const auto taking_turns_with = [](const std::string& other) {
    Workload workload = two_denoisers("[]");
    workload.components[ComponentId(1)].name = other;
    for (Stage& stage : workload.stages) stage.passes.resize(2);
    workload.stages = {workload.stages[0], workload.stages[1], workload.stages[0], workload.stages[1]};
    find_repeated_stage(workload);
    return workload;
  };
  CHECK(passes_after(taking_turns_with("unconditional_transformer"), 3) == Passes{2, 2, 2, 2, 2, 2});
  CHECK(passes_after(taking_turns_with("vae"), 3) == Passes{6, 2, 6, 2});  // chunks, of three steps each
}
