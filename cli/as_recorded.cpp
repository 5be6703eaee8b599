#include "as_recorded.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "inputs.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/notebooks_export/text_table.hpp"
#include "offsim/profiler/analysis/as_recorded.hpp"
#include "offsim/profiler/analysis/fit_machine.hpp"
#include "report_output.hpp"
#include "run_inputs.hpp"
#include "run_summary.hpp"
#include "timeline_output.hpp"

namespace offsim::cli {
namespace {

constexpr std::string_view kInferOption = "infer_waits";
constexpr char kReconstructionBasis[] =
    "A reconstruction from the run's own durations, host gaps and dependencies, not a prediction.";

recorded::UnknownWaits read_unknown_waits(std::string_view schedule) {
  bool infers = false;
  const std::size_t colon = schedule.find(':');
  for (const std::string& setting :
       split(colon == std::string_view::npos ? "" : schedule.substr(colon + 1), ',')) {
    if (setting.empty()) continue;
    const std::size_t equals = setting.find('=');
    const std::string key = lowercase(trim(setting.substr(0, equals)));
    if (key != kInferOption) throw unknown_name("option of as-recorded", key, {std::string(kInferOption)});
    infers = equals == std::string::npos || parse_switch(trim(setting.substr(equals + 1)), kInferOption);
  }
  return infers ? recorded::UnknownWaits::InferFromStarts : recorded::UnknownWaits::GuessFromCalls;
}

recorded::WhatIf read_what_if(const Arguments& arguments) {
  refuse_workload_options(arguments, "as-recorded");
  if (arguments.has("--resident-time")) {
    throw InputError(
        "--resident-time does not apply to as-recorded; --compute-scale changes its kernel times");
  }
  const Machine machine = read_machine(arguments, {}, [] { return preset("ideal"); });
  const bool is_ideal = arguments.has("--gpu") && machine.name == "ideal";
  for (const char* option :
       {"--gpu", "--machine", "--host", "--memory", "--ram", "--pinned", "--page-cache"}) {
    if (!arguments.has(option) || (is_ideal && option == std::string_view("--gpu"))) continue;
    print_note(fmt::format("{} changes nothing in as-recorded; its what-ifs are --link and --compute-scale",
                           option));
  }
  const auto scale = arguments.get("--compute-scale");
  return {
      .compute_scale = scale ? parse_number(*scale, "--compute-scale") : 1,
      .link_rate = arguments.has("--link") ? std::optional(machine.pinned_upload_rate.value) : std::nullopt,
      .link_sets_pageable_rate = is_ideal};
}

// The highest sample of the run's counters whose name ends so; 0 where it has none.
Bytes peak_level(const recorded::Run& run, std::string_view ending) {
  Bytes peak;
  for (const recorded::Level& level : run.levels) {
    if (run.names[level.name].ends_with(ending)) peak = std::max(peak, level.bytes);
  }
  return peak;
}

// Its total is from the first GPU start to the last GPU end, as a trace's span is.
Prediction time_reconstruction(const recorded::Run& run, const recorded::Reconstruction& rebuilt,
                               Timeline* timeline) {
  Timing timing = run_engine(rebuilt.workload, rebuilt.program, preset("ideal"), timeline);
  const Nanoseconds span = timing.last_device_end - timing.first_device_start;
  timing.split.host_overhead -= timing.total - span;
  timing.total = span;
  timing.passes = {span};
  timing.peak_device = peak_level(run, "memory held");
  timing.peak_allocated = peak_level(run, "memory allocated");
  return {.schedule = rebuilt.program.schedule,
          .notes = rebuilt.program.notes,
          .timing = timing,
          .low = span,
          .high = span,
          .step = span,
          .stages = {{"run", span, timing.peak_device, timing.peak_allocated}},
          .passes = {rebuilt.counts},
          .counts = rebuilt.counts,
          .calls = {span}};
}

// Where waits between streams name no event, the total is open. The range takes in their other reading, and
// the time by which the rebuilt run misses the recorded one when nothing is changed.
void widen_for_unnamed_waits(const recorded::Activity& activity, const recorded::Dependencies& dependencies,
                             recorded::UnknownWaits reading, const recorded::WhatIf& what_if,
                             Prediction& prediction) {
  if (dependencies.unknowns.stream_waits == 0 && !dependencies.unknowns.omits_stream_waits) return;
  using enum recorded::UnknownWaits;
  const auto total_of = [&](const recorded::Dependencies& waits, const recorded::WhatIf& changes) {
    return time_reconstruction(activity.run(), recorded::reconstruct(activity, waits, changes), nullptr)
        .timing.total;
  };
  const Nanoseconds total = prediction.timing.total;
  const Nanoseconds other = total_of(
      recorded::find_dependencies(activity, reading == GuessFromCalls ? InferFromStarts : GuessFromCalls),
      what_if);
  const Nanoseconds corrected = std::max(Nanoseconds(), total + activity.span() - total_of(dependencies, {}));
  prediction.low = std::min({total, other, corrected});
  prediction.high = std::max({total, other, corrected});
}

struct Fidelity {
  Nanoseconds recorded;
  double change = 0;  // of the span, as a share of the recorded one
  std::int64_t operations = 0;
  double fixed_share = 0, fixed_time_share = 0;
  recorded::Unknowns unknowns;
};

Fidelity fidelity_of(const recorded::Activity& activity, const recorded::Unknowns& unknowns,
                     Nanoseconds total) {
  Nanoseconds work;
  for (const recorded::Operation& operation : activity.operations()) work += operation.duration();
  const auto operations = static_cast<std::int64_t>(activity.operations().size());
  return {activity.span(),
          (total - activity.span()).real() / std::max(1.0, activity.span().real()),
          operations,
          static_cast<double>(unknowns.fixed) / static_cast<double>(operations),
          unknowns.fixed_time.real() / std::max(1.0, work.real()),
          unknowns};
}

Json fidelity_json(const Fidelity& fidelity) {
  const recorded::Unknowns& unknowns = fidelity.unknowns;
  return {{"recorded_s", to_seconds(fidelity.recorded)},
          {"change", fidelity.change},
          {"operations", fidelity.operations},
          {"operations_without_call", unknowns.without_call},
          {"pinned_operations", unknowns.fixed},
          {"pinned_share", fidelity.fixed_share},
          {"pinned_time_share", fidelity.fixed_time_share},
          {"unnamed_stream_waits", unknowns.stream_waits},
          {"guessed_stream_waits", unknowns.guessed_stream_waits},
          {"inferred_stream_waits", unknowns.inferred_stream_waits},
          {"matched_host_waits", unknowns.matched_host_waits},
          {"polled_host_waits", unknowns.polled_host_waits},
          {"unexplained_wait_s", to_seconds(unknowns.unexplained_waiting)}};
}

std::string reconstruction_text(const Prediction& prediction, const Fidelity& fidelity,
                                const recorded::WhatIf& what_if) {
  std::vector<std::string> changes;
  if (what_if.link_rate) changes.push_back(fmt::format("a {:.3g} GB/s link", *what_if.link_rate / 1e9));
  if (what_if.compute_scale != 1)
    changes.push_back(fmt::format("kernel times x {:g}", what_if.compute_scale));
  const std::string low = format_duration(prediction.low), high = format_duration(prediction.high);
  const std::string range = low == high ? "" : fmt::format(" ({} to {})", low, high);
  const TimeSplit& parts = prediction.timing.split;
  const auto part = [&](const char* name, Nanoseconds time) {
    return TextRow{name, format_duration(time),
                   fmt::format("{:.0f}%", 100 * time.real() / std::max(1.0, prediction.timing.total.real()))};
  };
  return format_table(
             {{"schedule", prediction.schedule + (changes.empty() ? "" : ", with " + join(changes, " and "))},
              {"total", format_duration(prediction.timing.total) + range +
                            " from the first GPU start to the last end"},
              {"recorded", fmt::format("{}; the total differs by {:+.2f}%",
                                       format_duration(fidelity.recorded), 100 * fidelity.change)},
              {"fixed in time",
               fmt::format("{} of {} operations, with {:.0f}% of the GPU time", fidelity.unknowns.fixed,
                           fidelity.operations, 100 * fidelity.fixed_time_share)},
              {"copy time hidden", hidden_text(prediction.timing)}},
             "ll") +
         "\n" +
         format_table({{"time spent on", "time", "share"},
                       part("compute", parts.compute),
                       part("exposed upload", parts.exposed_upload),
                       part("copy-back", parts.copy_back),
                       part("host overhead", parts.host_overhead)},
                      "lrr");
}

}  // namespace

bool is_as_recorded(std::string_view schedule) {
  std::string name = lowercase(trim(schedule.substr(0, schedule.find(':'))));
  std::ranges::replace(name, '_', '-');
  return name == recorded::kAsRecorded;
}

ExitStatus simulate_as_recorded(const Arguments& arguments) {
  const std::string path = *arguments.get("workload");
  if (std::error_code absent;
      !std::filesystem::exists(path, absent) || (path.ends_with(".csv") && !names_run(arguments))) {
    throw InputError(
        fmt::format("{}: no run file or trace of that name, which as-recorded needs; offsim import and "
                    "offsim record write run files",
                    path));
  }
  const TimelineOutput output(arguments);
  const ReportOutput reports(arguments);
  const recorded::UnknownWaits unknown_waits = read_unknown_waits(*arguments.get(kScheduleOption));
  const recorded::WhatIf what_if = read_what_if(arguments);

  const recorded::Run run = read_run_input(path);
  const recorded::Activity activity(run);
  const recorded::Dependencies dependencies = recorded::find_dependencies(activity, unknown_waits);
  recorded::Reconstruction rebuilt = recorded::reconstruct(activity, dependencies, what_if);
  rebuilt.workload.name = std::filesystem::path(path).filename().string();
  if (unknown_waits == recorded::UnknownWaits::InferFromStarts)
    rebuilt.program.schedule += ":infer_waits=true";

  Timeline timeline;
  Prediction prediction =
      time_reconstruction(run, rebuilt, output.is_wanted() || reports.is_wanted() ? &timeline : nullptr);
  widen_for_unnamed_waits(activity, dependencies, unknown_waits, what_if, prediction);
  timeline.source = "reconstructed from " + rebuilt.workload.name;
  output.write(timeline);
  for (const std::string& note : prediction.notes) print_note(note);
  const Fidelity fidelity = fidelity_of(activity, dependencies.unknowns, prediction.timing.total);
  Json json;
  if (arguments.wants_json() || reports.is_wanted()) {
    json = result_json("simulate", rebuilt.workload, {.name = recorded::gpu_name(run)});
    json["machine"]["link_bytes_per_s"] = what_if.link_rate ? Json(*what_if.link_rate) : Json();
    json["machine"]["compute_scale"] = what_if.compute_scale;
    json["machine"].erase("figures");
    json["basis"] = kReconstructionBasis;
    json.update(prediction_json(prediction));
    json["python"] = nullptr;
    json["reconstruction"] = fidelity_json(fidelity);
  }
  reports.write(json, timeline);
  if (arguments.wants_json()) {
    print_json(json);
  } else {
    print(fmt::format("{}, {}\n{}\n\n{}", path, printable(run.source), kReconstructionBasis,
                      reconstruction_text(prediction, fidelity, what_if)));
  }
  return kAnswered;
}

}  // namespace offsim::cli
