#pragma once

#include <limits>
#include <optional>

#include "offsim/compare/snapshot.hpp"
#include "offsim/core/json.hpp"
#include "offsim/core/timeline.hpp"
#include "offsim/workloads/workload.hpp"

namespace offsim::gate {

Snapshot result_snapshot(const JsonValue& result);
Snapshot recording_snapshot(const Workload& workload, const JsonValue& file);
Snapshot run_snapshot(Timeline loaded);
Snapshot benchmark_snapshot(const JsonValue& report);

// Copies the values under these keys, where present. Numbers keep six digits.
void copy_facts(const JsonValue& object, const std::vector<std::string>& keys, Facts& facts);

inline constexpr double kNoFigure = std::numeric_limits<double>::quiet_NaN();

// None without the key. kNoFigure where it holds null, which is how JSON writes what is not finite.
std::optional<double> figure_under(const JsonValue& object, std::string_view key);

// The items of a list that may be absent.
std::vector<JsonValue> items_under(const JsonValue& object, std::string_view key);

// Of a recorded run, whose figures are too low if it lost records or its program stopped early.
void add_run_failures(bool is_complete, std::int64_t exit_status, Case& added);

// A metric that is the sum of its layers.
Metric summed_metric(std::string name, Unit unit, Parts layers, Rule rule = Rule::Exact);

}  // namespace offsim::gate
