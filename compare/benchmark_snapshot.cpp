#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "offsim/compare/readers.hpp"

namespace offsim::gate {
namespace {

constexpr std::int64_t kMostRepetitions = 1'000'000;

double benchmark_seconds(const JsonValue& row) {
  constexpr std::array kSecondsPerUnit{1e-9, 1e-6, 1e-3, 1.0};
  const auto unit = row.find("time_unit");
  return figure_under(row, "real_time").value_or(kNoFigure) *
         kSecondsPerUnit.at(unit ? unit->choice({"ns", "us", "ms", "s"}) : 0);
}

bool is_set_in(const JsonValue& row, std::string_view key) {
  const auto flag = row.find(key);
  return flag && flag->boolean();
}

std::string text_under(const JsonValue& row, std::string_view key) {
  const auto text = row.find(key);
  return text ? text->text() : "";
}

struct RowName {
  std::string benchmark;
  std::string aggregate;  // empty for a repetition
};

// Older releases mark an aggregate only by the ending of its name, which a benchmark's own name may have too.
RowName name_of_row(const JsonValue& row, const std::multiset<std::string_view>& names) {
  const std::string& name = row["name"].text();
  RowName given{row.find("run_name") ? row["run_name"].text() : name, text_under(row, "aggregate_name")};
  const std::string type = text_under(row, "run_type");
  const std::size_t mark = name.rfind('_');
  if (!given.aggregate.empty() || type == "iteration" || mark == std::string::npos) return given;
  const RowName by_ending{name.substr(0, mark), name.substr(mark + 1)};
  const bool is_statistic =
      std::set<std::string>{"mean", "median", "stddev", "cv"}.contains(by_ending.aggregate) &&
      (names.contains(by_ending.benchmark + "_stddev") || names.count(by_ending.benchmark) > 1);
  const bool is_complexity = by_ending.aggregate == "BigO" || by_ending.aggregate == "RMS";
  return type == "aggregate" || is_statistic || is_complexity ? by_ending : given;
}

struct BenchmarkRuns {
  std::vector<double> repetitions;
  std::map<std::string, double> aggregates;
  std::size_t aggregated = 0;  // repetitions, where the report says
  std::string failure;
};

// Two benchmarks may be registered under one name. Their `family_index` tells them apart.
using Namesakes = std::map<std::int64_t, BenchmarkRuns>;

void add_benchmark_row(const JsonValue& row, const RowName& name, std::map<std::string, Namesakes>& all) {
  if (!std::set<std::string>{"", "mean", "median", "stddev"}.contains(name.aggregate)) return;
  const auto family = row.find("family_index");
  BenchmarkRuns& runs = all[name.benchmark][family ? family->integer() : 0];
  if (is_set_in(row, "error_occurred")) {
    runs.failure = "the benchmark failed: " + text_under(row, "error_message");
  } else if (is_set_in(row, "skipped")) {
    runs.failure = "the benchmark was skipped: " + text_under(row, "skip_message");
  } else if (name.aggregate.empty()) {
    runs.repetitions.push_back(benchmark_seconds(row));
  } else {
    runs.aggregates[name.aggregate] = benchmark_seconds(row);
    if (const auto count = row.find("repetitions")) runs.aggregated = count->integer(0, kMostRepetitions);
  }
}

Metric benchmark_time(const BenchmarkRuns& runs) {
  Metric time{
      .name = "real_time", .rule = Rule::Measured, .unit = Unit::Seconds, .samples = runs.repetitions};
  if (!time.samples.empty()) return time;
  const auto aggregate = [&](const std::string& name, double otherwise) {
    return runs.aggregates.contains(name) ? runs.aggregates.at(name) : otherwise;
  };
  time.samples = {aggregate("median", aggregate("mean", kNoFigure))};
  const double variation = aggregate("stddev", kNoFigure) / aggregate("mean", kNoFigure);
  if (variation >= 0) time.aggregate = {std::max<std::size_t>(2, runs.aggregated), variation};
  return time;
}

}  // namespace

Snapshot benchmark_snapshot(const JsonValue& report) {
  Snapshot snapshot{.kind = "Google Benchmark report"};
  if (const auto context = report.find("context")) {
    copy_facts(*context,
               {"host_name", "num_cpus", "mhz_per_cpu", "cpu_scaling_enabled", "library_build_type"},
               snapshot.machine);
  }
  const std::vector<JsonValue> rows = report["benchmarks"].items();
  std::multiset<std::string_view> names;
  for (const JsonValue& row : rows) names.insert(row["name"].text());
  std::map<std::string, Namesakes> benchmarks;
  for (const JsonValue& row : rows) add_benchmark_row(row, name_of_row(row, names), benchmarks);
  if (benchmarks.empty()) throw report["benchmarks"].error("has no benchmark that ran; check the filter");
  while (!benchmarks.empty()) {
    const auto benchmark = benchmarks.extract(benchmarks.begin());  // which makes room for its cases
    const std::string& name = benchmark.key();
    int number = 0;
    for (const auto& namesake : benchmark.mapped()) {
      const BenchmarkRuns& runs = namesake.second;
      Case& added = snapshot.cases[++number == 1 ? name : fmt::format("{} ({})", name, number)];
      if (!runs.failure.empty()) {
        added.failures["errors"] = runs.failure;
        continue;
      }
      added.metrics.push_back(benchmark_time(runs));
      if (runs.repetitions.empty())
        snapshot.warnings = {"it holds no repetitions; run without --benchmark_report_aggregates_only"};
    }
  }
  return snapshot;
}

}  // namespace offsim::gate
