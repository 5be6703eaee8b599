#include "offsim/sim/plan/plan_search.hpp"

#include <algorithm>

#include "offsim/schedules/varying/other_paths.hpp"
#include "offsim/sim/plan/placed/expert_reads.hpp"
#include "offsim/workloads/language/routes.hpp"

namespace offsim::planning {
namespace {

// Far from the seeds that `simulate` samples, which count up from the workload's.
constexpr std::uint32_t kSearchSeedOffset = 0x9e3779b9;

// None where passes do not vary, or where they are recorded calls of a list's experts.
std::optional<Workload> draw_to_search(const Workload& workload) {
  if (workload.drawing) return workload.drawing->draw(workload.drawing->seed + kSearchSeedOffset);
  if (!has_fused_experts(workload)) return std::nullopt;
  const auto mixture = std::make_shared<Mixture>(*workload.mixture);
  mixture->routes = drawn_routes(mixture->layers, mixture->routes->sequences(), kSearchSeedOffset);
  Workload other = workload;
  other.mixture = mixture;
  return other;
}

bool moves_nothing(const Plan& plan) {
  return plan.policy.empty() && std::ranges::all_of(plan.components, [](const ComponentPlan& own) {
           return std::ranges::all_of(own.groups,
                                      [](const WeightGroup& group) { return group.keep == Keep::Run; });
         });
}

// The passes of another draw can read other weights, and need more groups at once.
void adapt_to_draw(const Workload& workload, Plan& plan) {
  for (const ComponentId id : plan.components.ids()) {
    ComponentPlan& own = plan.components[id];
    Table<TensorId, bool> is_grouped(workload.tensors.size(), false);
    for (const WeightGroup& group : own.groups) {
      for (const TensorId tensor : group.tensors) is_grouped[tensor] = true;
    }
    for (const ModuleId module : workload.components[id].modules) {
      WeightGroup group;
      for (const TensorId tensor : workload.modules[module].tensors) {
        if (!is_grouped[tensor]) is_grouped[group.tensors.emplace_back(tensor)] = true;
      }
      if (!group.tensors.empty()) own.groups.push_back(std::move(group));
    }
    if (!groups_fit_buffer(workload, id, own, plan.arena))
      own.buffer = least_buffer(workload, id, own, plan.arena);
  }
}

}  // namespace

PlanSearch::PlanSearch(const Workload& workload, const Machine& machine, Bytes margin, Choices choices)
    : workload_(workload),
      machine_(machine),
      margin_(margin),
      choices_(choices),
      other_draw_(draw_to_search(workload)),
      seen_(other_draw_ ? *other_draw_ : workload) {
  if (!has_ggml_passes(workload)) grouped_.emplace(seen_, machine, margin);
  if (is_placeable(workload)) placed_.emplace(seen_, machine, margin, other_draw_.has_value());
}

std::optional<Trial> PlanSearch::trial_of(Plan plan, std::optional<Bytes> memory) const {
  return try_plan(workload_, std::move(plan), machine_, memory, margin_);
}

// A plan that is just too large for this draw's activations is made again for a little less.
std::optional<Trial> PlanSearch::on_own_draw(std::optional<Bytes> memory, const Finder& find) const {
  for (const double share : {1.0, 0.99, 0.95, 0.8}) {
    std::optional<Plan> plan = find(memory && share < 1 ? Bytes::rounded(memory->real() * share) : memory);
    if (!plan) break;
    if (other_draw_) adapt_to_draw(workload_, *plan);
    if (std::optional<Trial> trial = trial_of(std::move(*plan), memory); trial || !memory) return trial;
  }
  return std::nullopt;
}

bool PlanSearch::holds_weights(std::optional<Bytes> memory) const {
  return !memory || totals(workload_).weight_bytes <= *memory - margin_ - machine_.context;
}

bool PlanSearch::can_place(Choices choices) const {
  return placed_ && (choices == Choices::All || (grouped_ && workload_.mixture));
}

std::optional<Trial> PlanSearch::best_grouped(std::optional<Bytes> memory, Effort effort) const {
  // Groups move whole, so they cannot win where most of the experts are left unread.
  constexpr double kWorthGrouping = 0.5;
  if (!grouped_) return std::nullopt;
  if (placed_ && ExpertReads(workload_).share_read() < kWorthGrouping)
    return holds_weights(memory) ? trial_of(grouped_->all_resident(), memory) : std::nullopt;
  if (!other_draw_) return grouped_->best(memory, effort);
  return on_own_draw(memory, [&](std::optional<Bytes> budget) {
    std::optional<Trial> trial = grouped_->best(budget, effort);
    return trial ? std::optional(std::move(trial->plan)) : std::nullopt;
  });
}

std::optional<Trial> PlanSearch::best_placed(std::optional<Bytes> memory, Effort effort,
                                             Choices choices) const {
  if (!can_place(choices)) return std::nullopt;
  return on_own_draw(memory, [&](std::optional<Bytes> budget) {
    std::optional<PlacedPlan> placed = placed_->best(budget, effort, choices);
    return placed ? std::optional(Plan{.placed = std::move(placed)}) : std::nullopt;
  });
}

std::optional<Trial> PlanSearch::best(std::optional<Bytes> memory, Effort effort) const {
  return best_beside(best_grouped(memory, effort), memory, effort, choices_);
}

std::optional<Trial> PlanSearch::best_beside(std::optional<Trial> best, std::optional<Bytes> memory,
                                             Effort effort, Choices choices) const {
  // Another runtime's kernels can beat even a resident decoder.
  if (best && moves_nothing(best->plan) && !(workload_.decoder && choices == Choices::All)) return best;
  keep_faster(best, best_placed(memory, effort, choices));
  if (best || (!placed_ && !other_draw_)) return best;
  for (Plan& plan : leanest(choices)) keep_faster(best, trial_of(std::move(plan), memory));
  return best;
}

Plan PlanSearch::all_resident() const {
  return grouped_ ? grouped_->all_resident() : Plan{.placed = placed_->all_resident()};
}

std::vector<Plan> PlanSearch::leanest(Choices choices) const {
  std::vector<Plan> plans = grouped_ ? grouped_->leanest() : std::vector<Plan>();
  for (Plan& plan : plans) {
    if (other_draw_) adapt_to_draw(workload_, plan);
  }
  if (can_place(choices) || plans.empty())
    plans.push_back({.placed = placed_->leanest(grouped_ ? choices : Choices::All)});
  return plans;
}

}  // namespace offsim::planning
