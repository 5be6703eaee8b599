#include "offsim/api/loading/draws.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/files.hpp"
#include "offsim/schedules/varying/other_paths.hpp"
#include "offsim/workloads/language/route_files.hpp"

namespace offsim {
inline namespace api {
namespace {

using FinishDraw = std::function<void(Workload&)>;

Workload drawn_workload(const WorkloadRequest& request, Workload workload, std::uint32_t seed,
                        const FinishDraw& finish) {
  if (request.routing) draw_routing(workload, *request.routing, seed);
  if (const auto& cache = request.cache) {
    const CacheHits tally = add_step_cache(workload, *cache, seed);
    workload.assumptions.push_back(fmt::format(
        "Cache hits are assumed, not recorded: {} hits in {} of {} steps{}.", cache->method, tally.hits,
        tally.steps, cache->pattern.empty() ? fmt::format(", drawn at random (seed {})", seed) : ""));
  }
  finish(workload);
  return workload;
}

// For step caches and lists of experts, whose passes differ with the seed.
Workload with_drawn_passes(const WorkloadRequest& request, Workload undrawn, const FinishDraw& finish,
                           bool is_sampled) {
  const auto shared = std::make_shared<const Workload>(std::move(undrawn));
  const auto drawing = std::make_shared<Drawing>();
  drawing->seed = request.seed;
  drawing->is_sampled = is_sampled;
  drawing->draw = [=](std::uint32_t seed) { return drawn_workload(request, *shared, seed, finish); };
  drawing->list_other_paths = [=] { return paths_to_check(*shared, request.routing, request.cache, finish); };
  Workload workload = drawing->draw(request.seed);
  workload.drawing = drawing;
  return workload;
}

// For fused experts, whose passes are the same with any seed.
Workload with_drawn_routes(const WorkloadRequest& request, Workload workload) {
  const std::shared_ptr<const Drawing> earlier = std::exchange(workload.drawing, nullptr);
  const auto drawing = std::make_shared<Drawing>();
  drawing->seed = earlier && !request.has_seed && !request.routing ? earlier->seed : request.seed;
  drawing->is_sampled = request.routing || (earlier && earlier->is_sampled);
  drawing->changes_passes = false;
  workload = with_routing_seed(std::move(workload), drawing->seed);
  const auto shared = std::make_shared<const Workload>(workload);
  drawing->draw = [shared](std::uint32_t seed) { return with_routing_seed(*shared, seed); };
  drawing->list_other_paths = [shared] { return paths_of_fused_experts(*shared); };
  workload.drawing = drawing;
  return workload;
}

void note_steps_beyond_routing(Workload& workload) {
  const RouteTable* table = has_fused_experts(workload) ? workload.mixture->routes->table() : nullptr;
  if (table == nullptr || std::ssize(workload.stages[workload.repeated_stage].passes) <= table->steps) return;
  const std::string sentence =
      fmt::format("Real routing is known for {} steps; that of the later ones is drawn.", table->steps);
  if (std::ranges::count(workload.assumptions, sentence) == 0) workload.assumptions.push_back(sentence);
}

}  // namespace

void read_routing_file(WorkloadRequest& request) {
  if (!request.routing || request.routing->file.empty()) return;
  const std::string& file = request.routing->file;
  request.routing->table = std::make_shared<RouteTable>(parse_routing(read_file(file), file));
  const std::int64_t steps = request.routing->table->steps;
  if (request.steps > steps) {
    throw InputError(
        fmt::format("{}: holds the routing of {} steps, and --steps is {}; give no more, or leave it out",
                    file, steps, *request.steps));
  }
  if (!request.steps) request.steps = steps;
}

void add_prompt_stage(const WorkloadRequest& request, Workload& workload) {
  const bool has_prompt = request.routing && request.routing->table && request.routing->table->prompt > 0;
  if (!has_prompt || workload.decoder || workload.stages.size() > 1) return;
  const Stage& steps = workload.stages.front();
  workload.stages.insert(workload.stages.begin(), Stage{"prefill", steps.component, {steps.passes.front()}});
  workload.repeated_stage = 1;
}

Workload with_draws(WorkloadRequest request, Workload workload,
                    const std::function<void(Workload&)>& finish) {
  find_mixture(workload);
  const bool is_asked = request.routing.has_value();
  if (!is_asked && wants_drawn_lists(workload)) request.routing = Routing{.is_realistic = true};
  const bool draws_routing = request.routing && !request.routing->table;
  const bool draws_hits = request.cache && request.cache->pattern.empty();
  if (draws_hits || (draws_routing && has_rerouted_lists(workload)))
    return with_drawn_passes(request, std::move(workload), finish, draws_hits || is_asked);
  if (request.routing) workload.drawing = nullptr;
  workload = drawn_workload(request, std::move(workload), request.seed, finish);
  note_steps_beyond_routing(workload);
  const bool has_drawn_routes = workload.mixture && workload.mixture->routes->table() == nullptr &&
                                (draws_routing || has_fused_experts(workload));
  if (has_drawn_routes && !(workload.drawing && workload.drawing->changes_passes))
    return with_drawn_routes(request, std::move(workload));
  if (request.has_seed) throw InputError("--seed needs something to draw: --cache-hit-rate or --routing");
  return workload;
}

}  // namespace api
}  // namespace offsim
