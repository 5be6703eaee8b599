#include "offsim/sim/compile_payoff.hpp"

#include <algorithm>

#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/workloads/compile/compilation.hpp"

namespace offsim {
namespace {

Nanoseconds warm_step(const Workload& workload, const Program& program, const Machine& machine) {
  return steady_step(workload,
                     without_compile_time(workload, program, run_engine(workload, program, machine).passes));
}

}  // namespace

std::optional<std::int64_t> steps_to_pay(Nanoseconds compile_time, Nanoseconds eager_step,
                                         Nanoseconds compiled_step) {
  constexpr double kRoundingShare = 1e-4;  // of a step: kernel times are rounded to nanoseconds one by one
  const Nanoseconds saving = eager_step - compiled_step;
  if (saving.real() <= kRoundingShare * eager_step.real()) return std::nullopt;
  return std::max<std::int64_t>(1, (compile_time + saving - Nanoseconds(1)).count() / saving.count());
}

CompilePayoff compile_payoff(const Workload& workload, const Schedule& schedule, const Machine& machine) {
  const Workload& eager = eager_workload(workload);
  const Program program = lower(workload, schedule);
  CompilePayoff payoff{.activity = compile_activity(workload, program),
                       .eager_step = warm_step(eager, lower(eager, schedule), machine),
                       .compiled_step = warm_step(workload, program, machine)};
  for (const WarmUp& warm_up : payoff.activity.warm_ups) payoff.compile_time += warm_up.time;
  payoff.pays_after = steps_to_pay(payoff.compile_time, payoff.eager_step, payoff.compiled_step);
  return payoff;
}

}  // namespace offsim
