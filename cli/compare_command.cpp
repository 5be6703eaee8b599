#include <fmt/format.h>

#include <algorithm>

#include "command.hpp"
#include "offsim/api/compare.hpp"
#include "offsim/compare/report.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/core/units.hpp"

namespace offsim::cli {
namespace {

using SharedComparison = std::shared_ptr<const gate::Comparison>;

struct ComparisonFormat {
  std::string name;
  std::string ending;
  std::string (*render)(const SharedComparison&);
};

const std::vector<ComparisonFormat>& comparison_formats() {
  static const std::vector<ComparisonFormat> kFormats{
      {"text", ".txt", [](const SharedComparison& it) { return gate::comparison_text(*it); }},
      {"markdown", ".md", [](const SharedComparison& it) { return gate::comparison_markdown(*it); }},
      {"junit", ".xml", [](const SharedComparison& it) { return gate::comparison_junit(*it); }},
      {"json", ".json", [](const SharedComparison& it) { return json_text(gate::comparison_result(it)); }}};
  return kFormats;
}

const ComparisonFormat& comparison_format(std::string ComparisonFormat::*key, std::string_view what,
                                          const std::string& wanted) {
  std::vector<std::string> valid;
  for (const ComparisonFormat& format : comparison_formats()) {
    if (format.*key == lowercase(trim(wanted))) return format;
    valid.push_back(format.*key);
  }
  throw unknown_name(what, wanted, valid);
}

// A bare 2 could mean 2% or 200%, so it is refused.
double read_tolerance(const Arguments& arguments, const std::string& option, double otherwise) {
  const auto given = arguments.get(option);
  if (!given) return otherwise;
  std::string_view text = trim(*given);
  if (text.ends_with('%')) return parse_number(trim(text.substr(0, text.size() - 1)), option) / 100;
  if (const double share = parse_number(text, option); share < 1) return share;
  throw InputError(
      fmt::format("{} is {}; write a percentage such as 2%, or a share below 1", option, quote(text)));
}

ExitStatus run_compare(const Arguments& arguments) {
  gate::Limits limits{.fail_on_change = arguments.has("--fail-on-change")};
  limits.tolerance = read_tolerance(arguments, "--tolerance", limits.tolerance);
  limits.measured_tolerance = read_tolerance(arguments, "--measured-tolerance", limits.measured_tolerance);
  const ComparisonFormat& shown =
      comparison_format(&ComparisonFormat::name, "--format",
                        arguments.get("--format").value_or(arguments.wants_json() ? "json" : "text"));
  if (arguments.wants_json() && shown.name != "json")
    throw InputError("--json and --format contradict each other; write the other report with -o FILE");
  const std::string before = *arguments.get("old");
  const std::string after = *arguments.get("new");
  std::map<std::string, const ComparisonFormat*> reports;
  for (const std::string& path : arguments.all(kOutputOption)) {
    reports[path] = &comparison_format(&ComparisonFormat::ending, "ending of the report " + path,
                                       std::filesystem::path(path).extension().string());
  }

  const auto comparison = std::make_shared<const gate::Comparison>(
      compare(arguments.document(before), arguments.document(after), limits, context()));
  for (const auto& report : reports) write_file(report.first, report.second->render(comparison));
  arguments.wants_json() ? answer(gate::comparison_result(comparison)) : print(shown.render(comparison));
  return comparison->fails() ? kCheckFailed : kAnswered;
}

}  // namespace

Command compare_command() {
  return {"compare",
          "Say what changed between two results, and in which layer; exits with 1 on a regression",
          {{"old", "A --json result, a recording, a trace, Google Benchmark's JSON, or a folder of them",
            Arity::Required, "OLD", FileUse::Results},
           {"new", "Another of the same kind", Arity::Required, "NEW", FileUse::Results},
           {"--tolerance", "For predicted times and memory (default: 2%)", Arity::Optional, "PERCENT"},
           {"--measured-tolerance", "The smallest shift of a measured time that counts (default: 5%)",
            Arity::Optional, "PERCENT"},
           {"--fail-on-change", "Also exit with 1 on an improvement, or on what is added", Arity::Flag},
           {"--format", "text (default), markdown, junit or json", Arity::Optional, "NAME"},
           {kOutputOption, "Also write a report: .md, .xml for JUnit, .json or .txt; repeatable", Arity::Many,
            "FILE", FileUse::Output}},
          run_compare};
}

}  // namespace offsim::cli
