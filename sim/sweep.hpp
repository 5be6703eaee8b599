#pragma once

#include <optional>
#include <string>
#include <vector>

#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/simulate.hpp"

namespace offsim {

inline constexpr char kPlanRow[] = "plan";  // in place of a schedule

struct SweepRow {
  Prediction prediction;
  // Safe, fitting, and no other such row is as fast in less device memory, or faster in as much.
  bool on_frontier = false;
  std::optional<std::string> python;  // none where diffusers and accelerate cannot run it
  std::optional<std::string> flags;   // for another runtime, in its own spelling
  bool tuned = false;                 // the best setting found for its policy
  std::optional<Schedule> schedule;   // to lower again; none for the plan that the sweep found
};

struct Sweep {
  std::vector<SweepRow> rows;  // fastest first
  // The fastest row that is safe, fits, and can be run from Python.
  std::optional<std::size_t> recommended;
  std::vector<std::string> skipped;  // points that their runtime rejects, each with the reason
  Bytes margin;                      // of device memory, which the tuned rows and the plan leave free
};

inline bool is_usable(const Prediction& prediction) { return prediction.fits && prediction.hazards.empty(); }

// The notes of a setting that the sweep itself found mean little away from their row.
inline bool was_asked_for(const SweepRow& row) { return !row.tuned && row.prediction.schedule != kPlanRow; }

// `patterns` are schedules with ranges; without any, the settings that people commonly try, and
// each policy that has dials at its best.
// Points that come to the same schedule make one row. Uses every core; the result does not depend on that.
Sweep sweep(const Workload& workload, const Machine& machine, const std::vector<Schedule>& patterns);

// The default sweep, tuned under the planner's margin, and a row "plan" if there is a plan.
Sweep sweep_with_plan(const Workload& workload, const Machine& machine);

// The safe rows that fit and are close to the fastest, which a plan must beat.
std::vector<std::string> rivals_in(const Sweep& ranked);

std::vector<std::string> default_patterns(const Workload& workload);

}  // namespace offsim
