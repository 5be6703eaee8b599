#include "offsim/profiler/analysis/dependencies.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "offsim/profiler/analysis/host_steps.hpp"
#include "offsim/profiler/analysis/host_waits.hpp"
#include "offsim/profiler/analysis/recorded_starts.hpp"

namespace offsim::recorded {
namespace {

// A guess is refuted if it makes awaited work this much later than the host saw, as a share of the run.
constexpr double kRefutingLateness = 0.005;
// A less likely guess must leave at most this share of a likelier one's misfit.
constexpr double kClearlyBetter = 0.8;
// Guesses that miss the end of the run by this share of it are wrong. Public traces show up to 0.8% with
// every wait known.
constexpr double kRefutingEnd = 0.02;

struct Reading {
  Dependencies dependencies;
  Misfit misfit;
};

// offsim's own timelines name the kernel that reads each upload, in place of the waits between streams.
void add_named_readers(const Activity& activity, Dependencies& dependencies) {
  const auto& operations = activity.operations();
  for (const OperationId id : operations.ids()) {
    if (!activity[id].feeds.valid()) continue;
    const auto reader = std::ranges::lower_bound(operations, activity[id].feeds, {}, &Operation::place);
    if (reader == operations.end() || reader->call != activity[id].feeds) continue;
    const OperationId kernel(reader - operations.begin());
    if (kernel > id && reader->stream != activity[id].stream)
      dependencies.constraints[kernel].after.push_back(id);
  }
}

// The host's own waits tell which guess is right, if any is.
Reading with_best_guess(const Activity& activity, const Latencies& latencies, const UnnamedWaits& unnamed,
                        const Dependencies& known) {
  Dependencies without = known;
  const Misfit misfit_without = find_host_waits(activity, latencies, unnamed, without);
  const Nanoseconds length = activity.run().calls.back().end - activity.run().calls.front().start;
  const Nanoseconds allowed = kLongestQueuedGap + Nanoseconds::rounded(kRefutingLateness * length.real());

  std::optional<Dependencies> best;
  Misfit least;
  for (const WaitGuess guess : kWaitGuesses) {
    Dependencies trial = known;
    guess_stream_waits(activity, unnamed, guess, trial);
    const Misfit misfit = find_host_waits(activity, latencies, unnamed, trial);
    if (misfit.late > misfit_without.late + allowed) continue;
    if (best && (misfit.total() + kLongestQueuedGap).real() >= kClearlyBetter * least.total().real())
      continue;
    best = std::move(trial);
    least = misfit;
  }
  return best ? Reading{std::move(*best), least} : Reading{std::move(without), misfit_without};
}

// A wait between streams that is missing shows as unexplained time in the host's next sync. Before later
// work that time can stay with the host, but in a final sync it must delay the work itself to count.
void move_last_wait_to_gpu(const Activity& activity, Dependencies& dependencies) {
  const auto& operations = activity.operations();
  if (!operations.front().call.valid()) return;  // a window cut from a longer run
  for (HostStep& step : dependencies.steps) {
    if (step.call < operations.back().place || step.wait != WaitKind::Device || !step.last_awaited.valid())
      continue;
    if (step.lead > kLongestLatency) {
      Constraints& constraints = dependencies.constraints[step.last_awaited];
      constraints.latency += step.lead;
      constraints.gap += std::exchange(step.lead, {});
    }
    return;
  }
}

}  // namespace

Dependencies find_dependencies(const Activity& activity, UnknownWaits unknown_waits) {
  const Timeline& run = activity.run();
  const Latencies latencies(activity);
  const UnnamedWaits unnamed = find_unnamed_waits(activity);
  Dependencies result{.origin = activity.first_start(),
                      .unknowns = {.stream_waits = std::ssize(unnamed.calls),
                                   .omits_stream_waits = !unnamed.silent_processes.empty()}};
  if (!run.calls.empty()) result.origin = std::min(result.origin, run.calls.front().start);
  result.steps = list_host_steps(activity, result.origin);
  result.unknowns.polled_host_waits =
      std::ranges::count_if(result.steps, [](const HostStep& step) { return step.poll.awaited.valid(); });
  for (const Operation& operation : activity.operations())
    result.constraints.add({.gap = latencies.gap(operation)});
  add_named_readers(activity, result);
  fix_work_without_calls(activity, result);
  fix_work_behind_backlog(activity, result);
  order_copies_on_links(activity, result);

  if (unnamed.empty() || unknown_waits == UnknownWaits::InferFromStarts) {
    // Only the starts in offsim's own timelines show an upload's wait for a buffer that a kernel still reads.
    const bool is_own =
        run.source.starts_with("replayed on ") ||
        std::ranges::any_of(activity.operations(), [](const Operation& each) { return each.feeds.valid(); });
    if (!unnamed.empty() || is_own) infer_stream_waits(activity, result);
    find_host_waits(activity, latencies, unnamed, result);
    return result;
  }
  Reading guessed = with_best_guess(activity, latencies, unnamed, result);
  if (guessed.misfit.at_end > kLongestLatency + Nanoseconds::rounded(kRefutingEnd * activity.span().real())) {
    infer_stream_waits(activity, result);
    if (find_host_waits(activity, latencies, unnamed, result).at_end * 2 < guessed.misfit.at_end)
      return result;
  }
  move_last_wait_to_gpu(activity, guessed.dependencies);
  return std::move(guessed.dependencies);
}

std::vector<std::string> describe_unknowns(const Activity& activity, const Unknowns& unknowns) {
  std::vector<std::string> notes;
  if (unknowns.without_call > 0) {
    notes.push_back(fmt::format(
        "{} of {} GPU operations have no issuing call in the trace, and are fixed in time: to their "
        "recorded start, or directly behind the work that they followed",
        unknowns.without_call, activity.operations().size()));
  }
  if (unknowns.fixed > unknowns.without_call) {
    notes.push_back(
        fmt::format("the trace begins behind GPU work that it does not show, so the first operation of {} "
                    "stream(s) is fixed to the first recorded start",
                    unknowns.fixed - unknowns.without_call));
  }
  if (unknowns.inferred_stream_waits > 0) {
    notes.push_back(fmt::format("{} dependencies between streams were inferred from recorded GPU start times",
                                unknowns.inferred_stream_waits));
  } else if (unknowns.stream_waits > 0 || unknowns.omits_stream_waits) {
    notes.push_back(
        fmt::format("{}; {} were guessed from the order of the calls, and as-recorded:infer_waits=true "
                    "infers them from recorded start times instead",
                    unknowns.stream_waits > 0
                        ? fmt::format("{} wait(s) between streams name no event", unknowns.stream_waits)
                        : "the trace omits the waits between streams",
                    unknowns.guessed_stream_waits));
  }
  if (unknowns.matched_host_waits > 0) {
    notes.push_back(
        fmt::format("{} host wait(s) name no stream or event; each was matched by when it returned",
                    unknowns.matched_host_waits));
  }
  if (unknowns.polled_host_waits > 0) {
    notes.push_back(
        fmt::format("the host polls the GPU {} time(s); each counts as a wait for the work that ended as the "
                    "host went on",
                    unknowns.polled_host_waits));
  }
  if (unknowns.unexplained_waiting > Nanoseconds()) {
    notes.push_back(fmt::format("{} of host waiting has no known cause, and is kept as recorded",
                                format_duration(unknowns.unexplained_waiting)));
  }
  const auto& streams = activity.run().streams;
  const std::int64_t device = streams[activity.operations().front().stream].device;
  if (std::ranges::any_of(activity.operations(),
                          [&](const Operation& each) { return streams[each.stream].device != device; })) {
    notes.emplace_back(
        "the GPUs are timed each on its own, but the time split treats them as one; show tells them apart");
  }
  return notes;
}

}  // namespace offsim::recorded
