#include "offsim/api/reconstruct.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "offsim/api/runs.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/analysis/diagnosis.hpp"
#include "offsim/profiler/analysis/fit_machine.hpp"
#include "offsim/profiler/complete.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/schedules/options.hpp"

namespace offsim {
inline namespace api {
namespace {

recorded::UnknownWaits read_unknown_waits(const Schedule& schedule) {
  const std::vector<OptionSpec> specs{switch_option("infer_waits", false, "")};
  return Options(recorded::kAsRecorded, specs, schedule.parts().front().settings).flag("infer_waits")
             ? recorded::UnknownWaits::InferFromStarts
             : recorded::UnknownWaits::GuessFromCalls;
}

// The highest sample of the run's counters whose name ends so; 0 where it has none.
Bytes peak_level(const Timeline& run, std::string_view ending) {
  Bytes peak;
  for (const recorded::Level& level : run.levels) {
    if (run.names[level.name].ends_with(ending)) peak = std::max(peak, level.bytes);
  }
  return peak;
}

// Its total is from the first GPU start to the last GPU end, as a trace's span is.
Prediction time_reconstruction(const Timeline& run, const recorded::Reconstruction& rebuilt,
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

// The engine has one GPU, on which another GPU's kernel would seem to hide a copy.
void tell_gpus_apart(const Timeline& run, const std::vector<std::int64_t>& devices, Reconstructed& result) {
  for (const recorded::StreamId stream : result.timeline.streams.ids())
    result.timeline.streams[stream].device = devices.at(stream.index);
  result.timeline.gpus = run.gpus;
  const Timeline ordered = recorded::completed(result.timeline);
  const recorded::Overlap overlap = recorded::overlap_of(recorded::Activity(ordered));
  result.prediction.timing.copy_time = overlap.copy_time;
  result.prediction.timing.hidden_copy_time = overlap.hidden_copy_time;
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

}  // namespace

bool is_as_recorded(const Schedule& schedule) {
  const std::vector<SchedulePart> parts = schedule.parts();
  return parts.size() == 1 && same_name(parts.front().policy, recorded::kAsRecorded) &&
         schedule.own_policy() == nullptr;
}

Reconstructed reconstruct(const std::string& path, const Schedule& schedule, const recorded::WhatIf& what_if,
                          bool wants_timeline, Context& context) {
  const Watching watching(context.watch);
  if (std::error_code absent; !std::filesystem::exists(path, absent) ||
                              (path.ends_with(".csv") && !recorded::is_run_or_trace(path))) {
    throw InputError(
        fmt::format("{}: no run file or trace of that name, which as-recorded needs; offsim import and "
                    "offsim record write run files",
                    path));
  }
  const recorded::UnknownWaits unknown_waits = read_unknown_waits(schedule);
  const Timeline run = read_run_with_gpu_work(path, context);
  const recorded::Activity activity(run);
  const recorded::Dependencies dependencies = recorded::find_dependencies(activity, unknown_waits);
  recorded::Reconstruction rebuilt = recorded::reconstruct(activity, dependencies, what_if);
  rebuilt.workload.name = std::filesystem::path(path).filename().string();
  if (unknown_waits == recorded::UnknownWaits::InferFromStarts)
    rebuilt.program.schedule += ":infer_waits=true";

  Reconstructed result{.source = run.source, .gpu = recorded::gpu_name(run), .what_if = what_if};
  const bool has_several_gpus = std::ranges::min(rebuilt.devices) != std::ranges::max(rebuilt.devices);
  result.prediction =
      time_reconstruction(run, rebuilt, wants_timeline || has_several_gpus ? &result.timeline : nullptr);
  if (has_several_gpus) tell_gpus_apart(run, rebuilt.devices, result);
  widen_for_unnamed_waits(activity, dependencies, unknown_waits, what_if, result.prediction);
  result.timeline.source = "reconstructed from " + rebuilt.workload.name;
  result.fidelity = fidelity_of(activity, dependencies.unknowns, result.prediction.timing.total);
  result.workload = std::move(rebuilt.workload);
  context.note_all(result.prediction.notes);
  return result;
}

}  // namespace api
}  // namespace offsim
