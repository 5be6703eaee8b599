#include "offsim/sim/plan/planner.hpp"

#include <atomic>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>

#include "offsim/core/parallel.hpp"
#include "offsim/core/progress.hpp"
#include "offsim/core/statistics.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/traffic.hpp"
#include "offsim/schedules/varying/other_paths.hpp"
#include "offsim/sim/plan/plan_code.hpp"
#include "offsim/sim/plan/plan_search.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim {
namespace planning {
namespace {

// Budgets for a real GPU are whole MiB, so that they can be typed.
Bytes budget_grain(const Machine& machine) { return machine.caching_allocators ? kMiB : Bytes(1); }

Bytes whole_budget(Bytes bytes, const Machine& machine) {
  const Bytes grain = budget_grain(machine);
  return std::max(grain, grain * ((bytes + grain - Bytes(1)).count() / grain.count()));
}

Machine with_device_memory(Machine machine, std::optional<Bytes> memory) {
  machine.device_memory = memory;
  return machine;
}

// Bisects between a budget that fails and one that works.
Bytes least_that_works(Bytes fails, Bytes works, Bytes precision, const Machine& machine,
                       const std::function<bool(Bytes)>& try_budget) {
  while (works - fails > precision) {
    const Bytes middle = whole_budget(Bytes((fails + works).count() / 2), machine);
    if (middle >= works) break;
    if (try_budget(middle)) {
      works = middle;
    } else {
      fails = middle;
    }
  }
  return works;
}

// None if it is the host's memory that is short.
std::optional<Bytes> smallest_memory(const Workload& workload, const Machine& machine, Bytes margin,
                                     const PlanSearch& search) {
  std::optional<Bytes> smallest;
  for (const Plan& plan : search.leanest()) {
    const std::optional<Trial> roomy = search.trial_of(plan, std::nullopt);
    if (!roomy) continue;
    const Program& program = *roomy->program;
    const auto fits_in = [&](Bytes memory) {
      return std::ranges::all_of(std::set{memory - margin, memory}, [&](Bytes limit) {
        const std::optional<Timing> timing =
            run_engine_within(workload, program, with_device_memory(machine, limit));
        return timing && timing->fits_device;
      });
    };
    const Bytes fails = margin + (program.native ? as_native(machine) : machine).context +
                        roomy->timing.peak_allocated - Bytes(1);
    Bytes works = whole_budget(margin + roomy->timing.peak_device, machine);
    if (smallest && *smallest <= works) {
      works = *smallest - budget_grain(machine);
      if (works <= fails || !fits_in(works)) continue;
    }
    smallest = least_that_works(fails, works, budget_grain(machine), machine, fits_in);
  }
  return smallest;
}

Needs needs_of(const Workload& workload, Machine machine, Bytes margin, const PlanSearch& search,
               Choices choices) {
  Needs needs{.memory = smallest_memory(workload, machine, margin, search)};
  if (!needs.memory && machine.ram) {
    const Program program = lower_plan(workload, search.leanest().front());
    const Timing timing = run_engine(workload, program, machine);
    machine.ram = needs.ram =
        whole_budget(ram_needed(machine, timing.peak_host, timing.peak_pinned), machine);
    needs.memory = smallest_memory(workload, machine, margin, PlanSearch(workload, machine, margin, choices));
  }
  if (needs.memory && (!machine.device_memory || *needs.memory <= *machine.device_memory))
    needs.memory.reset();
  return needs;
}

// The repeated stage as a runtime with kernels of its own runs it. Leaving out the activations only lowers a
// bound.
Workload as_launched(Workload workload, const Program& program) {
  for (const Kernel& kernel : program.kernels) workload.kernels.add(kernel);
  std::vector<PassId>& passes = workload.stages[workload.repeated_stage].passes;
  passes.clear();
  std::map<BodyId, PassId> known;
  for (const Repeat& repeat : program.stages[workload.repeated_stage]) {
    const auto [entry, is_new] = known.try_emplace(repeat.body, PassId(workload.passes.size()));
    passes.insert(passes.end(), repeat.times, entry->second);
    if (!is_new) continue;
    const Body& body = program.bodies[repeat.body];
    Pass pass;
    for (const Op& each : body.ops) {
      const auto* launch = std::get_if<op::Launch>(&each);
      if (launch == nullptr) continue;
      step::Run run{launch->kernel};
      for (const Read& read : reads_of(body, *launch)) {
        if (read.tensor.valid()) run.reads.push_back(read.tensor);
      }
      pass.steps.emplace_back(std::move(run));
    }
    workload.passes.add(std::move(pass));
  }
  return workload;
}

// A run whose step beats a bound lies outside that bound's scope, or computes in another type.
StepBound bound_beside(const Workload& workload, const Machine& machine, Bytes margin, const Trial& trial) {
  const Machine usable = within_margin(machine, margin);
  const Nanoseconds step = steady_step(workload, trial.timing.passes);
  StepBound bound = step_bound(workload, usable);
  if (bound.step > step) bound = step_bound(workload, usable, BoundScope::Any);
  if (bound.step > step && !trial.program->kernels.empty() && !workload.decoder)
    bound = step_bound(as_launched(workload, *trial.program), usable, BoundScope::Any);
  return bound;
}

// The budget from which every weight is resident.
Bytes ample_memory(const Machine& machine, Bytes margin, const PlanSearch& search) {
  const std::optional<Trial> resident = search.trial_of(search.all_resident(), std::nullopt);
  return whole_budget(margin + (resident ? resident->timing.peak_device : Bytes()), machine);
}

std::optional<double> decoding_rate(const Workload& workload, const Timing& timing) {
  if (!workload.decoder) return std::nullopt;
  const auto steps = std::ssize(workload.stages.back().passes);
  const Nanoseconds time = std::accumulate(timing.passes.end() - steps, timing.passes.end(), Nanoseconds());
  return time > Nanoseconds(0) ? static_cast<double>(steps * workload.decoder->batch) / to_seconds(time) : 0;
}

// The first that is safe, fits and is faster than all before it wins.
std::optional<Trial> winning_rival(const Workload& workload, const Machine& machine,
                                   const PlanRequest& request, const PlanSearch& search,
                                   const std::optional<Trial>& own) {
  std::optional<Trial> best;
  const auto is_beaten = [&](Nanoseconds total) {
    return best ? total >= best->timing.total : own && total >= own->timing.total;
  };
  std::size_t done = 0;
  for (const Rival& rival : request.rivals) {
    report_progress("plan", ++done, request.rivals.size() + 1);
    if (rival.total > Nanoseconds(0) && is_beaten(rival.total)) continue;
    std::optional<Trial> trial = search.trial_of({.policy = rival.schedule}, machine.device_memory);
    if (!trial || is_beaten(trial->timing.total)) continue;
    if (request.longest_step && steady_step(workload, trial->timing.passes) > *request.longest_step) continue;
    if (find_hazards_on_any_path(workload, *trial->program).empty()) best = std::move(trial);
  }
  return best;
}

Prediction safe_prediction(const Workload& workload, const Machine& machine, const Trial& trial) {
  Prediction prediction = simulate(workload, *trial.program, machine);
  if (!prediction.hazards.empty())
    throw std::logic_error("the plan is unsafe: " + prediction.hazards.front().message);
  return prediction;
}

}  // namespace
}  // namespace planning

Bytes default_margin(const Machine& machine) {
  // Assumed: room for kernels' own scratch memory and for tensors that live between the components' calls.
  constexpr Bytes kMargin = kMiB * 256;
  return machine.caching_allocators ? kMargin : Bytes(0);
}

Machine within_margin(Machine machine, Bytes margin) {
  if (machine.device_memory) machine.device_memory = std::max(*machine.device_memory - margin, Bytes());
  return machine;
}

PlanOutcome find_plan(const Workload& workload, const Machine& machine, const PlanRequest& request) {
  using planning::Choices;
  using planning::Trial;
  PlanOutcome outcome{.margin = request.margin.value_or(default_margin(machine))};
  const Choices choices = request.live ? Choices::Live : Choices::All;
  const planning::Effort effort = request.quick ? planning::Effort::Quick : planning::Effort::Thorough;
  const planning::PlanSearch search(workload, machine, outcome.margin, choices);
  report_progress("plan", 0, request.rivals.size() + 1);
  const std::optional<Trial> grouped = search.best_grouped(machine.device_memory, effort);
  const std::optional<Trial> own = search.best_beside(grouped, machine.device_memory, effort, choices);
  const std::optional<Trial> rival = planning::winning_rival(workload, machine, request, search, own);
  const std::optional<Trial>& best = rival ? rival : own;
  if (!best) {
    outcome.needs = planning::needs_of(workload, machine, outcome.margin, search, choices);
    return outcome;
  }
  outcome.plan = best->plan;
  outcome.program = best->program;
  outcome.prediction = planning::safe_prediction(workload, machine, *best);
  outcome.bound = planning::bound_beside(workload, machine, outcome.margin, *best);

  const auto is_runnable = [&](const Plan& plan) {
    return !code_for_plan(workload, machine, plan).why_not_runnable;
  };
  const PlanCode code = code_for_plan(workload, machine, best->plan);
  if (code.python || (code.flags && !workload.decoder) || !own) return outcome;
  std::optional<Trial> second = rival && (!code.flags || is_runnable(own->plan)) ? own : std::nullopt;
  if (own->plan.placed && !is_runnable(own->plan) && is_runnable(search.all_resident())) {
    if (auto live = search.best_beside(grouped, machine.device_memory, effort, Choices::Live))
      second = std::move(live);
  }
  if (second) outcome.second = {second->plan, planning::safe_prediction(workload, machine, *second)};
  return outcome;
}

std::vector<FrontierPoint> find_frontier(const Workload& workload, const Machine& machine, Bytes margin,
                                         std::size_t points) {
  if (points == 0) return {};
  const planning::PlanSearch search(workload, machine, margin);
  const std::optional<Bytes> least = planning::smallest_memory(workload, machine, margin, search);
  if (!least) return {};
  const Bytes most = std::max(*least, planning::ample_memory(machine, margin, search));
  std::vector<std::optional<FrontierPoint>> found(points);
  std::atomic<std::size_t> done = 0;
  for_each_in_parallel(points, [&](std::size_t index) {
    // The time falls fastest at the small end, so the points lie closer there.
    const double along =
        static_cast<double>(index) / static_cast<double>(std::max<std::size_t>(points - 1, 1));
    const Bytes memory = planning::whole_budget(
        *least + Bytes::rounded((most - *least).real() * along * (1 + along) / 2), machine);
    if (const std::optional<planning::Trial> trial = search.best(memory, planning::Effort::Quick)) {
      const Nanoseconds step = steady_step(workload, trial->timing.passes);
      const StepBound bound =
          planning::bound_beside(workload, planning::with_device_memory(machine, memory), margin, *trial);
      found[index] = {
          memory,     trial->timing.total,       step,
          bound.step, trial->timing.peak_device, planning::decoding_rate(workload, trial->timing)};
    }
    report_progress("frontier", ++done, points);
  });
  std::vector<std::optional<std::pair<double, double>>> costs(points);
  for (std::size_t index = 0; index < points; ++index) {
    if (found[index]) costs[index] = {found[index]->memory.real(), found[index]->total.real()};
  }
  const std::vector<bool> marks = on_frontier(costs);
  std::vector<FrontierPoint> frontier;
  for (std::size_t index = 0; index < points; ++index) {
    if (marks[index]) frontier.push_back(*found[index]);
  }
  return frontier;
}

std::optional<Bytes> least_memory_for(const Workload& workload, const Machine& machine, Bytes margin,
                                      Nanoseconds step) {
  constexpr std::int64_t kPrecision = 1024;  // parts of the range
  const planning::PlanSearch search(workload, machine, margin);
  const std::optional<Bytes> least = planning::smallest_memory(workload, machine, margin, search);
  if (!least) return std::nullopt;
  Bytes most = std::max(*least, planning::ample_memory(machine, margin, search));
  if (machine.device_memory) most = std::min(most, *machine.device_memory);
  Bytes peak;  // of the last plan that was fast enough
  std::size_t done = 0;
  const auto reaches = [&](Bytes memory) {
    report_progress("target", done++, 0);
    const Machine usable = within_margin(planning::with_device_memory(machine, memory), margin);
    if (step_bound(workload, usable, BoundScope::Any).step > step) return false;
    const std::optional<planning::Trial> trial = search.best(memory, planning::Effort::Thorough);
    if (!trial || steady_step(workload, trial->timing.passes) > step) return false;
    peak = trial->timing.peak_device;
    return true;
  };
  if (most < *least || !reaches(most)) return std::nullopt;
  if (reaches(*least)) return least;
  const Bytes precision =
      std::max(planning::budget_grain(machine), Bytes((most - *least).count() / kPrecision));
  const Bytes found = planning::least_that_works(*least, most, precision, machine, reaches);
  const Bytes used = planning::whole_budget(peak + margin, machine);
  return used < found && reaches(used) ? used : found;
}

Nanoseconds resident_step(const Workload& workload, Machine machine) {
  machine.device_memory.reset();
  return steady_step(workload, run_engine(workload, lower(workload, "resident"), machine).passes);
}

}  // namespace offsim
