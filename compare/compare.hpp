#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/compare/snapshot.hpp"

// The regression gate. docs/regressions.md gives the rules.
namespace offsim::gate {

// From the least to the most serious. Changed is neither better nor worse. Unusable is a figure that is
// missing, not finite, or from a run that failed.
enum class Verdict : std::uint8_t { Unchanged, Inconclusive, Changed, Improvement, Unusable, Regression };
std::string_view name_of(Verdict verdict);

inline constexpr double kRoundingSlack = 1e-9;  // relative; keeps a figure exactly at a limit inside it

Verdict direction_of(double before, double after, double tolerance);

struct Limits {
  double tolerance = 0.02;           // of predicted times and memory, as a share
  double measured_tolerance = 0.05;  // the smallest shift of a measured median that counts
  double significance = 0.05;        // two-sided, for all of a comparison's measured times together
  bool fail_on_change = false;
};

// Findings that name the same layers share them, as those of a sweep's rows do.
using LayerList = std::shared_ptr<const std::vector<std::string>>;
LayerList layer_list(std::vector<std::string> layers);

struct Finding {
  std::string subject;  // the file and the case, where there are several
  std::string metric;
  Verdict verdict = Verdict::Unchanged;
  Unit unit = Unit::Count;
  std::optional<double> before, after;
  LayerList layers;  // that changed, the largest change first; may be null
  std::string detail;
  std::optional<double> p_value;  // two-sided
  std::vector<double> samples_before, samples_after;
};

struct Comparison {
  Limits limits;
  std::deque<Finding> findings;
  std::vector<std::string> warnings;

  [[nodiscard]] Verdict verdict() const;
  // Whether any figure of OLD was found equal to, better or worse than its figure in NEW.
  [[nodiscard]] bool has_judged() const;
  [[nodiscard]] bool fails(const Finding& finding) const;
  [[nodiscard]] bool fails() const;
};

bool is_finite(const Metric& metric);

// All the measured times of one comparison.
struct MeasuredTimes {
  std::size_t count = 1;
  double usual_noise = 0;  // the standard deviation of a sample's logarithm; 0 if unknown
};

MeasuredTimes survey_times(const std::vector<const Metric*>& before, const std::vector<const Metric*>& after);

Finding judge_metric(const Metric& before, const Metric& after, const Limits& limits,
                     const MeasuredTimes& all = {});
Finding judge_call_order(const std::vector<std::string_view>& before,
                         const std::vector<std::string_view>& after);

// Two files, or two folders whose files are paired by name.
Comparison compare_paths(const Document& before, const Document& after, const Limits& limits);

std::string format_figure(double value, Unit unit);

}  // namespace offsim::gate
