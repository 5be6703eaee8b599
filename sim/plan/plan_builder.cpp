#include "offsim/sim/plan/plan_builder.hpp"

#include <map>

#include "offsim/core/error.hpp"

namespace offsim::planning {
namespace {

// A plan that counts on the allocator giving up its cache must gain this much.
constexpr double kWorthTightening = 0.002;

bool is_coarse(const std::vector<Profile>& profiles) {
  return profiles.size() == 1 && profiles.front().items.size() <= kFewItems;
}

}  // namespace

std::optional<Trial> PlanBuilder::trial_of(Plan plan, std::optional<Bytes> memory) const {
  return try_plan(workload_, std::move(plan), machine_, memory, margin_);
}

std::vector<Plan> PlanBuilder::leanest() const {
  std::vector<Plan> plans{drafter_.leanest()};
  // These move single tensors, and leave cached blocks to the next stage, which can save a little more.
  for (const char* policy : {"diffusers:offload_type=leaf_level", "accelerate-sequential"}) {
    Plan plan{.policy = policy};
    try {
      if (find_hazards(workload_, lower_plan(workload_, plan)).empty()) plans.push_back(std::move(plan));
    } catch (const RejectedOptions&) {
      continue;
    }
  }
  return plans;
}

// Drafts a plan, and again with less of whatever the simulator finds it short of.
std::optional<Trial> PlanBuilder::make_fit(DraftOptions& options, Bytes memory, Effort effort) const {
  constexpr int kDrafts = 12;
  std::map<const Bytes*, std::int64_t> shortages;  // one that comes back is met with more each time
  const auto enlarge = [&](Bytes& reserve, Bytes missing) {
    if (missing > Bytes(0)) reserve += missing * ++shortages[&reserve];
  };
  for (int number = 0; number < kDrafts; ++number) {
    std::optional<Plan> plan = drafter_.draft(options, memory - margin_ - machine_.context, effort);
    std::shared_ptr<const Program> program = plan ? lower_if_accepted(workload_, *plan) : nullptr;
    if (!program) break;
    FitCheck check = check_fit(workload_, *program, machine_, memory, margin_);
    if (check.fits) return Trial{std::move(*plan), std::move(check.timing), std::move(program)};
    if (!check.device && check.ram_over + check.pinned_over == Bytes(0)) break;
    for (std::size_t index = 0; check.device && index < options.packings.size(); ++index) {
      const std::optional<std::size_t> stage = check.device->stage;
      if (stage && workload_.stages[*stage].component != ComponentId(index)) continue;
      if (options.packings[index] == Packing::Lean) return std::nullopt;
      enlarge(options.device_reserve[index], check.device->missing);
    }
    enlarge(options.pinned_reserve, check.pinned_over);
    if (check.ram_over > Bytes(0) && std::exchange(options.mapped, true))
      enlarge(options.ram_reserve, check.ram_over);
  }
  return std::nullopt;
}

std::optional<Trial> PlanBuilder::best_offloaded(Bytes memory, Effort effort) const {
  const std::vector<Profile>& profiles = drafter_.profiles();
  double compute = 0;
  for (const Profile& profile : profiles) compute += profile.pass_time * static_cast<double>(profile.calls);
  DraftOptions first = drafter_.first_options();
  DraftOptions chosen = first;
  std::optional<Trial> best;
  const auto attempt = [&](DraftOptions options, Effort own_effort, double handicap = 1) {
    std::optional<Trial> trial = make_fit(options, memory, own_effort);
    if (!trial || (best && handicap * trial->timing.total.real() >= best->timing.total.real())) return false;
    best = std::move(trial);
    chosen = std::move(options);
    return true;
  };
  const auto can_gain = [&] {
    return !best || best->timing.total.real() >= (1 + kWorthTightening) * compute;
  };
  // Small models are cheap to search, and a short search would misjudge the choices.
  const Effort screening = is_coarse(profiles) ? effort : Effort::Quick;

  attempt(first, screening);
  const auto can_tighten = [](const Profile& one) { return one.activations.least < one.activations.roomy; };
  if (can_gain() && std::ranges::any_of(profiles, can_tighten)) {
    DraftOptions tight = first;
    std::ranges::fill(tight.packings, Packing::Tight);
    if (attempt(tight, screening, 1 + kWorthTightening)) first = tight;
  }
  const auto vary = [&](const auto& change) {
    DraftOptions options = first;
    change(options);
    if (can_gain())
      attempt(options, screening, options.packings == first.packings ? 1 : 1 + kWorthTightening);
  };
  if (profiles.size() > 1 && effort == Effort::Thorough) {
    for (const std::int64_t items : {1, 8})
      vary([&](DraftOptions& options) { options.buffer_items = items; });
  }
  // With too little room to spare, the allocator gives up its cache in every pass, which stalls the device.
  const Profile& main = profiles[workload_.stages[workload_.repeated_stage].component.index];
  const Bytes slack = main.activations.roomy - main.activations.least;
  for (const std::int64_t fraction : {16, 4, 2}) {
    if (effort == Effort::Quick || slack <= Bytes(0)) break;
    vary([&](DraftOptions& options) {
      std::ranges::fill(options.packings, Packing::Tight);
      options.device_reserve[main.component.index] = Bytes(slack.count() / fraction);
    });
  }
  const auto is_repeated = [](const Profile& profile) { return profile.calls > profile.stages; };
  if (first.mapped && std::ranges::count_if(profiles, is_repeated) > 1)
    vary([](DraftOptions& options) { options.cached = true; });
  if (best && screening != effort) attempt(chosen, effort);
  // Without an arena, a few large layers need not land at the same addresses in every pass.
  if (can_gain() && is_coarse(profiles) && profiles.front().calls > 1) {
    first.arena = false;
    first.turns = effort == Effort::Thorough && profiles.front().passes.size() == 1;
    attempt(first, effort, 1 + kWorthTightening);
  }
  if (best && effort == Effort::Thorough) start_stages_early(*best, memory);
  return best;
}

void PlanBuilder::start_stages_early(Trial& trial, Bytes memory) const {
  std::vector<bool> tried(workload_.components.size(), false);
  for (std::size_t stage = 1; stage < workload_.stages.size(); ++stage) {
    const ComponentId id = workload_.stages[stage].component;
    const auto moves = [](const WeightGroup& group) { return group.keep != Keep::Run; };
    if (id == workload_.stages[stage - 1].component || tried[id.index] || trial.plan.components[id].pooled ||
        std::ranges::none_of(trial.plan.components[id].groups, moves))
      continue;
    tried[id.index] = true;
    Plan plan = trial.plan;
    plan.components[id].early = true;
    std::optional<Trial> early = trial_of(std::move(plan), memory);
    if (early && early->timing.total < trial.timing.total) trial = std::move(*early);
  }
}

std::optional<Trial> PlanBuilder::best(std::optional<Bytes> memory, Effort effort) const {
  Bytes weights;
  for (const Profile& profile : drafter_.profiles()) weights += profile.footprint + profile.fixed_footprint;
  if (!memory || weights <= *memory - margin_ - machine_.context) {
    if (std::optional<Trial> trial = trial_of(all_resident(), memory)) return trial;
  }
  std::optional<Trial> best = memory ? best_offloaded(*memory, effort) : std::nullopt;
  if (best) return best;
  for (Plan& plan : leanest()) keep_faster(best, trial_of(std::move(plan), memory));
  return best;
}

}  // namespace offsim::planning
