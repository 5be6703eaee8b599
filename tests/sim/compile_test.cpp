#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/compile_payoff.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/load.hpp"
#include "support/catch.hpp"
#include "support/random_workload.hpp"

namespace offsim {
namespace {

// Three blocks of y = relu(-(x @ weight)) + x, on `rows` rows of 100 bytes.
Pass compile_test_pass(Workload& workload, std::int64_t rows) {
  const Bytes size(100 * rows);
  const auto light = [&](const char* op, std::int64_t operands) {
    return workload.kernels.add({.op = op, .shape = {rows}, .bytes = size * operands});
  };
  const KernelId product = workload.kernels.add({.op = "mm",
                                                 .kind = KernelKind::Matmul,
                                                 .shape = {1, rows, 50, 50},
                                                 .flops = 5000 * rows,
                                                 .bytes = size * 2});
  const KernelId neg = light("neg", 2);
  const KernelId relu = light("relu", 2);
  const KernelId add = light("add", 3);
  Pass pass{.steps = {step::Allocate{0, size}, step::Enter{ModuleId(0)}}};
  for (int block = 0; block < 3; ++block) {
    const int input = block % 2;
    const ModuleId module(2 + block);
    pass.steps.insert(pass.steps.end(),
                      {step::Enter{module}, step::Allocate{2, size}, step::Run{product, {TensorId(block)}},
                       step::Allocate{3, size}, step::Run{neg, {}}, step::Free{2}, step::Allocate{2, size},
                       step::Run{relu, {}}, step::Free{3}, step::Allocate{1 - input, size},
                       step::Run{add, {}}, step::Free{2}, step::Exit{module}, step::Free{input}});
  }
  pass.steps.insert(pass.steps.end(), {step::Exit{ModuleId(0)}, step::Free{1}});
  return pass;
}

// One pass for each number of rows.
Workload compile_test_model(const std::vector<std::int64_t>& rows, const CompileSettings& settings) {
  Workload workload = parse_layer_table(
      "name,bytes,compute_ms\nblocks.0,5000,1\nblocks.1,5000,1\nblocks.2,5000,1\n", "model.csv");
  workload.stages.front().passes.clear();
  for (const std::int64_t count : rows) {
    workload.stages.front().passes.push_back(workload.passes.add(compile_test_pass(workload, count)));
  }
  compile_workload(workload, settings);
  return workload;
}

std::vector<Kernel> kernels_of_last_pass(const Workload& workload) {
  std::vector<Kernel> kernels;
  for (const Step& step : workload.passes[workload.stages.front().passes.back()].steps) {
    if (const auto* run = std::get_if<step::Run>(&step)) kernels.push_back(workload.kernels[run->kernel]);
  }
  return kernels;
}

std::vector<std::int64_t> passes_that_compile(const Workload& workload, std::string_view schedule) {
  std::vector<std::int64_t> passes;
  for (const WarmUp& warm_up : compile_activity(workload, lower(workload, schedule)).warm_ups) {
    passes.push_back(warm_up.pass + 1);
  }
  return passes;
}

}  // namespace

TEST_CASE("compiling makes one kernel of a chain, which reads its two inputs and writes one result") {
  const std::vector<Kernel> kernels =
      kernels_of_last_pass(compile_test_model({4}, {.mode = CompileMode::Full}));
  REQUIRE(kernels.size() == 6);
  CHECK(kernels[0].flops == 20'000);
  CHECK(kernels[1].bytes == Bytes(400) * 3);
}

TEST_CASE("compiling keeps the inputs of a fused kernel alive until it has run") {
  const Workload workload = compile_test_model({4}, {.mode = CompileMode::Full});
  int live = 0;
  std::vector<int> live_at_kernels;
  for (const Step& step : workload.passes[workload.stages.front().passes.back()].steps) {
    if (std::holds_alternative<step::Allocate>(step)) ++live;
    if (std::holds_alternative<step::Free>(step)) --live;
    if (std::holds_alternative<step::Run>(step)) live_at_kernels.push_back(live);
  }
  CHECK(live_at_kernels == std::vector{2, 3, 2, 3, 2, 3});
  CHECK(live == 0);
}

TEST_CASE("compiling costs again for a new shape unless shapes are dynamic") {
  const auto compiling = [](CompileShapes shapes) {
    return passes_that_compile(
        compile_test_model({4, 5, 4, 6}, {.mode = CompileMode::Regional, .shapes = shapes}), "resident");
  };
  CHECK(compiling(CompileShapes::Static) == std::vector<std::int64_t>{1, 2, 4});
  CHECK(compiling(CompileShapes::Automatic) == std::vector<std::int64_t>{1, 2});
  CHECK(compiling(CompileShapes::Dynamic) == std::vector<std::int64_t>{1});
}

TEST_CASE("compiling stops at the ninth static shape, which fullgraph refuses") {
  const std::vector<std::int64_t> rows{1, 2, 3, 4, 5, 6, 7, 8, 9};
  CompileSettings settings{.mode = CompileMode::Full, .shapes = CompileShapes::Static};
  const Workload workload = compile_test_model(rows, settings);
  CHECK(passes_that_compile(workload, "resident").size() == 8);
  CHECK(kernels_of_last_pass(workload).size() == 12);
  settings.fullgraph = true;
  CHECK_THROWS_AS(compile_test_model(rows, settings), RejectedOptions);
}

TEST_CASE("compiling gives one graph for the model, or one for each block that is a region or has a hook") {
  const auto activity = [](CompileMode mode, std::string_view schedule) {
    const Workload workload = compile_test_model({4}, {.mode = mode});
    const CompileActivity found = compile_activity(workload, lower(workload, schedule));
    return std::pair<int, int>(found.graphs, found.hook_breaks);
  };
  CHECK(activity(CompileMode::Full, "resident") == std::pair(1, 0));
  CHECK(activity(CompileMode::Regional, "resident") == std::pair(3, 0));
  CHECK(activity(CompileMode::Regional, "accelerate-model") == std::pair(3, 0));
  CHECK(activity(CompileMode::Regional, "diffusers:num_blocks_per_group=1") == std::pair(3, 3));
  CHECK(activity(CompileMode::Full, "diffusers:num_blocks_per_group=1").first == 3);
}

TEST_CASE("compiling happens again in pass 2 only where order-tracing hooks were removed") {
  const Workload workload = compile_test_model({4, 4, 4, 4}, {.mode = CompileMode::Regional});
  CHECK(passes_that_compile(workload, "diffusers:offload_type=leaf_level,use_stream=true") ==
        std::vector<std::int64_t>{1, 2});
  CHECK(passes_that_compile(workload, "diffusers:offload_type=leaf_level") == std::vector<std::int64_t>{1});
}

TEST_CASE("compiling pays at the first step whose savings cover it") {
  CHECK(steps_to_pay(Nanoseconds(100), Nanoseconds(30), Nanoseconds(20)) == 10);
  CHECK(steps_to_pay(Nanoseconds(101), Nanoseconds(30), Nanoseconds(20)) == 11);
  CHECK(!steps_to_pay(Nanoseconds(100), Nanoseconds(30), Nanoseconds(30)));
  CHECK(!steps_to_pay(Nanoseconds(0), Nanoseconds(30), Nanoseconds(31)));
}

TEST_CASE("compiling any model moves the same weights and adds no hazard") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    const Workload eager = random_workload(seed);
    Workload compiled = eager;
    compile_workload(compiled, {.mode = CompileMode::Full});
    for (const char* schedule : {"resident", "diffusers:offload_type=leaf_level,use_stream=true",
                                 "diffusers:num_blocks_per_group=2", "accelerate-sequential"}) {
      CAPTURE(seed, schedule);
      const Prediction before = simulate(eager, lower(eager, schedule), preset("h100"));
      const Prediction after = simulate(compiled, lower(compiled, schedule), preset("h100"));
      CHECK(after.hazards.empty() == before.hazards.empty());
      CHECK(after.timing.end_allocated == before.timing.end_allocated);
      REQUIRE(after.passes.size() == before.passes.size());
      CHECK(after.passes.back().h2d_bytes == before.passes.back().h2d_bytes);
    }
  }
}

}  // namespace offsim
