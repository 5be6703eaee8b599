#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "offsim/schedules/compiled.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim {

// A compiled workload against its eager self, under one schedule.
struct CompilePayoff {
  CompileActivity activity;
  Nanoseconds compile_time;  // all the warm-ups
  Nanoseconds eager_step;
  Nanoseconds compiled_step;
  std::optional<std::int64_t> pays_after;  // in steps; none: never
};

// The first number of steps whose savings cover the compile time; none if a step saves nothing.
std::optional<std::int64_t> steps_to_pay(Nanoseconds compile_time, Nanoseconds eager_step,
                                         Nanoseconds compiled_step);

CompilePayoff compile_payoff(const Workload& workload, const Schedule& schedule, const Machine& machine);

}  // namespace offsim
