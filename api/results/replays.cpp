#include <fmt/format.h>

#include "offsim/api/results.hpp"
#include "offsim/api/results/layer_figures.hpp"
#include "offsim/api/results/outcome.hpp"
#include "offsim/replay/timed_runs.hpp"

namespace offsim {
inline namespace api {
namespace {

// Empty where the back end cannot tell.
std::string interference_note(const Replay& replay) {
  if (!replay.interference) return "";
  const double percent = 100 * *replay.interference;
  if (replay.inconclusive) {
    return fmt::format(
        "The times are INCONCLUSIVE: this computer did not keep its calibrated pace, even in {} more runs. "
        "Interference was up to {:.1f}% of a run, and {:.0f}% is allowed. Repeat the replay when it is "
        "idle.",
        replay.discarded_runs, percent, 100 * kMostInterference);
  }
  std::string text = fmt::format("Interference was at most {:.1f}% of a run", percent);
  if (replay.discarded_runs > 0)
    text += fmt::format("; disturbed runs made again: {}", replay.discarded_runs);
  return text + ".";
}

Json replay_json(const Replay& replay) {
  Json json = outcome_fields(replay.prediction);
  json["measured_s"] = to_seconds(replay.measured);
  json["predicted_s"] = to_seconds(replay.prediction.timing.total);
  json["outputs_match"] = replay.outputs_match;
  json["reference"] = replay.reference;
  json["measured_range_s"] = {to_seconds(replay.fastest), to_seconds(replay.slowest)};
  for (const Nanoseconds sample : replay.samples) json["measured_samples_s"].push_back(to_seconds(sample));
  json["inconclusive"] = replay.inconclusive;
  json["interference_share"] = or_null(replay.interference);
  json["interference_note"] = interference_note(replay);
  json["discarded_runs"] = replay.discarded_runs;
  json["measured_setup_s"] = to_seconds(replay.measured_setup);
  Json& passes = json["passes"] = Json::array();
  pass_rows(replay.prediction.passes, replay.prediction.timing.passes)
      .for_each_row([&](const Json& row, std::size_t repeats) { passes.insert(passes.end(), repeats, row); });
  for (std::size_t pass = 0; pass < replay.passes.size(); ++pass)
    passes[pass]["measured_s"] = to_seconds(replay.passes[pass].measured);
  json["groups"] = Json::array();
  for (const GroupComparison& group : replay.groups) {
    json["groups"].push_back({{"name", group.name},
                              {"predicted_s", to_seconds(group.time.predicted)},
                              {"measured_s", to_seconds(group.time.measured)}});
  }
  return json;
}

}  // namespace

Result result_of(const Workload& workload, const Replayed& replayed, Detail detail) {
  Json json = heading_fields("replay", workload, replayed.model.machine);
  json.update(replay_json(replayed.replay));
  json["backend"] = replayed.backend;
  json["device"] = replayed.device;
  json["scale"] = replayed.scale;
  json["stretch"] = replayed.model.stretch;
  json["backend_notes"] = replayed.model.notes;
  if (detail == Detail::Brief) return {std::move(json)};
  // The host's own prediction rests on a calibration that differs from run to run; this one does not.
  if (replayed.backend == "host") {
    json["target"] = heading_fields("simulate", workload, replayed.target);
    json["target"].update(outcome_fields(summarize(workload, replayed.program, replayed.target)));
  }
  add_layer_figures(json, workload, replayed.target, &replayed.program);
  return {std::move(json)};
}

}  // namespace api
}  // namespace offsim
