#include "offsim/api/render/replays.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/layer_figures.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/notebooks_export/text_table.hpp"
#include "offsim/replay/timed_runs.hpp"

namespace offsim {
inline namespace api {
namespace {

constexpr std::size_t kPassRows = 32;
constexpr std::size_t kGroupRows = 5;

Json replay_json(const Replay& replay) {
  Json json = prediction_json(replay.prediction);
  json["measured_s"] = to_seconds(replay.measured);
  json["predicted_s"] = to_seconds(replay.prediction.timing.total);
  json["outputs_match"] = replay.outputs_match;
  json["reference"] = replay.reference;
  json["measured_range_s"] = {to_seconds(replay.fastest), to_seconds(replay.slowest)};
  for (const Nanoseconds sample : replay.samples) json["measured_samples_s"].push_back(to_seconds(sample));
  json["inconclusive"] = replay.inconclusive;
  json["interference_share"] = replay.interference ? Json(*replay.interference) : Json();
  json["discarded_runs"] = replay.discarded_runs;
  json["measured_setup_s"] = to_seconds(replay.measured_setup);
  for (std::size_t pass = 0; pass < replay.passes.size(); ++pass) {
    json["passes"][pass]["measured_s"] = to_seconds(replay.passes[pass].measured);
  }
  json["groups"] = Json::array();
  for (const GroupComparison& group : replay.groups) {
    json["groups"].push_back({{"name", group.name},
                              {"predicted_s", to_seconds(group.time.predicted)},
                              {"measured_s", to_seconds(group.time.measured)}});
  }
  return json;
}

TextRow row_of(const std::string& name, const Comparison& time) {
  return {name, format_duration(time.predicted), format_duration(time.measured),
          fmt::format("{:+.1f}%", 100 * relative_error(time))};
}

// Empty where the back end cannot tell.
std::string interference_text(const Replay& replay) {
  if (!replay.interference) return "";
  const double percent = 100 * *replay.interference;
  if (replay.inconclusive) {
    return fmt::format(
        "The times are INCONCLUSIVE: this computer did not keep its calibrated pace, even in {} more runs. "
        "Interference was up to {:.1f}% of a run, and {:.0f}% is allowed. Repeat the replay when it is "
        "idle.\n",
        replay.discarded_runs, percent, 100 * kMostInterference);
  }
  std::string text = fmt::format("Interference was at most {:.1f}% of a run", percent);
  if (replay.discarded_runs > 0)
    text += fmt::format("; disturbed runs made again: {}", replay.discarded_runs);
  return text + ".\n";
}

std::string replay_text(const Replay& replay) {
  std::vector<TextRow> passes{{"pass", "predicted", "measured", "error"}};
  Comparison rest;
  for (std::size_t pass = 0; pass < replay.passes.size(); ++pass) {
    if (pass < kPassRows) {
      passes.push_back(row_of(std::to_string(pass + 1), replay.passes[pass]));
    } else {
      rest.predicted += replay.passes[pass].predicted;
      rest.measured += replay.passes[pass].measured;
    }
  }
  if (replay.passes.size() > kPassRows) passes.push_back(row_of("the rest", rest));
  passes.push_back(row_of("total", {replay.prediction.timing.total, replay.measured}));
  std::string text = format_table(passes, "lrrr");
  if (const std::size_t repeats = replay.samples.size(); repeats > 1) {
    text += fmt::format("The median of {} runs, which took {} to {}.\n", repeats,
                        format_duration(replay.fastest), format_duration(replay.slowest));
  }
  text += interference_text(replay);

  std::vector<TextRow> groups{{"largest differences", "predicted", "measured", "error"}};
  for (std::size_t group = 0; group < std::min(kGroupRows, replay.groups.size()); ++group) {
    groups.push_back(row_of(replay.groups[group].name, replay.groups[group].time));
  }
  if (groups.size() > 1) text += "\n" + format_table(groups, "lrrr");

  text += fmt::format(replay.outputs_match ? fmt::runtime("\nThe output matches that of {} bit for bit.\n")
                                           : fmt::runtime("\nThe output DIFFERS from that of {}.\n"),
                      replay.reference);
  if (replay.prediction.hazards.empty()) return text;
  if (replay.outputs_match) text += "The schedule is unsafe all the same; this timing did not expose it.\n";
  return text + hazards_text(replay.prediction.hazards);
}

}  // namespace

Json replayed_json(const Workload& workload, const Replayed& replayed) {
  Json json = result_json("replay", workload, replayed.model.machine);
  json.update(replay_json(replayed.replay));
  json["backend"] = replayed.backend;
  json["device"] = replayed.device;
  json["scale"] = replayed.scale;
  json["stretch"] = replayed.model.stretch;
  // The host's own prediction rests on a calibration that differs from run to run; this one does not.
  if (replayed.backend == "host") {
    json["target"] = result_json("simulate", workload, replayed.target);
    json["target"].update(summary_json(summarize(workload, replayed.program, replayed.target)));
  }
  add_layer_figures(json, workload, replayed.target, &replayed.program);
  return json;
}

std::string replayed_text(const Workload& workload, const Replayed& replayed) {
  std::string heading = fmt::format("{} at scale {}, replayed on {}\n{}\n", printable(workload.name),
                                    replayed.scale, replayed.device, printable(replayed.program.schedule));
  for (const std::string& note : replayed.model.notes) heading += note + "\n";
  return heading + "\n" + replay_text(replayed.replay);
}

std::vector<std::string> notes_beside_json(const Replayed& replayed) {
  std::vector<std::string> notes = replayed.model.notes;
  if (replayed.replay.inconclusive) notes.emplace_back(trim(interference_text(replayed.replay)));
  return notes;
}

}  // namespace api
}  // namespace offsim
