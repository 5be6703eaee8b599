#include "offsim/sim/sweep.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <variant>

#include "offsim/core/error.hpp"
#include "offsim/core/parallel.hpp"
#include "offsim/core/progress.hpp"
#include "offsim/core/statistics.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/sim/tune.hpp"

namespace offsim {
namespace {

constexpr std::size_t kMaxPoints = 1'000'000;
constexpr std::size_t kMaxStagesOfRows = 4'000'000;  // each takes about 1 kB in the result
// A row's time on the whole device differs a little from that within the plan's margin.
constexpr double kCloseRival = 1.1;

template <class Patterns>
std::vector<Schedule> points_of(const Patterns& patterns) {
  std::vector<Schedule> points;
  for (const auto& pattern : patterns) {
    std::ranges::move(expand_ranges(pattern), std::back_inserter(points));
    if (points.size() > kMaxPoints)
      throw InputError(fmt::format("the sweep passes the limit of {} points", kMaxPoints));
  }
  return points;
}

void rank(Sweep& result) {
  std::ranges::stable_sort(result.rows, {}, [](const SweepRow& row) {
    return std::pair(row.prediction.timing.total, row.prediction.timing.peak_device);
  });
  result.recommended.reset();
  std::vector<std::optional<std::pair<double, double>>> points;
  for (const SweepRow& row : result.rows) {
    auto& point = points.emplace_back();
    if (!is_usable(row.prediction)) continue;
    point = {row.prediction.timing.total.real(), row.prediction.timing.peak_device.real()};
    if (row.python && !result.recommended) result.recommended = points.size() - 1;
  }
  const std::vector<bool> marks = on_frontier(points);
  for (std::size_t index = 0; index < marks.size(); ++index) result.rows[index].on_frontier = marks[index];
}

std::vector<const Policy*> tunable_policies() {
  std::vector<const Policy*> policies;
  for (const Policy& policy : all_policies()) {
    if (policy.dials != nullptr) policies.push_back(&policy);
  }
  return policies;
}

// A row, or why there is none.
using Outcome = std::variant<SweepRow, std::string>;

Outcome row_for(const Workload& workload, const Machine& machine, const Schedule& schedule) {
  try {
    const Schedule limited = with_memory_limit(schedule, machine);
    SweepRow row{.prediction = summarize(workload, lower(workload, limited), machine),
                 .python = python_for(workload, limited),
                 .flags = flags_for(workload, limited),
                 .schedule = limited};
    row.prediction.timing.passes = std::vector<Nanoseconds>();  // many long runs would fill the memory
    return row;
  } catch (const RejectedOptions& rejection) {
    return fmt::format("{}: {}", schedule.text(), rejection.what());
  }
}

Outcome tuned_row(const Workload& workload, const Machine& machine, const Policy& policy, Bytes margin) {
  std::optional<Prediction> best = tune(workload, machine, policy, margin);
  if (!best) return policy.name + ": it rejects every setting for this workload";
  return SweepRow{.prediction = *best,
                  .flags = flags_for(workload, best->schedule),
                  .tuned = true,
                  .schedule = best->schedule};
}

Sweep unranked_sweep(const Workload& workload, const Machine& machine,
                     const std::vector<const Policy*>& tuned, Bytes margin,
                     const std::vector<Schedule>& points) {
  if ((tuned.size() + points.size()) * workload.stages.size() > kMaxStagesOfRows) {
    throw InputError(
        fmt::format("the sweep's rows pass the limit of {} stages in all; give fewer --calls or points",
                    kMaxStagesOfRows));
  }
  // Tuning takes longest, so it starts first.
  std::vector<Outcome> outcomes(tuned.size() + points.size());
  std::atomic<std::size_t> done = 0;
  for_each_in_parallel(outcomes.size(), [&](std::size_t index) {
    outcomes[index] = index < tuned.size() ? tuned_row(workload, machine, *tuned[index], margin)
                                           : row_for(workload, machine, points[index - tuned.size()]);
    report_progress("sweep", ++done, outcomes.size());
  });
  // Of rows that tie, the plain setting comes first.
  std::rotate(outcomes.begin(), outcomes.begin() + std::ssize(tuned), outcomes.end());

  Sweep result{.margin = margin};
  std::map<std::string, std::size_t> row_of;
  for (auto& outcome : outcomes) {
    auto* row = std::get_if<SweepRow>(&outcome);
    if (!row) {
      result.skipped.push_back(std::move(std::get<std::string>(outcome)));
    } else if (const auto [entry, is_new] = row_of.try_emplace(row->prediction.schedule, result.rows.size());
               is_new) {
      result.rows.push_back(std::move(*row));
    } else {  // its notes say why it is the same
      result.rows[entry->second].tuned |= row->tuned;
      std::vector<std::string>& notes = result.rows[entry->second].prediction.notes;
      for (const std::string& note : row->prediction.notes) {
        if (std::ranges::count(notes, note) == 0) notes.push_back(note);
      }
    }
  }
  if (result.rows.empty())
    throw InputError("every point of the sweep is rejected; " + result.skipped.front());
  return result;
}

std::optional<SweepRow> plan_row(const Workload& workload, const Machine& machine, const Sweep& ranked) {
  PlanOutcome outcome;
  try {
    outcome = find_plan(workload, machine, {.rivals = rivals_in(ranked)});
  } catch (const RejectedOptions&) {
    return std::nullopt;  // as under fullgraph, which allows no streaming
  }
  if (!outcome.plan) return std::nullopt;
  outcome.prediction.schedule = kPlanRow;
  outcome.prediction.passes = {};
  return SweepRow{.prediction = std::move(outcome.prediction)};
}

}  // namespace

std::vector<std::string> rivals_in(const Sweep& ranked) {
  std::vector<std::string> rivals;
  std::optional<Nanoseconds> fastest;
  for (const SweepRow& row : ranked.rows) {
    if (!is_usable(row.prediction)) continue;
    fastest = fastest.value_or(row.prediction.timing.total);
    if (row.prediction.timing.total.real() <= kCloseRival * fastest->real())
      rivals.push_back(row.prediction.schedule);
  }
  // Of equally fast ones, the planner takes the first.
  std::ranges::stable_partition(rivals, [](const std::string& rival) { return rival == "resident"; });
  return rivals;
}

Sweep sweep(const Workload& workload, const Machine& machine, const std::vector<Schedule>& patterns) {
  Sweep result = patterns.empty() ? unranked_sweep(workload, machine, tunable_policies(), {},
                                                   points_of(default_patterns(workload)))
                                  : unranked_sweep(workload, machine, {}, {}, points_of(patterns));
  rank(result);
  return result;
}

Sweep sweep_with_plan(const Workload& workload, const Machine& machine) {
  const Bytes margin = machine.device_memory ? default_margin(machine) : Bytes(0);
  Sweep result =
      unranked_sweep(workload, machine, tunable_policies(), margin, points_of(default_patterns(workload)));
  rank(result);
  if (std::optional<SweepRow> plan = plan_row(workload, machine, result)) {
    result.rows.insert(result.rows.begin(), std::move(*plan));
    rank(result);
  }
  return result;
}

}  // namespace offsim
