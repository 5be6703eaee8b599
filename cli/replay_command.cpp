#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "inputs.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/layer_figures.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/notebooks_export/text_table.hpp"
#include "offsim/replay/backends.hpp"
#include "offsim/replay/calibration/calibrate.hpp"
#include "offsim/replay/replay.hpp"
#include "offsim/replay/scale.hpp"
#include "offsim/replay/timed_runs.hpp"
#include "offsim/schedules/memory_limit.hpp"
#include "offsim/schedules/schedule.hpp"
#include "report_output.hpp"
#include "timeline_output.hpp"

namespace offsim::cli {
namespace {

constexpr std::size_t kPassRows = 32;
constexpr std::size_t kGroupRows = 5;
constexpr int kDefaultRepeats = 5;  // with three a side, no rank test in `compare` could reach a verdict
constexpr std::int64_t kMostRepeats = 1000;

double read_scale(const Arguments& arguments, const Backend& backend, const Workload& workload,
                  const Machine& machine) {
  if (const auto text = arguments.get("--scale")) return parse_number(*text, "--scale");
  if (backend.name() != "host") return 1;
  const double scale = host_scale(workload, machine);
  print_note(fmt::format("no --scale given; using {}, which fits this computer", scale));
  return scale;
}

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

std::string replay_text(const Replay& replay, int repeats) {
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
  if (repeats > 1) {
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

ExitStatus run_replay(const Arguments& arguments) {
  const TimelineOutput output(arguments);
  const ReportOutput reports(arguments);
  ReplayOptions options{.repeats = kDefaultRepeats, .trace = output.is_wanted() || reports.is_wanted()};
  if (const auto text = arguments.get("--repeats")) {
    options.repeats = static_cast<int>(parse_count(*text, "--repeats", 1, kMostRepeats));
  }
  const Workload workload = read_workload(arguments);
  const std::string schedule = arguments.get(kScheduleOption).value_or("prefetch");
  lower(workload, schedule);  // refuses a mistake before a minute of calibration
  const std::unique_ptr<Backend> backend = open_backend(arguments.get("--backend").value_or("host"));
  const auto calibrated = [&] {
    const Calibration calibration = calibrate(*backend);
    for (const std::string& note : calibration.notes) print_note(note);
    return calibration.machine;
  };
  const Machine machine = backend->name() == "cuda" ? read_machine(arguments, workload, calibrated)
                                                    : read_machine(arguments, workload);
  const Program program = lower(workload, with_memory_limit(schedule, machine));
  const double scale = read_scale(arguments, *backend, workload, machine);

  Replayer replayer(*backend, workload, machine, scale);
  const Replay replay = replayer.replay(program, options);
  output.write(replay.timeline);

  const BackendModel& model = replayer.model();
  for (const std::string& note : replay.prediction.notes) print_note(note);
  if (replay.details_disturbed && !replay.inconclusive)
    print_note(
        "the run that timed each block was disturbed, so only the passes and the total can be believed");
  Json json = result_json("replay", workload, model.machine);
  json.update(replay_json(replay));
  json["backend"] = backend->name();
  json["device"] = backend->device();
  json["scale"] = scale;
  json["stretch"] = model.stretch;
  reports.write(json, replay.timeline);
  if (arguments.wants_json()) {
    for (const std::string& note : model.notes) print_note(note);
    if (replay.inconclusive) print_note(std::string(trim(interference_text(replay))));
    // The host's own prediction rests on a calibration that differs from run to run; this one does not.
    if (backend->name() == "host") {
      json["target"] = result_json("simulate", workload, machine);
      json["target"].update(summary_json(simulate(workload, program, machine)));
    }
    add_layer_figures(json, workload, machine, &program);
    print_json(json);
  } else {
    std::string heading = fmt::format("{} at scale {}, replayed on {}\n{}\n", workload.name, scale,
                                      backend->device(), program.schedule);
    for (const std::string& note : model.notes) heading += note + "\n";
    print(heading + "\n" + replay_text(replay, options.repeats));
  }
  return replay.outputs_match ? kAnswered : kCheckFailed;
}

}  // namespace

Command replay_command() {
  return {"replay", "Run one schedule with real copies and kernels, beside its prediction",
          with_workload_and_machine_options(
              {schedule_option(Arity::Optional),
               {"--backend", "host (default) or cuda", Arity::Optional, "NAME"},
               {"--scale", "Shrink every tensor to this fraction (default on the host: one that fits)",
                Arity::Optional, "F"},
               {"--repeats", "Timed runs, of which the median counts (default: 5)", Arity::Optional, "N"},
               trace_option(),
               report_option(),
               run_file_option()}),
          run_replay};
}

}  // namespace offsim::cli
