#include "offsim/compare/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/text/table.hpp"

namespace offsim::gate {
namespace {

constexpr std::size_t kMostFindingsShown = 100;  // keeps a Markdown report within a pull request's comment

// Names come from the files. This is valid UTF-8 that steers no terminal and that XML can hold.
std::string harmless(const std::string& raw) {
  std::string text = Json::parse(dump_json(raw)).get<std::string>();
  std::ranges::replace_if(
      text, [](unsigned char letter) { return letter < ' ' || letter == 0x7F; }, ' ');
  for (const std::string_view non_character : {"\xEF\xBF\xBE", "\xEF\xBF\xBF"}) {
    for (auto at = text.find(non_character); at != std::string::npos; at = text.find(non_character, at))
      text.replace(at, non_character.size(), "\xEF\xBF\xBD");
  }
  return text;
}

// Whether the letter at `at` would begin emphasis, or make a link of an address.
bool is_markup_in_place(std::string_view text, std::size_t at) {
  const auto is_in_word = [&](std::size_t index) {
    return index < text.size() && std::isalnum(static_cast<unsigned char>(text[index])) != 0;
  };
  if (text[at] == '_') return at == 0 || !is_in_word(at - 1) || !is_in_word(at + 1);
  return text.substr(at).starts_with("://") || (text[at] == '.' && text.substr(0, at).ends_with("www"));
}

std::string for_markdown(const std::string& raw) {
  const std::string plain = harmless(raw);
  std::string text;
  for (std::size_t at = 0; at < plain.size(); ++at) {
    const bool is_markup = std::string_view("\\|`*<[&~$").find(plain[at]) != std::string_view::npos;
    if (is_markup || is_markup_in_place(plain, at)) text += '\\';
    text += plain[at];
  }
  return text;
}

std::string for_xml(const std::string& raw) {
  std::string text;
  for (const char letter : harmless(raw)) {
    const bool is_markup = std::string_view("<>&\"").find(letter) != std::string_view::npos;
    text += is_markup ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return text;
}

// The old figure, the new one and the change. A difference that rounding would hide is given in full.
std::array<std::string, 3> figure_cells(const Finding& finding) {
  if (!finding.before || !finding.after) return {};
  const double difference = *finding.after - *finding.before;
  std::array<std::string, 3> cells{format_figure(*finding.before, finding.unit),
                                   format_figure(*finding.after, finding.unit)};
  constexpr double kSmallestShareShown = 0.0005;
  if (difference == 0) return cells;
  const bool as_share = finding.unit != Unit::Count && *finding.before > 0 &&
                        std::abs(difference) >= kSmallestShareShown * *finding.before;
  cells[2] = as_share ? fmt::format("{:+.1f}%", 100 * difference / *finding.before)
                      : (difference > 0 ? "+" : "-") + format_figure(std::abs(difference), finding.unit);
  return cells;
}

std::string finding_sentence(const Finding& finding) {
  const auto cells = figure_cells(finding);
  std::string text = fmt::format("{}: {}", name_of(finding.verdict), finding.metric);
  if (finding.before) text += fmt::format(" was {} and is {}", cells[0], cells[1]);
  if (!cells[2].empty()) text += fmt::format(" ({})", cells[2]);
  return finding.detail.empty() ? text : text + "; " + finding.detail;
}

std::ptrdiff_t count_verdict(const Comparison& comparison, Verdict verdict) {
  return std::ranges::count(comparison.findings, verdict, &Finding::verdict);
}

constexpr std::array kBySeriousness{Verdict::Regression, Verdict::Unusable,     Verdict::Improvement,
                                    Verdict::Changed,    Verdict::Inconclusive, Verdict::Unchanged};

// No single finding fails then.
bool fails_as_unjudged(const Comparison& comparison) {
  return !comparison.has_judged() && comparison.verdict() == Verdict::Inconclusive;
}

std::string summary_sentence(const Comparison& comparison) {
  std::vector<std::string> counts;
  for (const Verdict verdict : kBySeriousness) {
    const auto count = count_verdict(comparison, verdict);
    const bool is_plural = count > 1 && (verdict == Verdict::Regression || verdict == Verdict::Improvement);
    if (count > 0) counts.push_back(fmt::format("{} {}{}", count, name_of(verdict), is_plural ? "s" : ""));
  }
  const char* outcome = comparison.fails() ? "Failed" : "Passed";
  if (fails_as_unjudged(comparison)) outcome = "Failed, since no figure could be judged";
  return fmt::format("{}: {}.", outcome, join(counts, ", "));
}

struct ShownFindings {
  std::vector<const Finding*> findings;
  std::string rest;  // a sentence about those that are left out
};

ShownFindings shown_findings(const Comparison& comparison) {
  ShownFindings shown;
  for (const Finding& finding : comparison.findings) {
    if (finding.verdict != Verdict::Unchanged) shown.findings.push_back(&finding);
  }
  std::ranges::stable_sort(shown.findings, std::greater(), &Finding::verdict);
  if (shown.findings.size() > kMostFindingsShown) {
    shown.rest = fmt::format("\n{} more are in the JSON and JUnit reports.\n",
                             shown.findings.size() - kMostFindingsShown);
    shown.findings.resize(kMostFindingsShown);
  }
  return shown;
}

Json finding_json(const Finding& finding) {
  const auto or_null = [](const std::optional<double>& figure) {
    constexpr double kLargestExactWhole = 9e15;
    if (!figure) return Json();
    const bool is_whole = *figure == std::floor(*figure) && *figure < kLargestExactWhole;
    return is_whole ? Json(static_cast<std::int64_t>(*figure)) : Json(*figure);
  };
  Json json{{"subject", finding.subject},
            {"metric", finding.metric},
            {"verdict", name_of(finding.verdict)},
            {"old", or_null(finding.before)},
            {"new", or_null(finding.after)},
            {"layers", finding.layers ? Json(*finding.layers) : Json::array()},
            {"detail", finding.detail}};
  if (!finding.p_value) return json;
  json["p_value"] = *finding.p_value;
  json["old_samples"] = finding.samples_before;
  json["new_samples"] = finding.samples_after;
  return json;
}

}  // namespace

std::string comparison_text(const Comparison& comparison) {
  const ShownFindings shown = shown_findings(comparison);
  std::vector<std::string> subjects;
  std::map<std::string, std::vector<TextRow>> tables;
  for (const Finding* finding : shown.findings) {
    const auto cells = figure_cells(*finding);
    if (!tables.contains(finding->subject)) subjects.push_back(finding->subject);
    tables[finding->subject].push_back({std::string(name_of(finding->verdict)), harmless(finding->metric),
                                        cells[0], cells[0].empty() ? "" : "->", cells[1], cells[2],
                                        harmless(finding->detail)});
  }
  std::string text;
  for (const std::string& subject : subjects)
    text +=
        (subject.empty() ? "" : harmless(subject) + "\n") + format_table(tables[subject], "llrlrrl") + "\n";
  return text + summary_sentence(comparison) + "\n" + shown.rest;
}

std::string comparison_markdown(const Comparison& comparison) {
  std::string text = fmt::format("### offsim compare\n\n**{}**\n", summary_sentence(comparison));
  for (const std::string& warning : comparison.warnings)
    text += "\n> Warning: " + for_markdown(warning) + "\n";
  const ShownFindings shown = shown_findings(comparison);
  if (shown.findings.empty()) return text;
  text += "\n| Verdict | What | Old | New | Change | Where |\n|---|---|--:|--:|--:|---|\n";
  for (const Finding* finding : shown.findings) {
    const auto cells = figure_cells(*finding);
    const std::string what =
        finding->subject.empty() ? finding->metric : finding->subject + ": " + finding->metric;
    text += fmt::format("| {} | {} | {} | {} | {} | {} |\n", name_of(finding->verdict), for_markdown(what),
                        cells[0], cells[1], cells[2], for_markdown(finding->detail));
  }
  return text + shown.rest;
}

std::string comparison_junit(const Comparison& comparison) {
  std::string cases;
  std::size_t failures = 0;
  for (const Finding& finding : comparison.findings) {
    const std::string sentence = for_xml(finding_sentence(finding));
    std::string outcome;
    if (comparison.fails(finding)) {
      ++failures;
      outcome = fmt::format(R"(<failure type="{0}" message="{1}">{1}</failure>)", name_of(finding.verdict),
                            sentence);
    } else if (finding.verdict == Verdict::Inconclusive) {
      outcome = fmt::format(R"(<skipped message="{}"/>)", sentence);
    } else if (finding.verdict != Verdict::Unchanged) {
      outcome = fmt::format("<system-out>{}</system-out>", sentence);
    }
    cases += fmt::format("    <testcase classname=\"{}\" name=\"{}\" time=\"0\">{}</testcase>\n",
                         finding.subject.empty() ? "offsim" : for_xml(finding.subject),
                         for_xml(finding.metric), outcome);
  }
  std::size_t tests = comparison.findings.size();
  if (fails_as_unjudged(comparison)) {
    ++tests;
    ++failures;
    cases += fmt::format(
        "    <testcase classname=\"offsim\" name=\"verdict\" time=\"0\">"
        "<failure type=\"inconclusive\" message=\"{0}\">{0}</failure></testcase>\n",
        summary_sentence(comparison));
  }
  if (!comparison.warnings.empty())
    cases += fmt::format("    <system-err>{}</system-err>\n", for_xml(join(comparison.warnings, ". ")));
  const std::string totals =
      fmt::format(R"(name="offsim compare" tests="{}" failures="{}" errors="0" skipped="{}")", tests,
                  failures, count_verdict(comparison, Verdict::Inconclusive));
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n  <testsuite {0}>\n{1}  "
      "</testsuite>\n</testsuites>\n",
      totals, cases);
}

Result comparison_result(const std::shared_ptr<const Comparison>& shared) {
  const Comparison& comparison = *shared;
  Json json = result_json("compare");
  json["verdict"] = name_of(comparison.verdict());
  json["passed"] = !comparison.fails();
  json["tolerance"] = comparison.limits.tolerance;
  json["measured_tolerance"] = comparison.limits.measured_tolerance;
  json["warnings"] = comparison.warnings;
  const auto for_each_row = [shared](const LongTable::VisitRow& visit) {
    for (const Finding& finding : shared->findings) visit(finding_json(finding), 1);
  };
  return {std::move(json), LongTable{"findings", for_each_row}};
}

}  // namespace offsim::gate
