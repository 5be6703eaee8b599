#pragma once

#include <optional>
#include <string>
#include <vector>

#include "offsim/api/context.hpp"
#include "offsim/schedules/hazards.hpp"
#include "offsim/schedules/plan/live_model.hpp"
#include "offsim/schedules/schedule.hpp"

namespace offsim {
inline namespace api {

struct LowerOptions {
  std::optional<Workload> workload;  // the call order; a written plan carries its own
  std::optional<std::int64_t> steps;
  std::vector<std::string> whole;  // COMPONENT/MODULE of those in which no hook can run
};

struct Lowered {
  Workload workload;   // as hooks see it
  Program program;     // without activations
  std::string policy;  // the schedule, unless it is a plan of single decisions
  Refit refit;
  std::vector<Hazard> hazards;
  LiveExperts experts;             // which `program` leaves alone
  std::string origin;              // of the plan
  std::vector<std::string> whole;  // as in LowerOptions
};

// The operations that offsim.apply runs on a live model.
Lowered lower_for_hooks(const Schedule& schedule, LowerOptions options, Context& context);

}  // namespace api
}  // namespace offsim
