#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/compare/layers.hpp"
#include "offsim/core/document.hpp"

// Every kind of input is read into a Snapshot, so that comparing is written once.
namespace offsim::gate {

enum class Rule : std::uint8_t {
  Exact,
  Noted,      // a difference is shown, but is neither better nor worse
  Predicted,  // within a tolerance
  Measured,   // by its samples
};

enum class Unit : std::uint8_t { Count, Bytes, Seconds };

// Figures by the name of a layer, a stage or a pass. One that is missing is 0.
struct Breakdown {
  std::string_view label;  // what the figures are, if not the metric itself: "compute"
  Parts parts;
  bool of_layers = true;
};

// What is known of measurements whose only sample is their median.
struct Aggregate {
  std::size_t runs = 2;
  double variation = 0;  // the standard deviation, as a share of the mean
};

// Less is better. Only the whole is judged; the breakdowns say where it changed. A value or sample is NaN
// where the input has no finite number for it.
struct Metric {
  std::string name;
  Rule rule = Rule::Exact;
  Unit unit = Unit::Count;
  double value = 0;
  std::vector<double> samples;  // in place of `value`, where measured
  std::vector<Breakdown> breakdowns;
  std::string_view doubt;  // why the samples prove nothing, if so
  std::optional<Aggregate> aggregate;
};

// A problem that is new is a regression, even if another one has gone.
struct Problem {
  std::string layer;
  std::string message;
};

// A schedule, a benchmark, a component or a run.
struct Case {
  std::vector<Metric> metrics;
  std::map<std::string, CallOrder> call_orders;                    // by component
  std::map<std::string, std::map<std::string, Problem>> problems;  // by kind, then by what identifies each
  std::map<std::string, std::string> failures;  // by kind: why its figures cannot be trusted
};

using Facts = std::map<std::string, std::string>;

struct Snapshot {
  std::string kind;  // such as "simulate result"; only equal kinds can be compared
  Facts machine;
  // The figures of a machine that was calibrated for this run. Where they differ, so do all predictions.
  Facts calibration;
  Facts settings;  // what was run
  std::vector<std::string> warnings;
  std::map<std::string, Case> cases;  // the only case of a kind that has just one is named ""
};

// A result, a recording, a run file, a trace or Google Benchmark's JSON, whatever its name.
Snapshot read_snapshot(const Document& document);

}  // namespace offsim::gate
