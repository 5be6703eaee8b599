#include "offsim/sim/plan/trial.hpp"

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/core/progress.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim::planning {

void keep_faster(std::optional<Trial>& best, std::optional<Trial> other) {
  if (other && (!best || other->timing.total < best->timing.total)) best = std::move(other);
}

FitCheck check_fit(const Workload& workload, const Program& program, Machine machine,
                   std::optional<Bytes> memory, Bytes margin) {
  check_interrupt();
  const auto beyond = [](Bytes level, std::optional<Bytes> limit) {
    return limit ? std::max(level - *limit, Bytes()) : Bytes();
  };
  const RamBudget host = ram_budget(machine);
  machine.device_memory = memory;
  Timing timing = run_engine(workload, program, machine);
  FitCheck check{.ram_over = beyond(timing.peak_host, host.process),
                 .pinned_over = beyond(timing.peak_pinned, host.pinned)};
  if (memory && timing.peak_device > *memory - margin) {
    machine.device_memory = *memory - margin;
    const Timing within = margin > Bytes(0) ? run_engine(workload, program, machine) : timing;
    if (!within.fits_device || !timing.fits_device)
      check.device = (within.fits_device ? timing : within).out_of_memory.value_or(OutOfMemory());
  }
  check.fits = !check.device && check.ram_over + check.pinned_over == Bytes(0);
  check.timing = std::move(timing);
  return check;
}

std::shared_ptr<const Program> lower_if_accepted(const Workload& workload, const Plan& plan) {
  try {
    return std::make_shared<Program>(lower_plan(workload, plan));
  } catch (const RejectedOptions&) {
    return nullptr;
  }
}

std::optional<Trial> try_plan(const Workload& workload, Plan plan, const Machine& machine,
                              std::optional<Bytes> memory, Bytes margin) {
  std::shared_ptr<const Program> program = lower_if_accepted(workload, plan);
  if (!program) return std::nullopt;
  FitCheck check = check_fit(workload, *program, machine, memory, margin);
  if (!check.fits) return std::nullopt;
  return Trial{std::move(plan), std::move(check.timing), std::move(program)};
}

}  // namespace offsim::planning
