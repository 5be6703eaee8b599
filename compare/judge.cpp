#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "offsim/compare/compare.hpp"
#include "offsim/compare/measured_times.hpp"
#include "offsim/core/text.hpp"
#include "offsim/core/units.hpp"

namespace offsim::gate {
namespace {

constexpr std::size_t kPartsNamed = 3;

using Move = std::pair<std::string_view, double>;

// The parts that moved the way of `sign`, the largest move first.
std::vector<Move> moved_parts(const Breakdown& before, const Breakdown& after, double sign) {
  std::map<std::string_view, double> moves(after.parts.rows().begin(), after.parts.rows().end());
  for (const auto& part : before.parts.rows()) moves[part.first] -= part.second;
  std::vector<Move> moved;
  for (const auto& move : moves) {
    if (move.second * sign > 0) moved.emplace_back(move);
  }
  std::ranges::stable_sort(moved, std::greater(), [](const auto& move) { return std::abs(move.second); });
  return moved;
}

void locate_change(const Metric& before, const Metric& after, double sign, std::vector<std::string>& layers,
                   std::string& detail) {
  std::vector<std::string> sentences;
  for (std::size_t index = 0; index < std::min(before.breakdowns.size(), after.breakdowns.size()); ++index) {
    const Breakdown& was = before.breakdowns[index];
    const Breakdown& is = after.breakdowns[index];
    if (was.label != is.label) continue;
    const auto moved = moved_parts(was, is, sign);
    std::vector<std::string> named;
    for (const auto& [name, move] : moved) {
      if (is.of_layers) layers.emplace_back(name);
      if (named.size() == kPartsNamed) continue;
      named.push_back(
          fmt::format("{} {}{}", name, move > 0 ? '+' : '-', format_figure(std::abs(move), after.unit)));
    }
    if (moved.size() > named.size()) named.push_back(fmt::format("{} more", moved.size() - named.size()));
    if (!named.empty())
      sentences.push_back(fmt::format("{}{}{}", is.label, is.label.empty() ? "" : " ", join(named, ", ")));
  }
  if (!detail.empty()) sentences.push_back(detail);
  detail = join(sentences, "; ");
}

// Otherwise its layers are those of a related figure, and their changes are not its own.
bool is_sum_of_layers(const Metric& metric) {
  if (metric.breakdowns.size() != 1 || !metric.breakdowns.front().label.empty()) return false;
  double sum = 0;
  for (const auto& part : metric.breakdowns.front().parts.rows()) sum += part.second;
  return std::abs(sum - metric.value) <= kRoundingSlack * metric.value;
}

// Whether `part` is `whole` with some items left out.
bool is_subsequence(const std::vector<std::string_view>& part, const std::vector<std::string_view>& whole) {
  auto next = part.begin();
  for (const std::string_view item : whole) {
    if (next != part.end() && *next == item) ++next;
  }
  return next == part.end();
}

}  // namespace

LayerList layer_list(std::vector<std::string> layers) {
  return layers.empty() ? nullptr : std::make_shared<const std::vector<std::string>>(std::move(layers));
}

Verdict direction_of(double before, double after, double tolerance) {
  if (std::abs(after - before) <= tolerance * before * (1 + kRoundingSlack)) return Verdict::Unchanged;
  return after > before ? Verdict::Regression : Verdict::Improvement;
}

bool is_finite(const Metric& metric) {
  return std::isfinite(metric.value) &&
         std::ranges::all_of(metric.samples, [](double sample) { return std::isfinite(sample); });
}

Finding judge_metric(const Metric& before, const Metric& after, const Limits& limits,
                     const MeasuredTimes& all) {
  if (!is_finite(before) || !is_finite(after)) {
    return {.metric = after.name,
            .verdict = Verdict::Unusable,
            .detail = fmt::format("{} has no finite number for it", is_finite(after) ? "OLD" : "NEW")};
  }
  Finding finding{.metric = after.name, .unit = after.unit, .before = before.value, .after = after.value};
  if (before.rule == Rule::Measured || after.rule == Rule::Measured) {
    finding = judge_measured(before, after, limits, all);
  } else {
    finding.verdict =
        direction_of(before.value, after.value, after.rule == Rule::Predicted ? limits.tolerance : 0);
  }
  std::vector<std::string> layers;
  if (finding.verdict == Verdict::Regression || finding.verdict == Verdict::Improvement) {
    locate_change(before, after, *finding.after - *finding.before, layers, finding.detail);
    if (after.rule == Rule::Noted) finding.verdict = Verdict::Changed;
  } else if (after.rule == Rule::Exact && is_sum_of_layers(before) && is_sum_of_layers(after)) {
    locate_change(before, after, -1, layers, finding.detail);
    locate_change(before, after, 1, layers, finding.detail);
    if (!layers.empty()) finding.verdict = Verdict::Changed;
  }
  finding.layers = layer_list(std::move(layers));
  return finding;
}

Finding judge_call_order(const std::vector<std::string_view>& before,
                         const std::vector<std::string_view>& after) {
  Finding finding{.metric = "call_order"};
  if (before == after) return finding;
  const auto [was, is] = std::mismatch(before.begin(), before.end(), after.begin(), after.end());
  const auto position = was - before.begin() + 1;
  if (is_subsequence(after, before)) {
    finding.verdict = Verdict::Improvement;
    finding.layers = layer_list({std::string(*was)});
    finding.detail = fmt::format("call {}, of {}, is gone ({} fewer in all)", position, *was,
                                 before.size() - after.size());
    return finding;
  }
  finding.verdict = Verdict::Regression;
  if (is_subsequence(before, after)) {
    finding.layers = layer_list({std::string(*is)});
    finding.detail =
        fmt::format("call {}, of {}, is new ({} more in all)", position, *is, after.size() - before.size());
  } else {
    finding.layers = layer_list({std::string(*is), std::string(*was)});
    finding.detail = fmt::format("call {} is {}, and was {}", position, *is, *was);
  }
  return finding;
}

std::string format_figure(double value, Unit unit) {
  constexpr double kLargestQuantity = 1e18;
  if (unit == Unit::Bytes && value < kLargestQuantity) return format_bytes(Bytes::rounded(value));
  if (unit == Unit::Seconds && value < 1e-6) return fmt::format("{:.3g} ns", value * 1e9);
  if (unit == Unit::Seconds && value * 1e9 < kLargestQuantity) return format_duration(from_seconds(value));
  return fmt::format("{:.7g}", value);
}

}  // namespace offsim::gate
