#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "offsim/compare/readers.hpp"

namespace offsim::gate {
namespace {

struct CountField {
  const char* key;
  Unit unit;
  const char* layer_key;         // the figure of `layers` that says where it changed
  const char* layer_label = "";  // where that is only a related figure
};

constexpr std::array<CountField, 10> kCountFields{
    {{"h2d_bytes", Unit::Bytes, "h2d_bytes"},
     {"d2h_bytes", Unit::Bytes, "d2h_bytes"},
     {"h2d_copies", Unit::Count, "h2d_copies"},
     {"d2h_copies", Unit::Count, "d2h_copies"},
     {"blocking_copies", Unit::Count, "h2d_copies", "uploads of"},
     {"copy_waits", Unit::Count, "host_waits", "all waits of"},
     {"compute_waits", Unit::Count, "host_waits", "all waits of"},
     {"model_syncs", Unit::Count, "model_syncs"},
     {"pin_bytes", Unit::Bytes, "h2d_bytes", "uploads of"},
     {"disk_read_bytes", Unit::Bytes, "h2d_bytes", "uploads of"}}};

ByName figures_by_name(const std::vector<JsonValue>& rows, std::string_view key) {
  ByName figures;
  for (const JsonValue& row : rows) {
    const auto figure = row.find(key);
    const auto name = row.find("name");
    if (figure) figures[name ? name->text() : "(no layer)"] += figure->number();
  }
  return figures;
}

// A result's `layers`. Each of their figures is read once, and shared by all the metrics that it locates.
class LayerTable {
 public:
  explicit LayerTable(const JsonValue& result) : result_(result) {}

  Breakdown by(const std::string& key, std::string_view label = "") {
    const auto [entry, is_new] = read_.try_emplace(key);
    if (is_new) entry->second = figures_by_name(items_under(result_, "layers"), key);
    return {label, entry->second};
  }

 private:
  JsonValue result_;
  std::map<std::string, Parts> read_;
};

Breakdown by_stage(const JsonValue& prediction, std::string_view key) {
  const std::vector<JsonValue> stages = items_under(prediction, "stages");
  return {"stage", stages.size() > 1 ? figures_by_name(stages, key) : ByName(), false};
}

Breakdown by_cause(const JsonValue& prediction) {
  ByName causes;
  const auto split = prediction.find("time_split");
  for (const std::string& key : split ? split->keys() : std::vector<std::string>()) {
    std::string cause = key.substr(0, key.rfind('_'));
    std::ranges::replace(cause, '_', ' ');
    causes[cause] = (*split)[key].number();
  }
  return {.parts = causes, .of_layers = false};
}

void add_predictions(LayerTable& layers, const JsonValue& prediction, Case& added) {
  const auto add = [&](const char* key, Unit unit, std::vector<Breakdown> breakdowns) {
    if (const auto value = figure_under(prediction, key))
      added.metrics.push_back({key, Rule::Predicted, unit, *value, {}, std::move(breakdowns)});
  };
  add("total_s", Unit::Seconds,
      {layers.by("compute_s", "compute of"), by_cause(prediction), by_stage(prediction, "time_s")});
  add("step_s", Unit::Seconds, {});
  add("setup_s", Unit::Seconds, {});
  const bool is_timed = std::ranges::count(added.metrics, Unit::Seconds, &Metric::unit) > 0;
  if (is_timed && !figure_under(prediction, "total_s"))
    added.metrics.push_back({"total_s", Rule::Predicted, Unit::Seconds, kNoFigure});
  for (const char* key : {"peak_device_bytes", "peak_host_bytes", "pinned_bytes"})
    add(key, Unit::Bytes, {layers.by("weight_bytes", "weights of"), by_stage(prediction, key)});
  if (const auto fits = prediction.find("fits")) {
    auto& misfits = added.problems["fits"];
    if (!fits->boolean()) misfits["fits"] = {.message = "does not fit in memory"};
  }
}

// A sweep's row has the sums of its passes in their place.
void add_counts(LayerTable& layers, const JsonValue& prediction, Case& added) {
  std::vector<JsonValue> passes = items_under(prediction, "passes");
  if (const auto sums = prediction.find("counts"); sums && passes.empty()) passes.push_back(*sums);
  if (passes.empty()) return;
  for (const CountField& field : kCountFields) {
    if (!figure_under(passes.front(), field.key)) continue;
    Metric metric{.name = field.key, .unit = field.unit};
    for (const JsonValue& pass : passes) metric.value += figure_under(pass, field.key).value_or(kNoFigure);
    Breakdown where = layers.by(field.layer_key, field.layer_label);
    if (where.parts.rows().empty() && field.unit == Unit::Bytes)
      where = layers.by("weight_bytes", "weights of");
    metric.breakdowns.push_back(std::move(where));
    added.metrics.push_back(std::move(metric));
  }
  if (!figure_under(passes.front(), "peak_weight_bytes")) return;
  Metric peak{.name = "peak_weight_bytes", .rule = Rule::Predicted, .unit = Unit::Bytes};
  for (const JsonValue& pass : passes) peak.value = std::max(peak.value, pass[peak.name].number());
  added.metrics.push_back(std::move(peak));
}

void add_hazards(const JsonValue& prediction, Case& added) {
  if (!prediction.find("hazards")) return;
  auto& hazards = added.problems["hazards"];
  for (const JsonValue& hazard : prediction["hazards"].items()) {
    Facts facts;
    copy_facts(hazard, {"component", "tensor", "module", "message"}, facts);
    const std::string& kind = hazard["kind"].text();
    const std::string& layer = facts["tensor"].empty() ? facts["module"] : facts["tensor"];
    hazards[fmt::format("{} {} {}", kind, facts["component"], layer)] = {
        layer, facts["message"].empty() ? kind : fmt::format("{}: {}", kind, facts["message"])};
  }
}

void add_result_compilation(const JsonValue& prediction, Case& added) {
  const auto compilation = prediction.find("compilation");
  if (!compilation) return;
  for (const char* key : {"graph_breaks", "recompiles"}) {
    if (const auto count = figure_under(*compilation, key))
      added.metrics.push_back({.name = key, .value = *count});
  }
}

// A host replay stretches time by a factor that it calibrates anew for each run.
void add_replay(const JsonValue& result, Case& added) {
  const auto stretch = result.find("stretch");
  const double divisor = stretch ? std::max(1.0, stretch->number()) : 1;
  Metric measured{.name = "measured_s", .rule = Rule::Measured, .unit = Unit::Seconds};
  const double total = result["measured_s"].number();
  for (const JsonValue& sample : items_under(result, "measured_samples_s"))
    measured.samples.push_back(sample.number() / divisor);
  if (measured.samples.empty()) measured.samples = {total / divisor};
  ByName groups = figures_by_name(items_under(result, "groups"), "measured_s");
  for (auto& group : groups) group.second /= divisor;
  measured.breakdowns.push_back({.parts = groups});
  // On an idle computer a host replay keeps close to its prediction. A busy one slows all repeats alike,
  // which the samples would show as a change.
  constexpr double kBusyHostFactor = 2;
  if (result.find("target") && total > kBusyHostFactor * result["predicted_s"].number())
    measured.doubt = "a replay took over twice its prediction, so the computer was busy; repeat it when idle";
  if (const auto disturbed = result.find("inconclusive"); disturbed && disturbed->boolean())
    measured.doubt = "other work disturbed a replay; repeat it when the computer is idle";
  added.metrics.push_back(std::move(measured));
  if (!result["outputs_match"].boolean()) added.failures["outputs_match"] = "the replay's output is wrong";
}

// What `import` and `record` print.
void add_run_summary(const JsonValue& result, LayerTable& layers, Case& added) {
  for (const std::string key : {"kernels", "copies", "h2d_bytes", "d2h_bytes"}) {
    const Unit unit = key.ends_with("bytes") ? Unit::Bytes : Unit::Count;
    if (const auto count = figure_under(result, key))
      added.metrics.push_back(
          {key, key == "kernels" ? Rule::Noted : Rule::Exact, unit, *count, {}, {layers.by(key)}});
  }
  added.metrics.push_back({"span_s", Rule::Measured, Unit::Seconds, 0, {result["span_ns"].number() / 1e9}});
  const auto complete = result.find("complete");
  const auto status = result.find("exit_status");
  add_run_failures(!complete || complete->boolean(), status ? status->integer() : 0, added);
}

void add_model(const JsonValue& result, LayerTable& layers, Case& added) {
  if (auto weights = layers.by("weight_bytes").parts; !weights.rows().empty())
    added.metrics.push_back(summed_metric("weight_bytes", Unit::Bytes, std::move(weights)));
  const auto orders = result.find("call_order");
  for (const std::string& component : orders ? orders->keys() : std::vector<std::string>()) {
    CallOrder& order = added.call_orders[component];
    for (const JsonValue& layer : (*orders)[component].items()) order.add(layer.text());
  }
}

Facts machine_facts(const JsonValue& result) {
  Facts facts;
  const auto machine = result.find("machine");
  if (!machine) return facts;
  copy_facts(*machine, machine->keys(), facts);
  if (const auto figures = machine->find("figures")) {
    copy_facts(*figures, figures->keys(), facts);
    facts.erase("link_bytes_per_s");  // it is one of them
  }
  return facts;
}

void add_rows(const JsonValue& result, LayerTable& layers, Snapshot& snapshot) {
  Case model;
  add_model(result, layers, model);
  if (!model.metrics.empty()) snapshot.cases["model"] = std::move(model);
  if (result["rows"].items().empty()) throw result["rows"].error("is empty; sweep a schedule that can run");
  for (const JsonValue& row : result["rows"].items()) {
    std::string name = row["schedule"].text();
    Facts shape;
    if (const auto settings = row.find("settings")) copy_facts(*settings, settings->keys(), shape);
    for (const auto& setting : shape) name += fmt::format(" {}={}", setting.first, setting.second);
    Case& added = snapshot.cases[name] = {};
    add_predictions(layers, row, added);
    add_counts(layers, row, added);
    add_hazards(row, added);
    add_result_compilation(row, added);
    if (added.metrics.empty()) throw row.error("has no figure to compare, such as total_s");
    added.metrics.shrink_to_fit();
  }
}

void add_verified_rows(const JsonValue& result, Snapshot& snapshot) {
  for (const JsonValue& row : result["rows"].items()) {
    Case& added = snapshot.cases[row["schedule"].text()];
    Metric time{.name = "measured_s", .rule = Rule::Measured, .unit = Unit::Seconds};
    for (const JsonValue& sample : items_under(row, "measured_samples_s"))
      time.samples.push_back(sample.number());
    if (time.samples.empty()) {
      added.failures["measured_s"] = "it ran out of memory";
      continue;
    }
    added.metrics.push_back(std::move(time));
    if (const auto peak = row.find("measured_peak_bytes"))
      added.metrics.push_back({"measured_peak_bytes", Rule::Predicted, Unit::Bytes, peak->number()});
    if (!row["outputs_match"].boolean()) added.failures["outputs_match"] = "its output is wrong";
  }
}

}  // namespace

Snapshot result_snapshot(const JsonValue& result) {
  // Of a host replay, this is the prediction for the machine that it imitates.
  const JsonValue predicted = result.find("target").value_or(result);
  Snapshot snapshot{.kind = "prediction", .machine = machine_facts(predicted)};
  copy_facts(result, {"workload", "steps", "schedule", "scale"}, snapshot.settings);
  if (const auto shape = result.find("settings")) copy_facts(*shape, shape->keys(), snapshot.settings);
  if (result.find("is_gpu_result")) {
    snapshot.kind = "verification";
    snapshot.calibration = std::exchange(snapshot.machine, {});
    copy_facts(result, {"device"}, snapshot.machine);
    copy_facts(result, {"weight_bytes", "memory_bytes"}, snapshot.settings);
    add_verified_rows(result, snapshot);
    return snapshot;
  }
  LayerTable layers(result);
  if (result.find("rows")) {
    snapshot.kind = "sweep";
    add_rows(result, layers, snapshot);
    return snapshot;
  }
  Case& only = snapshot.cases[""];
  if (result.find("span_ns") && !result.find("total_s")) {
    snapshot.kind = "summary of a run";
    add_run_summary(result, layers, only);
    return snapshot;
  }
  add_predictions(layers, predicted, only);
  add_counts(layers, result, only);
  if (only.metrics.empty()) {
    throw result.error("has no figure to compare; give the result of simulate, sweep, plan, check or replay");
  }
  add_hazards(result, only);
  add_result_compilation(result, only);
  add_model(result, layers, only);
  if (result.find("backend")) {
    snapshot.kind = "replay";
    if (!result.find("target")) snapshot.calibration = std::exchange(snapshot.machine, {});
    copy_facts(result, {"backend", "device"}, snapshot.machine);
    add_replay(result, only);
  }
  return snapshot;
}

}  // namespace offsim::gate
