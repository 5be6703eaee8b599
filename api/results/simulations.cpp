#include <array>

#include "offsim/api/results.hpp"
#include "offsim/api/results/compiled.hpp"
#include "offsim/api/results/layer_figures.hpp"
#include "offsim/api/results/outcome.hpp"
#include "offsim/schedules/label.hpp"
#include "offsim/schedules/varying/varying.hpp"

namespace offsim {
inline namespace api {
namespace {

// A time or a size.
struct SampledFigure {
  const char* field;
  Nanoseconds SampledRun::*time;
  Bytes SampledRun::*size;
};

constexpr std::array<SampledFigure, 5> kSampledFigures{
    {{"total_s", &SampledRun::total, nullptr},
     {"step_s", &SampledRun::step, nullptr},
     {"h2d_bytes", nullptr, &SampledRun::uploaded},
     {"wasted_prefetch_bytes", nullptr, &SampledRun::wasted},
     {"peak_device_bytes", nullptr, &SampledRun::peak_device}}};

// In nanoseconds or bytes.
double amount_in(const SampledRun& run, const SampledFigure& figure) {
  return figure.time != nullptr ? (run.*figure.time).real() : (run.*figure.size).real();
}

Spread spread_in(const std::vector<SampledRun>& runs, const SampledFigure& figure) {
  std::vector<double> amounts;
  amounts.reserve(runs.size());
  for (const SampledRun& run : runs) amounts.push_back(amount_in(run, figure));
  return spread_of(std::move(amounts));
}

Json amount_json(double amount, const SampledFigure& figure) {
  return figure.time != nullptr ? Json(amount / 1e9) : Json(Bytes::rounded(amount).count());
}

void add_sampling(Json& result, const std::vector<SampledRun>& runs) {
  if (runs.empty()) return;
  Json sampling{{"samples", runs.size()}, {"seed", runs.front().seed}};
  for (const SampledFigure& figure : kSampledFigures) {
    const Spread spread = spread_in(runs, figure);
    sampling[figure.field] = {{"min", amount_json(spread.least, figure)},
                              {"median", amount_json(spread.median, figure)},
                              {"p95", amount_json(spread.p95, figure)},
                              {"max", amount_json(spread.most, figure)}};
  }
  for (const SampledRun& run : runs) {
    Json row{{"seed", run.seed}, {"fits", run.fits}, {"safe", run.safe}};
    for (const SampledFigure& figure : kSampledFigures)
      row[figure.field] = amount_json(amount_in(run, figure), figure);
    sampling["runs"].push_back(std::move(row));
  }
  result["sampling"] = std::move(sampling);
}

}  // namespace

Result result_of(const Workload& workload, const Machine& machine, const Simulation& simulation,
                 Detail detail) {
  const Prediction& prediction = simulation.prediction;
  Json json = heading_fields("simulate", workload, machine);
  json.update(outcome_fields(prediction));
  json["policy"] = prediction.policy;
  json["label"] = label_of(workload, simulation.schedule);
  json["python"] = or_null(simulation.python);
  json["flags"] = or_null(flags_for(workload, simulation.schedule));
  json["why_not_runnable"] = or_null(why_not_runnable(workload, simulation.schedule));
  add_compile_payoff(json, workload, simulation.schedule, machine);
  json["assumptions"] = workload.assumptions;
  json["passes_vary"] = is_decided_at_run_time(workload);
  json["wasted_prefetch_bytes"] = simulation.wasted_uploads.count();
  add_sampling(json, simulation.samples);
  if (detail == Detail::Full) add_layer_figures(json, workload, machine, &simulation.program);
  return {std::move(json), pass_rows(prediction.passes, prediction.timing.passes)};
}

Result result_of(const Workload& workload, const Check& check) {
  Json json = result_json("check");
  json.update({{"workload", workload.name},
               {"schedule", check.program.schedule},
               {"safe", check.hazards.empty()},
               {"looked_ahead", check.program.looked_ahead},
               {"notes", check.program.notes},
               {"hazards", hazard_rows(check.hazards)}});
  for (const Stage& stage : workload.stages)
    json["stages"].push_back({{"name", stage.name}, {"passes", stage.passes.size()}});
  return {std::move(json), pass_rows(check.passes, {})};
}

}  // namespace api
}  // namespace offsim
