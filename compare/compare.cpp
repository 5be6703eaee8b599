#include "offsim/compare/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "offsim/compare/folders.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"

namespace offsim::gate {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kFactsNamed = 4;

// The first few, and how many more there are.
std::string join_few(std::vector<std::string> pieces, std::size_t most) {
  if (pieces.size() > most + 1) {
    pieces[most] = fmt::format("and {} more", pieces.size() - most);
    pieces.resize(most + 1);
  }
  return join(pieces, "; ");
}

// Empty if they agree. The name, if it differs, comes first.
std::string differing_facts(const Facts& before, const Facts& after) {
  if (before.empty() || after.empty()) return "";
  Facts keys = before;
  keys.insert(after.begin(), after.end());
  std::vector<std::string> differences;
  for (const auto& entry : keys) {
    const std::string& key = entry.first;
    const auto value = [&](const Facts& facts) { return facts.contains(key) ? facts.at(key) : "none"; };
    if (value(before) == value(after)) continue;
    differences.insert(key == "name" ? differences.begin() : differences.end(),
                       fmt::format("{} was {} and is {}", key, value(before), value(after)));
  }
  return join_few(differences, kFactsNamed);
}

using Problems = std::map<std::string, Problem>;

Finding judge_problems(const std::string& kind, const Problems& before, const Problems& after) {
  Finding finding{.metric = kind};
  const auto note_missing = [&](const Problems& from, const Problems& in, Verdict verdict,
                                const char* state) {
    std::vector<std::string> layers, messages;
    for (const auto& [key, problem] : from) {
      if (in.contains(key)) continue;
      if (!problem.layer.empty()) layers.push_back(problem.layer);
      const bool names_layer = problem.message.find(problem.layer) != std::string::npos;
      messages.push_back(names_layer ? problem.message : problem.layer + ": " + problem.message);
    }
    if (messages.empty()) return false;
    finding.verdict = verdict;
    finding.layers = layer_list(std::move(layers));
    finding.detail = fmt::format("{}: {}", state, join_few(messages, 1));
    return true;
  };
  if (!note_missing(after, before, Verdict::Regression, "new"))
    note_missing(before, after, Verdict::Improvement, "gone");
  if (kind == "hazards") {
    finding.before = static_cast<double>(before.size());
    finding.after = static_cast<double>(after.size());
  }
  return finding;
}

struct SnapshotPair {
  std::string name;  // empty unless folders are compared
  Snapshot before, after;
};

std::vector<const Metric*> measured_in(const std::vector<SnapshotPair>& pairs, Snapshot SnapshotPair::*side) {
  std::vector<const Metric*> times;
  for (const SnapshotPair& pair : pairs) {
    for (const auto& entry : (pair.*side).cases) {
      for (const Metric& metric : entry.second.metrics) {
        if (metric.rule == Rule::Measured) times.push_back(&metric);
      }
    }
  }
  return times;
}

Finding added_finding(std::string subject) {
  return {.subject = std::move(subject),
          .metric = "added",
          .verdict = Verdict::Changed,
          .detail = "only in NEW, so not compared"};
}

Finding missing_finding(std::string subject, std::string metric) {
  return {.subject = std::move(subject),
          .metric = std::move(metric),
          .verdict = Verdict::Unusable,
          .detail = "only in OLD; if it is meant to be gone, make OLD anew"};
}

std::string joined_subject(const std::string& file, const std::string& name) {
  return file.empty() || name.empty() ? file + name : file + ": " + name;
}

// What only NEW has cannot be compared, but it can have failed.
void check_added_case(const std::string& subject, const Case& added, Comparison& comparison) {
  for (const auto& [kind, message] : added.failures) {
    comparison.findings.push_back(
        {.subject = subject, .metric = kind, .verdict = Verdict::Unusable, .detail = message});
  }
  for (const Metric& metric : added.metrics) {
    if (is_finite(metric)) continue;
    comparison.findings.emplace_back(judge_metric(metric, metric, comparison.limits)).subject = subject;
  }
}

std::vector<Finding> judge_failures(const Case& before, const Case& after) {
  std::vector<Finding> findings;
  for (const auto& [kind, message] : after.failures) {
    const bool is_new = !before.failures.contains(kind);
    findings.push_back({.metric = kind,
                        .verdict = is_new ? Verdict::Regression : Verdict::Unusable,
                        .detail = (is_new ? "new: " : "as in OLD: ") + message});
  }
  for (const auto& [kind, message] : before.failures) {
    if (!after.failures.contains(kind))
      findings.push_back({.metric = kind, .verdict = Verdict::Improvement, .detail = "gone: " + message});
  }
  return findings;
}

std::vector<std::string> figures_gone(const Case& before, const Case& after) {
  std::vector<std::string> names;
  for (const Metric& metric : before.metrics) {
    if (std::ranges::count(after.metrics, metric.name, &Metric::name) == 0) names.push_back(metric.name);
  }
  for (const auto& kind : before.problems) {
    if (!after.problems.contains(kind.first)) names.push_back(kind.first);
  }
  if (after.call_orders.size() < before.call_orders.size()) names.emplace_back("call_order");
  return names;
}

class PairComparer {
 public:
  PairComparer(SnapshotPair pair, const MeasuredTimes& times, Comparison& comparison)
      : pair_(std::move(pair)), times_(times), comparison_(comparison) {}

  void run() {
    warn_of_conditions();
    bool has_common_case = false;
    for (auto& [name, after] : pair_.after.cases) {
      const auto before = pair_.before.cases.find(name);
      if (before == pair_.before.cases.end()) {
        comparison_.findings.push_back(added_finding(subject_of(name)));
        check_added_case(subject_of(name), after, comparison_);
      } else {
        has_common_case = true;
        // The cases give way to their findings.
        compare_case(subject_of(name), std::exchange(before->second, {}), std::exchange(after, {}));
      }
    }
    for (const auto& entry : pair_.before.cases) {
      if (!pair_.after.cases.contains(entry.first))
        comparison_.findings.push_back(missing_finding(subject_of(entry.first), "removed"));
    }
    if (!has_common_case && pair_.name.empty()) {
      throw InputError("OLD and NEW have no schedule, benchmark or component in common; check the two files");
    }
    if (!unmatched_.empty())
      warn("not compared, since only NEW has it: " + join({unmatched_.begin(), unmatched_.end()}, ", "));
  }

 private:
  [[nodiscard]] std::string subject_of(const std::string& name) const {
    return joined_subject(pair_.name, name);
  }

  void warn(const std::string& text) {
    if (std::ranges::count(comparison_.warnings, text) == 0) comparison_.warnings.push_back(text);
  }

  void warn_of_conditions() {
    if (const auto text = differing_facts(pair_.before.machine, pair_.after.machine); !text.empty())
      warn("the machines differ: " + text);
    if (const auto text = differing_facts(pair_.before.settings, pair_.after.settings); !text.empty())
      warn(subject_of("the settings differ: " + text));
    if (!has_same_calibration())
      warn("each replay calibrated anew, so predictions are not compared; give both the same --machine FILE");
    for (const std::string& text : pair_.before.warnings) warn(subject_of("OLD: " + text));
    for (const std::string& text : pair_.after.warnings) warn(subject_of("NEW: " + text));
  }

  [[nodiscard]] bool has_same_calibration() const {
    return pair_.before.calibration == pair_.after.calibration;
  }

  void compare_case(const std::string& subject, const Case& before, const Case& after) {
    const auto add = [&](Finding finding) {
      finding.subject = subject;
      if (finding.layers) finding.layers = *layer_lists_.insert(finding.layers).first;
      comparison_.findings.push_back(std::move(finding));
    };
    for (Finding& finding : judge_failures(before, after)) add(std::move(finding));
    for (const auto& [kind, problems] : after.problems) {
      if (before.problems.contains(kind)) add(judge_problems(kind, before.problems.at(kind), problems));
    }
    for (const auto& [component, order] : after.call_orders) {
      const bool are_single = before.call_orders.size() == 1 && after.call_orders.size() == 1;
      const auto earlier = are_single ? before.call_orders.begin() : before.call_orders.find(component);
      if (earlier == before.call_orders.end()) continue;
      Finding finding = judge_call_order(earlier->second.calls(), order.calls());
      if (!are_single) finding.metric += " of " + component;
      add(std::move(finding));
    }
    for (const Metric& metric : after.metrics) {
      const auto earlier = std::ranges::find(before.metrics, metric.name, &Metric::name);
      const bool is_matched = earlier != before.metrics.end();
      Finding finding = judge_metric(is_matched ? *earlier : metric, metric, comparison_.limits, times_);
      const bool is_calibrated = metric.rule == Rule::Predicted && metric.unit == Unit::Seconds;
      if (!is_matched) unmatched_.insert(metric.name);
      if (finding.verdict == Verdict::Unusable || (is_matched && (!is_calibrated || has_same_calibration())))
        add(std::move(finding));
    }
    if (!after.failures.empty()) return;  // they say why figures are missing
    for (const std::string& name : figures_gone(before, after)) add(missing_finding(subject, name));
  }

  struct ByContent {
    bool operator()(const LayerList& one, const LayerList& other) const { return *one < *other; }
  };

  SnapshotPair pair_;
  MeasuredTimes times_;
  std::set<LayerList, ByContent> layer_lists_;
  Comparison& comparison_;
  std::set<std::string> unmatched_;
};

SnapshotPair read_pair(std::string name, const Document& before, const Document& after) {
  SnapshotPair pair{std::move(name), read_snapshot(before), read_snapshot(after)};
  if (pair.before.kind == pair.after.kind) return pair;
  throw InputError(fmt::format("{} is a {} and {} is a {}; compare two of one kind", before.path.string(),
                               pair.before.kind, after.path.string(), pair.after.kind));
}

std::vector<SnapshotPair> read_folders(const fs::path& before, const fs::path& after,
                                       Comparison& comparison) {
  const auto old_files = comparable_files_in(before);
  const auto new_files = comparable_files_in(after);
  std::vector<SnapshotPair> pairs;
  for (const auto& [name, path] : new_files) {
    if (old_files.contains(name)) {
      pairs.push_back(read_pair(name, old_files.at(name), path));
    } else {
      comparison.findings.push_back(added_finding(name));
      for (const auto& added : read_snapshot(path).cases)
        check_added_case(joined_subject(name, added.first), added.second, comparison);
    }
  }
  for (const auto& entry : old_files) {
    if (!new_files.contains(entry.first))
      comparison.findings.push_back(missing_finding(entry.first, "removed"));
  }
  if (!pairs.empty()) return pairs;
  throw InputError(
      fmt::format("{} and {} have no .json file of the same name", before.string(), after.string()));
}

}  // namespace

std::string_view name_of(Verdict verdict) {
  constexpr std::array<std::string_view, 6> kNames{"unchanged",   "inconclusive", "changed",
                                                   "improvement", "unusable",     "regression"};
  return kNames.at(static_cast<std::size_t>(verdict));
}

Verdict Comparison::verdict() const {
  Verdict gravest = Verdict::Unchanged;
  for (const Finding& finding : findings) gravest = std::max(gravest, finding.verdict);
  return has_judged() || gravest >= Verdict::Unusable ? gravest : Verdict::Inconclusive;
}

bool Comparison::has_judged() const {
  return std::ranges::any_of(findings, [](const Finding& finding) {
    return finding.before && finding.after && finding.verdict != Verdict::Inconclusive;
  });
}

bool Comparison::fails(const Finding& finding) const {
  return finding.verdict >= (limits.fail_on_change ? Verdict::Changed : Verdict::Unusable);
}

bool Comparison::fails() const { return !has_judged() || fails({.verdict = verdict()}); }

Comparison compare_paths(const Document& before, const Document& after, const Limits& limits) {
  Comparison comparison{.limits = limits};
  std::vector<SnapshotPair> pairs;
  if (std::error_code absent; fs::is_directory(before.path, absent) || fs::is_directory(after.path, absent)) {
    pairs = read_folders(before.path, after.path, comparison);
  } else {
    pairs.push_back(read_pair("", before, after));
  }
  const MeasuredTimes times =
      survey_times(measured_in(pairs, &SnapshotPair::before), measured_in(pairs, &SnapshotPair::after));
  for (SnapshotPair& pair : pairs) PairComparer(std::move(pair), times, comparison).run();
  return comparison;
}

}  // namespace offsim::gate
