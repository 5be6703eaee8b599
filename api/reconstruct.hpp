#pragma once

#include <string>

#include "offsim/api/context.hpp"
#include "offsim/profiler/analysis/as_recorded.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/simulate.hpp"

namespace offsim {
inline namespace api {

// How much of a reconstruction is worked out anew, and how far it is from the run.
struct Fidelity {
  Nanoseconds recorded;
  double change = 0;  // of the span, as a share of the recorded one
  std::int64_t operations = 0;
  double fixed_share = 0, fixed_time_share = 0;
  recorded::Unknowns unknowns;
};

struct Reconstructed {
  std::string source, gpu;  // of the run
  Workload workload;
  recorded::WhatIf what_if;
  Prediction prediction;
  Fidelity fidelity;
  Timeline timeline;  // empty unless asked for
};

bool is_as_recorded(const Schedule& schedule);

// Times a run's own operations anew. `schedule` is as-recorded, with its options.
Reconstructed reconstruct(const std::string& path, const Schedule& schedule, const recorded::WhatIf& what_if,
                          bool wants_timeline, Context& context);

}  // namespace api
}  // namespace offsim
