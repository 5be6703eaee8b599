#include "offsim/api/results/compiled.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "offsim/sim/compile_payoff.hpp"
#include "offsim/workloads/compile/compilation.hpp"

namespace offsim {
namespace {

std::string_view compile_mode_name(const CompileSettings& settings) {
  return settings.mode == CompileMode::Full ? "full" : "regional";
}

std::string_view warm_up_cause(const WarmUp& warm_up) {
  constexpr std::array<std::string_view, 3> kCauses{"new code", "new shape", "order-tracing hooks removed"};
  return kCauses.at(static_cast<std::size_t>(warm_up.cause));
}

std::string_view given_or_estimated(bool given) { return given ? "given" : "estimated"; }

std::string_view compile_event_name(CompileEventKind kind) {
  return kCompileEventNames.at(static_cast<std::size_t>(kind));
}

std::int64_t count_compile_events(const CompileObservations& observed, CompileEventKind kind) {
  std::int64_t count = 0;
  for (const CompileEvent& event : observed.events) count += event.kind == kind ? event.count : 0;
  return count;
}

Nanoseconds observed_compile_time(const CompileObservations& observed) {
  Nanoseconds time;
  for (const CompileEvent& event : observed.events) time += event.time;
  return time;
}

}  // namespace

void add_compile_payoff(Json& result, const Workload& workload, const Schedule& schedule,
                        const Machine& machine) {
  if (!is_compiled(workload)) return;
  const CompileSettings& settings = workload.compilation->settings;
  const CompilePayoff payoff = compile_payoff(workload, schedule, machine);
  const CompileActivity& activity = payoff.activity;
  Json warm_ups = Json::array();
  for (const WarmUp& warm_up : activity.warm_ups) {
    warm_ups.push_back({{"stage", workload.stages[warm_up.stage].name},
                        {"pass", warm_up.pass + 1},
                        {"time_s", to_seconds(warm_up.time)},
                        {"cause", warm_up_cause(warm_up)}});
  }
  const auto recompiles = std::ranges::count_if(
      activity.warm_ups, [](const WarmUp& warm_up) { return warm_up.cause != WarmUp::Cause::NewCode; });
  result["compilation"] = {{"mode", compile_mode_name(settings)},
                           {"warm", settings.warm},
                           {"compile_s", to_seconds(payoff.compile_time)},
                           {"compile_time_basis", given_or_estimated(settings.compile_time.has_value())},
                           {"eager_step_s", to_seconds(payoff.eager_step)},
                           {"compiled_step_s", to_seconds(payoff.compiled_step)},
                           {"speed_basis", given_or_estimated(settings.compiled_step.has_value())},
                           {"pays_after_steps", payoff.pays_after ? Json(*payoff.pays_after) : Json()},
                           {"graphs", activity.graphs},
                           {"graph_breaks", activity.hook_breaks + activity.sync_breaks},
                           {"hook_breaks", activity.hook_breaks},
                           {"recompiles", recompiles},
                           {"warm_ups", warm_ups}};
}

void add_observed_compilation(Json& result, const Workload& workload) {
  const auto observed = observed_compilation(workload);
  if (!observed) return;
  Json json{{"passes", observed->passes}, {"compile_s", to_seconds(observed_compile_time(*observed))}};
  for (std::size_t kind = 0; kind < kCompileEventNames.size(); ++kind) {
    json[fmt::format("{}s", kCompileEventNames.at(kind))] =
        count_compile_events(*observed, static_cast<CompileEventKind>(kind));
  }
  json["events"] = Json::array();
  for (const CompileEvent& event : observed->events) {
    json["events"].push_back({{"kind", compile_event_name(event.kind)},
                              {"component", event.component.empty() ? Json() : Json(event.component)},
                              {"layer", event.layer ? Json(*event.layer) : Json()},
                              {"place", event.place},
                              {"reason", event.reason},
                              {"count", event.count},
                              {"time_s", to_seconds(event.time)}});
  }
  result["compilation"] = std::move(json);
}

}  // namespace offsim
