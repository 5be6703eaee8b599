#include "offsim/sim/sweep.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <set>
#include <variant>

#include "offsim/core/error.hpp"
#include "offsim/core/parallel.hpp"
#include "offsim/core/progress.hpp"
#include "offsim/core/statistics.hpp"
#include "offsim/schedules/label.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/plan/plan_code.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/sim/tune.hpp"

namespace offsim {
namespace {

constexpr std::size_t kMaxPoints = 1'000'000;
constexpr std::size_t kMaxStagesOfRows = 4'000'000;  // each takes about 1 kB in the result
// A row's time on the whole device differs a little from that within the plan's margin.
constexpr double kCloseRival = 1.1;
// Closer than this, the prediction cannot tell two rows apart, so their RAM decides.
constexpr double kEquallyFast = 1.03;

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

using RowFilter = std::function<bool(const SweepRow&)>;

// `rows` are fastest first.
std::optional<std::size_t> row_to_recommend(const std::vector<SweepRow>& rows, const RowFilter& counts) {
  const auto burden = [](const SweepRow& row) {
    return std::pair(row.prediction.timing.peak_host, row.prediction.schedule != "resident");
  };
  std::optional<std::size_t> fastest, best;
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const SweepRow& row = rows[index];
    if (!is_usable(row.prediction) || !row.is_runnable() || !counts(row)) continue;
    if (!fastest) fastest = best = index;
    if (row.prediction.timing.total.real() > kEquallyFast * rows[*fastest].prediction.timing.total.real())
      break;
    if (burden(row) < burden(rows[*best])) best = index;
  }
  return best;
}

// Safe rows come before unsafe ones, and then those that lack less memory.
std::size_t closest_to_fitting(const std::vector<SweepRow>& rows, const RowFilter& counts) {
  const auto distance = [&](const SweepRow& row) {
    Bytes lacking;
    for (const Shortfall& shortfall : row.prediction.shortfalls) lacking += shortfall.over;
    return std::tuple(!row.is_runnable() || !counts(row), !row.prediction.hazards.empty(), lacking);
  };
  return static_cast<std::size_t>(std::ranges::min_element(rows, {}, distance) - rows.begin());
}

void mark_best_of_each_runtime(std::vector<SweepRow>& rows) {
  std::set<std::string> runtimes;
  for (SweepRow& row : rows) {
    row.best_of_runtime = false;
    if (row.is_runnable()) runtimes.insert(row.runtime);
  }
  for (const std::string& runtime : runtimes) {
    const RowFilter is_its = [&](const SweepRow& row) { return row.runtime == runtime; };
    const std::optional<std::size_t> best = row_to_recommend(rows, is_its);
    rows[best ? *best : closest_to_fitting(rows, is_its)].best_of_runtime = true;
  }
}

void rank(Sweep& result) {
  std::ranges::stable_sort(result.rows, {}, [](const SweepRow& row) {
    return std::pair(row.prediction.timing.total, row.prediction.timing.peak_device);
  });
  std::vector<std::optional<std::pair<double, double>>> points;
  for (const SweepRow& row : result.rows) {
    auto& point = points.emplace_back();
    if (is_usable(row.prediction))
      point = {row.prediction.timing.total.real(), row.prediction.timing.peak_device.real()};
  }
  const std::vector<bool> marks = on_frontier(points);
  for (std::size_t index = 0; index < marks.size(); ++index) result.rows[index].on_frontier = marks[index];
  result.recommended = row_to_recommend(result.rows, [](const SweepRow&) { return true; });
  result.baseline = row_to_recommend(result.rows, [](const SweepRow& row) { return row.is_stock; });
  mark_best_of_each_runtime(result.rows);
}

// A row, or why there is none.
using Outcome = std::variant<SweepRow, std::string>;

SweepRow described_row(const Workload& workload, const Machine& machine, const Schedule& schedule,
                       Prediction prediction) {
  SweepRow row{.prediction = std::move(prediction),
               .label = label_of(workload, schedule),
               .runtime = runtime_of(workload, schedule),
               .python = python_for(workload, schedule),
               .flags = flags_for(workload, schedule),
               .why_not_runnable = why_not_runnable(workload, schedule),
               .schedule = schedule};
  row.prediction.timing.passes = std::vector<Nanoseconds>();  // many long runs would fill the memory
  row.is_stock = row.python && std::ranges::any_of(schedule.parts(), [](const SchedulePart& part) {
                   return find_policy(part.policy).library != Library::None;
                 });
  if (schedule.is_plan_file() ||
      (schedule.is_plan() && (schedule.text() == kPlanRow || schedule.text() == kLivePlanRow))) {
    const Plan plan = parse_plan(workload, schedule.plan_json(), schedule.text());
    PlanCode code = code_for_plan(workload, machine, plan,
                                  schedule.is_plan_file() ? std::optional(schedule.text()) : std::nullopt);
    row.python = std::move(code.python);
    row.flags = std::move(code.flags);
    row.why_not_runnable = std::move(code.why_not_runnable);
  }
  return row;
}

Outcome row_for(const Workload& workload, const Machine& machine, const Schedule& schedule) {
  try {
    const Schedule limited = with_memory_limit(schedule, machine);
    return described_row(workload, machine, limited, summarize(workload, lower(workload, limited), machine));
  } catch (const RejectedOptions& rejection) {
    return fmt::format("{}: {}", schedule.text(), rejection.what());
  }
}

Outcome tuned_row(const Workload& workload, const Machine& machine, const Policy& policy, Bytes margin) {
  const std::optional<Prediction> best = tune(workload, machine, policy, margin);
  if (!best) return policy.name + ": it rejects every setting for this workload";
  SweepRow row = described_row(workload, machine, best->schedule, *best);
  row.tuned = true;
  return row;
}

void number_equal_labels(std::vector<SweepRow>& rows) {
  std::map<std::string, int> uses;
  for (SweepRow& row : rows) {
    if (const int use = ++uses[row.label]; use > 1) row.label += fmt::format(" #{}", use);
  }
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
  number_equal_labels(result.rows);
  return result;
}

std::vector<SweepRow> plan_rows(const Workload& workload, const Machine& machine, const Sweep& ranked) {
  PlanOutcome outcome;
  try {
    outcome = find_plan(workload, machine, {.rivals = rivals_in(ranked, machine)});
  } catch (const RejectedOptions&) {
    return {};  // as under fullgraph, which allows no streaming
  }
  if (!outcome.plan) return {};
  std::vector<SweepRow> rows;
  SweepRow winner = row_of_plan(workload, machine, {*outcome.plan, std::move(outcome.prediction)}, kPlanRow);
  // A policy that nothing runs has its own row. A placed plan for offsim.apply always goes by its own name.
  const bool second_is_placed = outcome.second && outcome.second->plan.placed;
  if (winner.is_runnable() || outcome.plan->policy.empty() || second_is_placed)
    rows.push_back(std::move(winner));
  if (outcome.second)
    rows.push_back(
        row_of_plan(workload, machine, std::move(*outcome.second), rows.empty() ? kPlanRow : kLivePlanRow));
  return rows;
}

}  // namespace

SweepRow row_of_plan(const Workload& workload, const Machine& machine, PredictedPlan found,
                     const char* name) {
  found.prediction.schedule = name;
  found.prediction.passes = {};
  PlanCode code = code_for_plan(workload, machine, found.plan);
  return SweepRow{.prediction = std::move(found.prediction),
                  .label = name,
                  .runtime = kOwnRuntime,
                  .python = std::move(code.python),
                  .flags = std::move(code.flags),
                  .why_not_runnable = std::move(code.why_not_runnable),
                  .plan = std::make_shared<Plan>(std::move(found.plan))};
}

const SweepRow* row_to_show(const Sweep& sweep) {
  if (sweep.recommended) return &sweep.rows[*sweep.recommended];
  const auto row = std::ranges::find_if(sweep.rows, is_usable, &SweepRow::prediction);
  return row == sweep.rows.end() ? nullptr : &*row;
}

Schedule schedule_of(const Workload& workload, const SweepRow& row) {
  return row.schedule ? *row.schedule
                      : Schedule::of_plan(plan_to_json(workload, *row.plan, ""), row.prediction.schedule);
}

std::vector<Rival> rivals_in(const Sweep& ranked, const Machine& machine) {
  std::vector<Rival> rivals;
  std::optional<Nanoseconds> fastest;
  for (const SweepRow& row : ranked.rows) {
    const Timing& timing = row.prediction.timing;
    if (!is_usable(row.prediction) || row.prediction.looked_ahead) continue;
    if (fastest && timing.total.real() > kCloseRival * fastest->real()) break;
    rivals.push_back({row.prediction.schedule, timing.total});
    const bool leaves_margin =
        !machine.device_memory || timing.peak_device + ranked.margin <= *machine.device_memory;
    if (!fastest && leaves_margin) fastest = timing.total;
  }
  // Of equally fast ones, the planner takes the first.
  std::ranges::stable_partition(rivals, [](const Rival& rival) { return rival.schedule == "resident"; });
  return rivals;
}

Sweep sweep(const Workload& workload, const Machine& machine, const std::vector<Schedule>& patterns) {
  if (patterns.empty()) return sweep_rivals(workload, machine, {});
  Sweep result = unranked_sweep(workload, machine, {}, {}, points_of(patterns));
  rank(result);
  return result;
}

Sweep sweep_rivals(const Workload& workload, const Machine& machine, Bytes margin) {
  Sweep result =
      unranked_sweep(workload, machine, policies_to_tune(workload, machine),
                     machine.device_memory ? margin : Bytes(0), points_of(default_patterns(workload)));
  rank(result);
  return result;
}

Sweep sweep_with_plan(const Workload& workload, const Machine& machine) {
  Sweep result = sweep_rivals(workload, machine, default_margin(machine));
  for (SweepRow& row : plan_rows(workload, machine, result)) {
    // Where the plan is a policy's row over again, that row comes first.
    const auto place = row.plan->policy.empty() ? result.rows.begin() : result.rows.end();
    result.rows.insert(place, std::move(row));
  }
  rank(result);
  return result;
}

}  // namespace offsim
