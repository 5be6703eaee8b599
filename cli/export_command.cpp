#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "command.hpp"
#include "export_report.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/profiler/run_timeline.hpp"
#include "offsim/sim/stalls.hpp"
#include "report_output.hpp"
#include "run_summary.hpp"
#include "timeline_output.hpp"

namespace offsim::cli {
namespace {

constexpr char kExportOption[] = "-o,--output";

// One GPU's kernels must not hide another's stalls.
void add_stalls_of_each_gpu(Timeline& timeline) {
  const auto gpu_of = [](const Track& track) {
    return track.kind == TrackKind::Stream && track.origin ? std::optional(track.origin->device)
                                                           : std::nullopt;
  };
  std::set<std::int64_t> gpus;
  for (const Track& track : timeline.tracks) {
    if (const auto gpu = gpu_of(track)) gpus.insert(*gpu);
  }
  if (gpus.size() == 1) return add_stalls(timeline);
  const auto recorded_spans = std::ssize(timeline.spans);
  for (const std::int64_t gpu : gpus) {
    Timeline part{.tracks = timeline.tracks};
    std::copy_if(timeline.spans.begin(), timeline.spans.begin() + recorded_spans,
                 std::back_inserter(part.spans),
                 [&](const Span& span) { return gpu_of(timeline.tracks[span.track]).value_or(gpu) == gpu; });
    const auto first_stall = std::ssize(part.spans);
    add_stalls(part);
    timeline.tracks.add({TrackKind::Engine, fmt::format("GPU {} stalls", gpu)});
    timeline.spans.insert(timeline.spans.end(), part.spans.begin() + first_stall, part.spans.end());
  }
}

Timeline export_run(const std::string& path, const std::string& output) {
  recorded::Run recording = recorded::load_run(path);
  if (!recording.is_complete()) print_note(path + " is an incomplete recording");
  Timeline timeline = recorded::to_timeline(recording);
  if (std::ranges::count(timeline.spans, SpanKind::Stall, &Span::kind) == 0) add_stalls_of_each_gpu(timeline);
  if (is_report_path(output)) {
    export_run_report(path, std::move(recording), timeline, output);
  } else {
    export_timeline(output, timeline);
  }
  return timeline;
}

ExitStatus run_export(const Arguments& arguments) {
  const std::string input = *arguments.get("run");
  const std::string output = *arguments.get(kExportOption);
  if (!is_report_path(output)) check_export_path(output);
  const bool is_result = export_result_report(input, output);
  const Timeline timeline = is_result ? Timeline() : export_run(input, output);
  if (arguments.wants_json()) {
    Json json = result_json("export");
    json["output"] = output;
    json["tracks"] = timeline.tracks.size();
    json["spans"] = timeline.spans.size();
    print_json(json);
  } else if (is_result) {
    print(fmt::format("{}: from the result {}\n", output, input));
  } else {
    print(fmt::format("{}: {} spans on {} tracks\n", output, timeline.spans.size(), timeline.tracks.size()));
  }
  return kAnswered;
}

}  // namespace

Command export_command() {
  return {
      "export",
      "Write a run for a viewer, or a run or a result as a report",
      {{"run", "A run file from record, import, simulate or replay, a trace, or a --json result",
        Arity::Required, "FILE", FileUse::Input},
       {kExportOption, "The file to write: " + export_endings(), Arity::Required, "FILE", FileUse::Export}},
      run_export};
}

}  // namespace offsim::cli
