#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "offsim/compare/readers.hpp"
#include "offsim/core/encoding.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/result.hpp"
#include "offsim/core/text.hpp"
#include "offsim/core/units.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/profiler/run_file.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim::gate {
namespace {

// Google Benchmark writes these for a counter that divides by zero, though JSON has no such values.
std::string with_null_for_non_finite(std::string text) {
  constexpr std::string_view kBeforeValue = "\": ";
  for (std::size_t at = text.find(kBeforeValue); at != std::string::npos; at = text.find(kBeforeValue, at)) {
    at += kBeforeValue.size();
    for (const std::string_view word : {"NaN", "-NaN", "Infinity", "-Infinity"}) {
      if (text.compare(at, word.size(), word) != 0) continue;
      const std::size_t length = word.size() + 1;  // from the space on, since NaN is shorter than null
      text.replace(at - 1, length, fmt::format("{:<{}}", "null", length));
    }
  }
  return text;
}

InputError not_comparable(const std::string& origin) {
  return InputError(
      fmt::format("{}: cannot be compared; give the --json output of simulate, sweep or replay, a recording, "
                  "a trace or Google Benchmark's JSON",
                  origin));
}

Json members_of(const JsonValue& object, std::initializer_list<const char*> keys) {
  Json members = Json::object();
  for (const char* key : keys) {
    if (const auto value = object.find(key)) members[key] = value->to_json();
  }
  return members;
}

bool has_format(const JsonValue& root, std::string_view wanted) {
  const auto format = root.find("format");
  return format && format->text() == wanted;
}

}  // namespace

Snapshot read_snapshot(const Document& document) {
  const std::filesystem::path& path = document.path;
  if (!document.text && recorded::is_run_or_trace(path)) return run_snapshot(recorded::load_run(path));
  const std::string origin = path.string();
  std::string text =
      with_null_for_non_finite(document.text ? decode_text(*document.text) : decode_text(read_file(path)));
  if (!trim(text).empty() && trim(text).find_first_of("{/") != 0) throw not_comparable(origin);
  std::optional<JsonFile> file(std::in_place, text, origin);
  const JsonValue root = file->root();
  if (!root.is_object()) throw not_comparable(origin);
  const bool is_benchmark = root.find("benchmarks").has_value();
  if (!is_benchmark && has_format(root, "offsim-workload")) {
    const JsonFile measured = JsonFile::of_value(members_of(root, {"transfers", "pass_times"}), origin);
    file.reset();  // the workload's reader builds a tree of its own
    return recording_snapshot(parse_workload(text, origin), measured.root());
  }
  if (!is_benchmark && has_format(root, "offsim-run")) return run_snapshot(recorded::parse_run(text, origin));
  std::string().swap(text);  // the other readers need only the tree
  if (is_benchmark) return benchmark_snapshot(root);
  if (has_format(root, kResultFormat)) {
    file->expect_format(kResultFormat, kResultVersion);
  } else if (root.find("format") || (!figure_under(root, "total_s") && !root.find("rows"))) {
    throw not_comparable(origin);
  }
  return result_snapshot(root);
}

void copy_facts(const JsonValue& object, const std::vector<std::string>& keys, Facts& facts) {
  for (const std::string& key : keys) {
    const auto value = object.find(key);
    if (!value || value->is_object() || value->is_list()) continue;
    if (key.ends_with("_bytes") && value->is_number()) {
      facts[key] = format_bytes(Bytes(value->integer()));
      continue;
    }
    facts[key] = value->is_text()      ? value->text()
                 : value->is_boolean() ? fmt::format("{}", value->boolean())
                                       : fmt::format("{:g}", value->number());
  }
}

std::optional<double> figure_under(const JsonValue& object, std::string_view key) {
  if (const auto figure = object.find(key)) return figure->number();
  if (std::ranges::count(object.keys(), key, lowercase) > 0) return kNoFigure;
  return std::nullopt;
}

std::vector<JsonValue> items_under(const JsonValue& object, std::string_view key) {
  const auto list = object.find(key);
  return list ? list->items() : std::vector<JsonValue>();
}

Metric summed_metric(std::string name, Unit unit, Parts layers, Rule rule) {
  Metric metric{.name = std::move(name), .rule = rule, .unit = unit};
  for (const auto& layer : layers.rows()) metric.value += layer.second;
  metric.breakdowns.push_back({.parts = std::move(layers)});
  return metric;
}

}  // namespace offsim::gate
