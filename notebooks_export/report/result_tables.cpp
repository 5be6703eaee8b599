#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "offsim/core/statistics.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/report/report.hpp"
#include "offsim/sim/sweep.hpp"

namespace offsim {
namespace {

using Columns = std::initializer_list<std::string_view>;

// A result file may hold anything, so a column's name decides the type that it must have.
Json checked_cell(std::string_view column, const JsonValue& value) {
  constexpr std::array<std::string_view, 6> kSwitches{"fits",          "safe",  "frontier",
                                                      "outputs_match", "early", "inconclusive"};
  constexpr std::array<std::string_view, 5> kCounts{"steps", "groups", "h2d_copies", "copy_waits",
                                                    "compute_waits"};
  if (column.ends_with("_bytes") || std::ranges::count(kCounts, column) > 0) return value.integer();
  if (column.ends_with("_s") || column.ends_with("_share") || column == "scale" || column == "stretch")
    return value.number();
  if (std::ranges::count(kSwitches, column) > 0) return value.boolean();
  return value.text();
}

// Leaves out those that `from` lacks.
Json cells_of(const JsonValue& from, Columns columns) {
  Json row = Json::object();
  for (const std::string_view column : columns) {
    if (const auto value = from.find(column)) row[std::string(column)] = checked_cell(column, *value);
  }
  return row;
}

Json required_cells_of(const JsonValue& from, Columns columns) {
  Json row = Json::object();
  for (const std::string_view column : columns) row[std::string(column)] = checked_cell(column, from[column]);
  return row;
}

std::vector<JsonValue> list_in(const JsonValue& from, std::string_view key) {
  const auto list = from.find(key);
  return list ? list->items() : std::vector<JsonValue>();
}

void add_list(Report& report, const std::string& table, const std::vector<JsonValue>& items,
              Columns columns) {
  for (const JsonValue& item : items) report.add_row(table, cells_of(item, columns));
}

Json schedule_row(const JsonValue& outcome) {
  Json row = cells_of(outcome, {"shape"});
  row.update(required_cells_of(outcome, {"schedule", "total_s", "step_s", "peak_device_bytes", "fits"}));
  if (const auto range = outcome.find("range_s")) {
    row["low_s"] = range->items(2)[0].number();
    row["high_s"] = range->items(2)[1].number();
  }
  std::set<std::string> hazards;
  for (const JsonValue& hazard : list_in(outcome, "hazards")) hazards.insert(hazard["kind"].text());
  row["safe"] = hazards.empty();
  row["hazards"] = join({hazards.begin(), hazards.end()}, ",");
  row["frontier"] = row["recommended"] = row["shown"] = false;
  row.update(cells_of(outcome, {"setup_s", "peak_host_bytes", "pinned_bytes", "hidden_copy_share"}));
  row.update(required_cells_of(outcome["time_split"], {"compute_s", "exposed_upload_s", "copy_back_s",
                                                       "pinning_s", "disk_s", "host_overhead_s"}));
  row.update(cells_of(outcome, {"python", "flags"}));
  return row;
}

// Fastest first. The frontier is marked anew, since the rows come from several results.
void rank_schedule_rows(Json& rows) {
  const auto order = [](const Json& row) {
    return std::pair(row["total_s"].get<double>(), row["peak_device_bytes"].get<std::int64_t>());
  };
  std::multimap<std::pair<double, std::int64_t>, Json> ranked;
  for (Json& row : rows) {
    const auto place = order(row);
    ranked.emplace(place, std::move(row));
  }
  rows.clear();
  std::map<std::string, std::vector<std::size_t>> usable;  // by shape
  for (auto& [place, row] : ranked) {
    row["frontier"] = false;
    if (row["fits"] == true && row["safe"] == true) usable[row.value("shape", "")].push_back(rows.size());
    rows.push_back(std::move(row));
  }
  for (const auto& [shape, positions] : usable) {
    std::vector<std::optional<std::pair<double, double>>> points;
    for (const std::size_t position : positions) points.emplace_back(order(rows[position]));
    const std::vector<bool> marks = on_frontier(points);
    for (std::size_t index = 0; index < marks.size(); ++index)
      rows[positions[index]]["frontier"] = bool{marks[index]};
  }
}

std::pair<std::string, std::string> key_of_schedule(const Json& row) {
  return {row.value("shape", ""), row["schedule"].get<std::string>()};
}

// The details of the one schedule that a report is about.
void add_details(Report& report, const JsonValue& outcome) {
  report.summary["schedule"] = outcome["schedule"].text();
  add_list(report, "stages", list_in(outcome, "stages"),
           {"name", "time_s", "peak_device_bytes", "peak_host_bytes"});
  std::size_t number = 0;
  for (const JsonValue& pass : list_in(outcome, "passes")) {
    Json row{{"pass", ++number}};
    row.update(cells_of(pass, {"time_s", "measured_s", "h2d_bytes", "d2h_bytes", "h2d_copies", "copy_waits",
                               "compute_waits", "peak_weight_bytes"}));
    report.add_row("passes", std::move(row));
  }
  add_list(report, "hazards", list_in(outcome, "hazards"), {"kind", "component", "module", "message"});
  for (const JsonValue& shortfall : list_in(outcome, "shortfalls"))
    report.add_note(shortfall["message"].text());
  for (const JsonValue& note : list_in(outcome, "notes")) report.add_note(note.text());
}

// Without a recommendation, the fastest that can be simulated again.
std::optional<JsonValue> row_to_show(const JsonValue& sweep) {
  if (const auto best = sweep.find("recommended")) return best;
  if (sweep.find("shapes")) return std::nullopt;
  for (const JsonValue& row : sweep["rows"].items()) {
    if (row["fits"].boolean() && list_in(row, "hazards").empty() && row["schedule"].text() != kPlanRow)
      return row;
  }
  return std::nullopt;
}

std::string code_for_plan(const JsonValue& plan, const std::string& file) {
  return fmt::format(
      "import offsim\n\n# The plan file is what `offsim plan -o` writes.\noffsim.apply({}, {})\n",
      list_in(plan, "components").size() > 1 ? "pipe" : "model", dump_json(file));
}

void add_plan_tables(Report& report, const JsonValue& plan) {
  report.summary.update(cells_of(plan, {"reason", "bound_s", "policy"}));
  for (const JsonValue& point : list_in(plan, "frontier")) {
    report.add_row("budgets", required_cells_of(point, {"memory_bytes", "total_s", "step_s", "bound_s",
                                                        "peak_device_bytes"}));
  }
  add_list(report, "components", list_in(plan, "components"),
           {"name", "resident_bytes", "stage_resident_bytes", "streamed_bytes", "groups", "buffer_bytes",
            "pageable_bytes", "disk_bytes"});
  if (plan.find("schedule")) {
    Json& own = report.tables["schedules"][0];
    own["recommended"] = true;
    const std::string file = std::filesystem::path(plan["schedule"].text()).filename().string();
    const bool is_named = file.ends_with(".json") || file.ends_with(".json.gz");
    if (is_named) own["schedule"] = report.summary["schedule"] = file;
    if (!own.contains("python")) own["python"] = code_for_plan(plan, is_named ? file : "plan.json");
  }
  if (const auto baseline = plan.find("baseline")) {
    report.summary["baseline"] = (*baseline)["schedule"].text();
    report.add_row("schedules", schedule_row(*baseline));
  }
}

}  // namespace

void Report::add_row(const std::string& table, Json row) { tables[table].push_back(std::move(row)); }

void Report::add_note(std::string_view text) {
  const Json row{{"note", text}};
  Json& notes = tables["notes"];
  if (std::find(notes.begin(), notes.end(), row) == notes.end()) notes.push_back(row);
}

void add_sweep(Report& report, const JsonValue& sweep) {
  std::set<std::pair<std::string, std::string>> known, recommended;
  bool has_recommendation = false;
  Json rows = report.tables.value("schedules", Json::array());
  for (const Json& row : rows) {
    known.insert(key_of_schedule(row));
    has_recommendation |= row["recommended"] == true;
  }
  std::vector<JsonValue> answers = list_in(sweep, "shapes");
  answers.push_back(sweep);
  for (const JsonValue& answer : answers) {
    const auto best = answer.find("recommended");
    if (best && !has_recommendation) recommended.insert(key_of_schedule(schedule_row(*best)));
  }
  for (const JsonValue& item : sweep["rows"].items()) {
    if (Json row = schedule_row(item); !known.contains(key_of_schedule(row))) rows.push_back(std::move(row));
  }
  if (rows.empty()) return;
  for (Json& row : rows) {
    if (recommended.contains(key_of_schedule(row))) row["recommended"] = true;
  }
  rank_schedule_rows(rows);
  report.tables["schedules"] = std::move(rows);
}

Report report_of_result(const JsonValue& result) {
  const std::vector<std::string> commands{"simulate", "replay", "sweep", "plan"};
  const std::string& command = commands[result["command"].choice(commands)];
  Report report;
  report.summary = {{"command", command}};
  report.summary.update(cells_of(result, {"workload", "steps", "basis"}));
  const JsonValue machine = result["machine"];
  report.summary["machine"] = machine["name"].text();
  report.summary.update(cells_of(machine, {"device_memory_bytes", "link_bytes_per_s", "ram_bytes"}));

  if (command == "sweep") {
    add_sweep(report, result);
    if (const auto shown = row_to_show(result)) {
      add_details(report, *shown);
      for (Json& row : report.tables["schedules"])
        row["shown"] = row["schedule"] == report.summary["schedule"];
    }
    return report;
  }
  if (command != "plan" || result.find("schedule")) {
    Json row = schedule_row(result);
    row["shown"] = true;
    report.add_row("schedules", std::move(row));
    add_details(report, result);
  }
  if (command == "plan") add_plan_tables(report, result);
  if (command == "replay") {
    report.summary.update(
        required_cells_of(result, {"backend", "predicted_s", "measured_s", "outputs_match"}));
    report.summary.update(cells_of(result, {"device", "scale", "stretch", "inconclusive"}));
    add_list(report, "groups", list_in(result, "groups"), {"name", "predicted_s", "measured_s"});
  }
  if (report.tables.contains("schedules")) rank_schedule_rows(report.tables["schedules"]);
  return report;
}

}  // namespace offsim
