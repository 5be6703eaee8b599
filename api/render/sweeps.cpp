#include "offsim/api/render/sweeps.hpp"

#include <fmt/format.h>

#include "offsim/notebooks_export/compile_report.hpp"
#include "offsim/notebooks_export/flags_report.hpp"
#include "offsim/notebooks_export/layer_figures.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"

namespace offsim {
inline namespace api {

Json sweep_result_json(const Workload& workload, const Machine& machine, const Sweep& sweep) {
  Json json = result_json("sweep", workload, machine);
  json.update(sweep_json(sweep));
  add_flags(json, sweep);
  add_layer_figures(json, workload, machine);
  if (sweep.recommended)
    add_compile_payoff(json, workload, *sweep.rows[*sweep.recommended].schedule, machine);
  return json;
}

std::string sweep_result_text(const Workload& workload, const Machine& machine, const Sweep& sweep) {
  const std::string payoff =
      sweep.recommended ? compile_payoff_text(workload, *sweep.rows[*sweep.recommended].schedule, machine)
                        : "";
  return heading_text(workload, machine) + "\n" + sweep_text(sweep, machine) + payoff + flags_text(sweep);
}

void ShapeAnswers::add(const std::string& label, const Workload& workload, const Machine& machine,
                       const Sweep& result) {
  const Json shape{{"shape", label}, {"settings", workload.settings}};
  Json own = sweep_json(result);
  add_flags(own, result);
  for (Json& row : own["rows"]) {
    row.update(shape);
    rows_by_time_.emplace(row.at("total_s").get<double>(), row);
  }
  skipped_.insert(result.skipped.begin(), result.skipped.end());
  own.erase("rows");
  own.update(shape);
  own["description"] = workload.description;
  shapes_.push_back(std::move(own));

  tables_ += fmt::format("{}\n{}\n", label, sweep_text(result, machine) + flags_text(result));
  if (!result.recommended) {
    summary_.push_back({label, "", "", "", "", "none is safe, fits and runs from Python"});
    return;
  }
  const Prediction& best = result.rows[*result.recommended].prediction;
  summary_.push_back({label, format_duration(best.timing.total), format_duration(best.step),
                      format_bytes(best.timing.peak_device), format_bytes(best.timing.peak_host),
                      best.schedule});
}

Json ShapeAnswers::json() const {
  Json rows = Json::array();
  for (const auto& [time, row] : rows_by_time_) rows.push_back(row);
  return {{"recommended", nullptr}, {"rows", rows}, {"skipped", skipped_}, {"shapes", shapes_}};
}

}  // namespace api
}  // namespace offsim
