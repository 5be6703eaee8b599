#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "offsim/schedules/plan/plan.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/plan/planner.hpp"
#include "offsim/sim/simulate.hpp"

namespace offsim {

inline constexpr char kPlanRow[] = "plan";                // in place of a schedule
inline constexpr char kLivePlanRow[] = "plan-for-apply";  // the best that offsim.apply can follow

struct SweepRow {
  Prediction prediction;
  std::string label;    // short, and unlike that of any other row
  std::string runtime;  // the program that would run it
  // Safe, fitting, and no other such row is as fast in less device memory, or faster in as much.
  bool on_frontier = false;
  std::optional<std::string> python;            // for diffusers, accelerate and offsim.apply
  std::optional<std::string> flags;             // for another runtime, in its own spelling
  std::optional<std::string> why_not_runnable;  // where its runtime cannot load the model
  bool tuned = false;                           // the best setting found for its policy
  bool is_stock = false;                        // an offload setting of diffusers or accelerate
  // Of its runtime's runnable rows, the one to recommend, or failing that the closest to fitting.
  bool best_of_runtime = false;
  std::optional<Schedule> schedule;  // none for the plan that the sweep found
  std::shared_ptr<const Plan> plan;

  // Otherwise it is only a schedule to study.
  [[nodiscard]] bool is_runnable() const { return python || flags; }
};

struct Sweep {
  std::vector<SweepRow> rows;  // fastest first
  // Of the rows that are safe, fit and are runnable, the one with least RAM within 3% of the fastest.
  std::optional<std::size_t> recommended;
  std::optional<std::size_t> baseline;  // the same among the stock rows
  std::vector<std::string> skipped;     // points that their runtime rejects, each with the reason
  Bytes margin;                         // of device memory, which the tuned rows and the plan leave free
};

// The recommended row, else the fastest that is safe and fits; null if there is none.
const SweepRow* row_to_show(const Sweep& sweep);

// To lower the row again.
Schedule schedule_of(const Workload& workload, const SweepRow& row);

inline bool is_usable(const Prediction& prediction) { return prediction.fits && prediction.hazards.empty(); }

// `patterns` are schedules with ranges; without any, the settings that people commonly try, and
// each policy that has dials at its best.
// Points that come to the same schedule make one row. Uses every core; the result does not depend on that.
Sweep sweep(const Workload& workload, const Machine& machine, const std::vector<Schedule>& patterns);

// What a plan must beat: the default sweep, tuned to leave `margin` free.
Sweep sweep_rivals(const Workload& workload, const Machine& machine, Bytes margin);

// The safe rows that are not much slower than the fastest one that leaves the margin free.
std::vector<Rival> rivals_in(const Sweep& ranked, const Machine& machine);

SweepRow row_of_plan(const Workload& workload, const Machine& machine, PredictedPlan found, const char* name);

// The rivals under the planner's margin, and a row "plan" if there is a plan. Where offsim.apply cannot
// follow that but has one of its own, also a row "plan-for-apply".
Sweep sweep_with_plan(const Workload& workload, const Machine& machine);

// What the default sweep is made of.
std::vector<std::string> default_patterns(const Workload& workload);
std::vector<const Policy*> policies_to_tune(const Workload& workload, const Machine& machine);

}  // namespace offsim
