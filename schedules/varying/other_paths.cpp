#include "offsim/schedules/varying/other_paths.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "offsim/core/progress.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/language/routes.hpp"

namespace offsim {
namespace {

constexpr std::size_t kStepsOfEveryPattern = 4;  // after the warm-up; all 16 patterns of these are tried
constexpr std::size_t kMostSinglePasses = 16;
// Every pattern of five steps stands in this once, a de Bruijn sequence, and then come longer runs of hits.
constexpr std::string_view kLongPattern = "mmmmmhmmmhhmmhmhmmhhhmhmhhmhhhhhmmmmhhhhhhmhhhhhhhmhhhhhhhhm";

std::size_t repeated_passes(const Workload& workload) {
  return workload.stages[workload.repeated_stage].passes.size();
}

// What the steps after the warm-up do.
std::vector<std::string> patterns_to_check(std::size_t free_steps) {
  const std::size_t length = std::min(free_steps, kStepsOfEveryPattern);
  std::vector<std::string> patterns;
  for (std::size_t bits = 0; bits < std::size_t{1} << length; ++bits) {
    std::string& pattern = patterns.emplace_back();
    for (std::size_t step = 0; step < length; ++step) pattern += (bits >> step & 1) != 0 ? 'h' : 'm';
  }
  if (free_steps > length) patterns.emplace_back(kLongPattern);
  return patterns;
}

OtherPath cache_path(Workload workload, StepCache cache, const std::string& free_steps) {
  const std::string letters = std::string(cache.warm_up, 'm') + free_steps;
  for (const char letter : letters) cache.pattern.push_back(letter == 'h');
  const auto per_step = static_cast<std::int64_t>(cache.passes_per_step);
  if (takes_turns(workload)) {
    set_denoising_steps(workload, std::ssize(letters), per_step);
  } else {
    set_steps(workload, std::ssize(letters) * per_step);
  }
  add_step_cache(workload, cache, 0);
  return {fmt::format("where the cache's steps go {}", letters), std::move(workload)};
}

// A runtime may trace its first pass and prefetch in that order ever after, so that pass comes in each form.
std::vector<OtherPath> routing_paths(const Workload& undrawn, Routing routing) {
  const std::size_t choices = count_turns(undrawn, routing);
  const bool is_one_pass = repeated_passes(undrawn) == 1;
  std::set<std::size_t> first_turns{0, choices / 2, choices - 1};
  for (std::size_t turn = 0; is_one_pass && turn < choices; turn += choices / kMostSinglePasses + 1)
    first_turns.insert(turn);
  std::vector<OtherPath> paths;
  for (const std::size_t first : first_turns) {
    Workload workload = undrawn;
    if (!is_one_pass) set_steps(workload, static_cast<std::int64_t>(choices + 2));
    routing.first_turn = first;
    draw_routing(workload, routing, 0);
    paths.push_back({"where the routers choose other experts", std::move(workload)});
  }
  return paths;
}

// The built-in policies treat all fused experts alike, so one draw shows their hazards.
bool may_differ_on_other_paths(const Drawing& drawing, const Program& program) {
  const auto reads_experts = [](const Body& body) { return body.experts_read > 0; };
  return drawing.changes_passes ||
         (program.source->own_policy() != nullptr && std::ranges::any_of(program.bodies, reads_experts));
}

}  // namespace

const std::vector<OtherPath>& Drawing::other_paths() const {
  std::call_once(listing, [&] { listed = list_other_paths(); });
  return listed;
}

std::vector<OtherPath> paths_of_fused_experts(const Workload& workload) {
  RouteTable table = routes_in_turns(workload);
  Workload path = workload;
  set_steps(path, table.steps);
  set_routes(path, std::move(table), passes_before_steps(path));
  return {{"where the routers choose other experts", std::move(path)}};
}

std::vector<OtherPath> paths_to_check(const Workload& undrawn, const std::optional<Routing>& routing,
                                      const std::optional<StepCache>& cache,
                                      const std::function<void(Workload&)>& finish) {
  std::vector<OtherPath> paths;
  if (routing && !routing->table && has_rerouted_lists(undrawn)) paths = routing_paths(undrawn, *routing);
  for (OtherPath& path : paths) {
    if (!cache) break;
    StepCache missing = *cache;  // a hit would hide the routers' choices
    missing.warm_up = 0;
    missing.pattern = {false};
    add_step_cache(path.workload, missing, 0);
  }
  if (cache && cache->pattern.empty() && cache->hit_rate > 0 && cache->hit_rate < 1) {
    const std::size_t steps =
        (static_cast<std::size_t>(passes_from_first_step(undrawn)) + cache->passes_per_step - 1) /
        cache->passes_per_step;
    Workload routed = undrawn;
    if (routing) {
      set_steps(routed, static_cast<std::int64_t>(undrawn.period));
      draw_routing(routed, *routing, 0);
    }
    for (const std::string& pattern : patterns_to_check(steps - cache->warm_up))
      paths.push_back(cache_path(routed, *cache, pattern));
  }
  for (OtherPath& path : paths) finish(path.workload);
  return paths;
}

std::vector<Hazard> find_hazards_on_any_path(const Workload& workload, const Program& program) {
  std::vector<Hazard> hazards = find_hazards(workload, program);
  if (!workload.drawing || !program.source || !may_differ_on_other_paths(*workload.drawing, program))
    return hazards;
  std::set<std::tuple<HazardKind, std::string, std::string>> known;
  const auto is_new = [&](const Hazard& it) {
    return known.emplace(it.kind, it.component, it.tensor).second;
  };
  std::ranges::for_each(hazards, is_new);
  for (const OtherPath& path : workload.drawing->other_paths()) {
    check_interrupt();
    for (Hazard& hazard : find_hazards(path.workload, lower(path.workload, *program.source))) {
      if (!is_new(hazard)) continue;
      hazard.message = fmt::format("{}, {}", path.label, hazard.message);
      hazards.push_back(std::move(hazard));
    }
  }
  return hazards;
}

}  // namespace offsim
