#include "offsim/workloads/language/cache_growth.hpp"

#include <cstdlib>
#include <map>

#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/quantization/weight_storage.hpp"
#include "support/catch.hpp"

using namespace offsim;

namespace {

constexpr std::int64_t kLlamaBytesPerToken = std::int64_t{32} * 2 * 8 * 128 * 2;

const Workload& small_llama() {
  static const Workload llama = load_workload("llama-3-8b");
  return llama;
}

// What the last pass has allocated for the cache and not freed when it leaves the model.
std::int64_t cache_at_end(const Workload& workload) {
  std::map<std::int32_t, std::int64_t> held;
  std::int64_t sum = 0;
  std::int64_t at_exit = 0;
  for (const Step& step : workload.passes[workload.stages.back().passes.back()].steps) {
    if (const auto* allocate = std::get_if<step::Allocate>(&step))
      sum += held[allocate->slot] = allocate->cache == kNoCache ? 0 : allocate->bytes.count();
    if (const auto* free = std::get_if<step::Free>(&step)) sum -= held[free->slot];
    if (std::holds_alternative<step::Exit>(step)) at_exit = sum;
  }
  return at_exit;
}

}  // namespace

TEST_CASE("groups of steps attend to as many tokens as their steps do, and the last stands alone") {
  const std::int64_t prompt = GENERATE(1, 512, 100'000);
  const std::int64_t steps = GENERATE(1, 2, 33, 5000, 100'000);
  const std::vector<StepGroup> groups = group_steps(prompt, steps);
  std::int64_t counted = 0;
  std::int64_t attended = 0;
  for (const StepGroup& group : groups) {
    counted += group.steps;
    attended += group.steps * group.context;
  }
  CHECK(counted == steps);
  CHECK(std::abs(attended - (steps * prompt + steps * (steps + 1) / 2)) <= steps / 2);
  CHECK(groups.size() <= 4);
  CHECK(groups.back().steps == 1);
  CHECK(groups.back().context == prompt + steps);
}

TEST_CASE("the cache follows the steps whatever was done to the workload before") {
  Workload llama = small_llama();
  SECTION("as recorded") {}
  SECTION("after a longer run") { set_steps(llama, 100'000); }
  SECTION("quantised") { set_weight_storage(llama, "4bit"); }
  SECTION("compiled") { compile_workload(llama, {.mode = CompileMode::Full}); }
  SECTION("as one component") { llama = select_component(llama, "model"); }
  set_calls(llama, 2);
  set_steps(llama, 3000);
  CHECK(cache_at_end(llama) == 3512 * kLlamaBytesPerToken);
  REQUIRE(llama.stages.size() == 4);
  CHECK(llama.stages[1].passes == llama.stages[3].passes);
  CHECK(llama.repeated_stage == 3);
  CHECK(tokens_of(llama, 3, 2999).end() == 3512);
}

TEST_CASE("ggml's passes keep their calls when the steps change, and take no weights of PyTorch's") {
  Workload llama = small_llama();
  set_calls(llama, 2);
  set_weight_storage(llama, "q8_0");
  set_steps(llama, 100);
  REQUIRE(llama.stages.size() == 4);
  CHECK(llama.stages[3].passes.size() == 100);
  CHECK(largest_cache_bytes(llama).count() == 612 * kLlamaBytesPerToken);
  CHECK_THROWS_WITH(set_weight_storage(llama, "fp8"), Says("give a GGUF type"));
}

TEST_CASE("a sliding window stops growing, in the passes as in the count") {
  Workload model = load_workload("gpt-oss-20b");
  set_steps(model, 1000);
  const std::int64_t expected = std::int64_t{12} * (1512 + 128) * 2 * 8 * 64 * 2;
  CHECK(cache_at_end(model) == expected);
  CHECK(largest_cache_bytes(model).count() == expected);
}
