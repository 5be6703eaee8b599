#include "offsim/api/render/simulation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/compile_report.hpp"
#include "offsim/notebooks_export/layer_figures.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/notebooks_export/text_table.hpp"
#include "offsim/schedules/varying.hpp"
#include "offsim/sim/sampling.hpp"

namespace offsim {
inline namespace api {
namespace {

// A time or a size.
struct SampledFigure {
  const char* field;
  const char* label;
  Nanoseconds SampledRun::*time;
  Bytes SampledRun::*size;
};

constexpr std::array<SampledFigure, 5> kSampledFigures{
    {{"total_s", "total", &SampledRun::total, nullptr},
     {"step_s", "step", &SampledRun::step, nullptr},
     {"h2d_bytes", "uploaded", nullptr, &SampledRun::uploaded},
     {"wasted_prefetch_bytes", "never read", nullptr, &SampledRun::wasted},
     {"peak_device_bytes", "device peak", nullptr, &SampledRun::peak_device}}};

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

// As "  3 of them are unsafe, such as --seed 7".
std::string failing_runs_text(const std::vector<SampledRun>& runs, bool SampledRun::*passes,
                              std::string_view fault) {
  const auto first = std::ranges::find(runs, false, passes);
  if (first == runs.end()) return "";
  return fmt::format("  {} of them {}, such as --seed {}\n", std::ranges::count(runs, false, passes), fault,
                     first->seed);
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

std::string varying_passes_text(const Workload& workload, const Simulation& simulation) {
  std::string text;
  const Bytes wasted = simulation.wasted_uploads;
  const Bytes uploaded = simulation.prediction.counts.h2d_bytes;
  constexpr double kShareWorthSaying = 0.01;
  if (uploaded > Bytes(0) &&
      (is_decided_at_run_time(workload) || wasted.real() >= kShareWorthSaying * uploaded.real())) {
    text += fmt::format("\nWasted prefetch: {} of the {} uploaded is never read\n", format_bytes(wasted),
                        format_bytes(uploaded));
  }
  const std::vector<SampledRun>& runs = simulation.samples;
  if (runs.size() < 2) return text;
  std::vector<TextRow> rows{{"", "least", "median", "95th percentile", "most"}};
  for (const SampledFigure& figure : kSampledFigures) {
    const Spread spread = spread_in(runs, figure);
    TextRow& row = rows.emplace_back(TextRow{std::string("  ") + figure.label});
    for (const double amount : {spread.least, spread.median, spread.p95, spread.most}) {
      row.push_back(figure.time != nullptr ? format_duration(Nanoseconds::rounded(amount))
                                           : format_bytes(Bytes::rounded(amount)));
    }
  }
  return text +
         fmt::format("\nOver {} drawn runs, of which the one above is the first (seeds {} to {})\n",
                     runs.size(), runs.front().seed, runs.back().seed) +
         format_table(rows, "lrrrr") + failing_runs_text(runs, &SampledRun::fits, "do not fit") +
         failing_runs_text(runs, &SampledRun::safe, "are unsafe");
}

}  // namespace

std::string simulation_json(const Workload& workload, const Machine& machine, const Simulation& simulation) {
  const Prediction& prediction = simulation.prediction;
  Json json = result_json("simulate", workload, machine);
  json.update(summary_json(prediction));
  json["policy"] = prediction.policy;
  json["python"] = simulation.python ? Json(*simulation.python) : Json();
  add_compile_payoff(json, workload, simulation.schedule, machine);
  json["assumptions"] = workload.assumptions;
  json["wasted_prefetch_bytes"] = simulation.wasted_uploads.count();
  add_sampling(json, simulation.samples);
  add_layer_figures(json, workload, machine, &simulation.program);
  return dump_with_passes(json, prediction.passes, prediction.timing.passes);
}

std::string simulation_text(const Workload& workload, const Machine& machine, const Simulation& simulation) {
  return heading_text(workload, machine) + "\n" + prediction_text(simulation.prediction, machine) +
         compile_payoff_text(workload, simulation.schedule, machine) +
         varying_passes_text(workload, simulation);
}

std::string check_json(const Workload& workload, const Check& check) {
  Json json = result_json("check");
  json.update({{"workload", workload.name},
               {"schedule", check.program.schedule},
               {"safe", check.hazards.empty()},
               {"looked_ahead", check.program.looked_ahead},
               {"notes", check.program.notes},
               {"hazards", hazards_json(check.hazards)}});
  return dump_with_passes(json, check.passes, {});
}

std::string check_text(const Workload& workload, const Check& check) {
  return fmt::format("{} with {}\n\n{}\n{}", printable(workload.name), printable(check.program.schedule),
                     counts_text(workload, check.passes), hazards_text(check.hazards));
}

std::string planning_json(const Workload& workload, const Planning& planning) {
  const PlanOutcome& outcome = planning.report.outcome;
  Json json = plan_json(planning.report, workload, planning.machine);
  if (!outcome.plan) return dump_json(json) + "\n";
  add_layer_figures(json, workload, planning.machine, &planning.program);
  return dump_with_passes(json, outcome.prediction.passes, outcome.prediction.timing.passes);
}

}  // namespace api
}  // namespace offsim
