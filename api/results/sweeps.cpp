#include "offsim/api/results.hpp"
#include "offsim/api/results/compiled.hpp"
#include "offsim/api/results/layer_figures.hpp"
#include "offsim/api/results/outcome.hpp"
#include "offsim/sim/plan/generation_bound.hpp"
#include "offsim/workloads/compile/compilation.hpp"

namespace offsim {
inline namespace api {

Result result_of(const Workload& workload, const Machine& machine, const Sweep& sweep, Detail detail) {
  Json json = heading_fields("sweep", workload, machine);
  json.update(sweep_fields(sweep));
  if (workload.decoder) {
    const GenerationBound bound = generation_bound(workload, machine);
    json["bound"] = {{"tokens_per_s", bound.tokens_per_s},
                     {"first_token_s", to_seconds(bound.first_token)},
                     {"covers", what_bound_covers(BoundScope::AnyProcessor)}};
  }
  if (detail == Detail::Full) add_layer_figures(json, workload, machine);
  if (sweep.recommended && is_compiled(workload))
    add_compile_payoff(json, workload, schedule_of(workload, sweep.rows[*sweep.recommended]), machine);
  return {std::move(json)};
}

ShapeSweeps::ShapeSweeps(const Workload& first, const Machine& machine)
    : fields_(heading_fields("sweep", first, machine)) {
  fields_.erase("settings");
  fields_.erase("weight_type");
  fields_.erase("prompt_tokens");
  fields_.erase("batch");
  fields_["recommended"] = fields_["baseline"] = nullptr;
}

void ShapeSweeps::add(const std::string& label, const Workload& workload, const Sweep& sweep) {
  const Json shape{{"shape", label}, {"settings", workload.settings}};
  Json own = sweep_fields(sweep);
  for (Json& row : own["rows"]) {
    row.update(shape);
    rows_by_time_.emplace(row.at("total_s").get<double>(), row);
  }
  skipped_.insert(sweep.skipped.begin(), sweep.skipped.end());
  own.erase("rows");
  own.update(shape);
  own["description"] = workload.description;
  fields_["shapes"].push_back(std::move(own));
}

Result ShapeSweeps::result() const {
  Json json = fields_;
  for (const auto& [time, row] : rows_by_time_) json["rows"].push_back(row);
  json["skipped"] = skipped_;
  return {std::move(json)};
}

}  // namespace api
}  // namespace offsim
