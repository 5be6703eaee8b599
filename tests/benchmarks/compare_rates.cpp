// How often `compare` reports a regression in measured times: on unchanged work, and where one of the times
// is longer. And how much memory it takes, over the size of its input.

#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <ctime>
#include <deque>
#include <filesystem>
#include <map>
#include <random>
#include <stdexcept>

#include "offsim/compare/compare.hpp"
#include "offsim/core/file_streams.hpp"
#include "offsim/core/temporary.hpp"
#include "offsim/core/text.hpp"

namespace offsim::gate {
namespace {

// `sample` gives one time of work that is longer by the given factor. A comparison has `times` of them.
template <class Sample>
void count_verdicts(benchmark::State& state, std::size_t times, const Sample& sample) {
  const auto measure = [&](double factor) {
    Metric metric{.rule = Rule::Measured};
    for (std::int64_t count = 0; count < state.range(0); ++count) metric.samples.push_back(sample(factor));
    return metric;
  };
  MeasuredTimes all;
  const auto judge = [&](double factor) {
    const Metric before = measure(1);
    return judge_metric(before, measure(factor), {}, all);
  };
  const auto tally = [&](const char* name, bool happened) {
    state.counters[name] =
        benchmark::Counter(state.counters[name] + (happened ? 100 : 0), benchmark::Counter::kAvgIterations);
  };
  while (state.KeepRunning()) {
    Comparison unchanged;
    std::deque<Metric> metrics;
    std::vector<const Metric*> before, after;
    while (after.size() < times) {
      before.push_back(&metrics.emplace_back(measure(1)));
      after.push_back(&metrics.emplace_back(measure(1)));
    }
    all = survey_times(before, after);
    for (std::size_t at = 0; at < times; ++at)
      unchanged.findings.push_back(judge_metric(*before[at], *after[at], {}, all));
    tally("false_alarm_pct", unchanged.verdict() == Verdict::Regression);
    tally("unjudged_pct", !unchanged.has_judged());
    const Verdict slower = judge(1.1).verdict;
    tally("found_1.1x_pct", slower == Verdict::Regression);
    tally("called_1.1x_unchanged_pct", slower == Verdict::Unchanged);
    tally("found_1.5x_pct", judge(1.5).verdict == Verdict::Regression);
    tally("found_3x_pct", judge(3).verdict == Verdict::Regression);
  }
}

void drawn_times(benchmark::State& state) {
  std::mt19937_64 random(state.range(0) * state.range(1));
  std::lognormal_distribution<double> noise(0, static_cast<double>(state.range(1)) / 100);
  count_verdicts(state, state.range(2), [&](double factor) { return factor * noise(random); });
}

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

template <double (*now)()>
void real_times(benchmark::State& state) {
  constexpr double kDraws = 200'000;  // about a millisecond
  std::minstd_rand random(state.range(0));
  count_verdicts(state, 1, [&](double factor) {
    const double start = now();
    for (auto left = static_cast<std::int64_t>(factor * kDraws); left > 0; --left)
      benchmark::DoNotOptimize(random());
    return now() - start;
  });
}

// Runs a shell script in `folder`, with the built program on its path. Gives the peak resident bytes.
double run_script(const TemporaryFolder& folder, const std::string& script) {
  const std::string whole = fmt::format(
      "cd {} && PATH={}:$PATH ROOT={} && {{ {}; }} >/dev/null 2>&1", shell_word((folder / "").string()),
      shell_word(std::filesystem::read_symlink("/proc/self/exe").parent_path().string()),
      shell_word(OFFSIM_ROOT), script);
  const pid_t child = fork();
  if (child == 0) _exit(execl("/bin/sh", "sh", "-c", whole.c_str(), nullptr));
  int status = 0;
  rusage usage{};
  if (wait4(child, &status, 0, &usage) != child || !WIFEXITED(status) || WEXITSTATUS(status) > 1)
    throw std::runtime_error("failed: " + script);
  return static_cast<double>(usage.ru_maxrss) * 1024;
}

struct InputSize {
  double stored = 0, unpacked = 0;
};

InputSize size_of_files(const std::filesystem::path& folder) {
  InputSize size;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    size.stored += static_cast<double>(file.file_size());
    InputStream input(file.path());
    while (const std::size_t bytes = input.next().size()) size.unpacked += static_cast<double>(bytes);
  }
  return size;
}

// `make` writes one side's files, with $N as 1 for OLD and 2 for NEW. The counters are the peak resident
// memory, less that of comparing two tiny files, over the size of one side.
void memory_over_input(benchmark::State& state, const std::string& make) {
  const TemporaryFolder folder;
  run_script(folder, fmt::format("for N in 1 2; do mkdir $N; cd $N; {} || exit 2; cd ..; done", make));
  const InputSize size = size_of_files(folder / "2");
  while (state.KeepRunning()) {
    const double idle =
        run_script(folder, R"(F="$ROOT/tests/data/formats/result.json"; offsim compare "$F" "$F")");
    const double peak = run_script(folder, "offsim compare 1 2") - idle;
    state.counters["input_bytes"] = size.unpacked;
    state.counters["ratio"] = peak / size.unpacked;
    state.counters["ratio_with_json"] =
        (run_script(folder, "offsim compare 1 2 --json") - idle) / size.unpacked;
    if (size.stored < size.unpacked) state.counters["ratio_to_gzipped"] = peak / size.stored;
  }
}

const bool kHasMemoryBenchmarks = [] {
  const std::string table =
      R"((echo name,bytes,compute_ms; seq -f "transformer.blocks.%g,${N}MB,$N" 0 9999) >../t.csv; )";
  const std::string flux =
      "offsim simulate flux-dev/transformer --gpu h100 --link ${N}0GB/s --steps 10 -s "
      "diffusers:offload_type=leaf_level,use_stream=true ";
  const std::map<std::string, std::string> inputs{
      {"result_of_passes",
       "offsim simulate two-block --gpu h100 --link ${N}0GB/s --steps 100000 -s prefetch --json >a.json"},
      {"result_of_layers", table + "offsim simulate ../t.csv --gpu h100 -s prefetch --json >a.json"},
      {"sweep_of_layers",
       table + "offsim sweep ../t.csv --gpu h100 --steps 1 -s prefetch:depth=0..9 --json >a.json"},
      {"sweep_of_rows",
       "offsim sweep two-block --gpu h100 --link ${N}0GB/s --steps 2 --json -s "
       "prefetch:depth=0..99,resident=0..2,streams=1..4 >a.json"},
      {"folder_of_sweeps",
       R"(for F in "$ROOT"/tests/baseline/*.json; do for C in $(seq 10); do cp "$F" "$C${F##*/}"; done; done)"},
      {"recording_gzipped", R"(cp "$ROOT/workloads/catalog/ltx-2.json.gz" .)"},
      {"run_file", flux + "-o a.json"},
      {"run_file_gzipped", flux + "-o a.json.gz"},
      {"pytorch_trace_gzipped", flux + "--trace a.json.gz"},
      {"nsight_trace", flux + "--trace a.sqlite"},
      {"google_benchmark",
       R"((echo '{"benchmarks": ['; seq 50000 | sed 's/.*/{"name": "f&", "family_index": &, "per_family_instance_index": 0, "run_name": "f&", )"
       R"("run_type": "iteration", "repetitions": 1, "repetition_index": 0, "threads": 1, "iterations": 1000, )"
       R"("real_time": '$N'.&e3, "cpu_time": 1.&e3, "time_unit": "ns"},/'; echo ']}') >a.json)"}};
  for (const auto& [name, make] : inputs)
    benchmark::RegisterBenchmark(("memory_over_input/" + name).c_str(), memory_over_input, make)
        ->Iterations(1);
  return true;
}();

BENCHMARK(drawn_times)
    ->ArgNames({"samples", "noise_pct", "times"})
    ->ArgsProduct({{1, 2, 3, 5, 10}, {1, 3, 10}, {1, 20, 100}})
    ->ArgsProduct({{20}, {1, 3, 10}, {1}})
    ->Iterations(1000);
BENCHMARK(real_times<wall_seconds>)->ArgName("samples")->ArgsProduct({{1, 2, 3, 5, 10}})->Iterations(100);
BENCHMARK(real_times<cpu_seconds>)->ArgName("samples")->ArgsProduct({{1, 2, 3, 5, 10}})->Iterations(100);

}  // namespace
}  // namespace offsim::gate

BENCHMARK_MAIN();
