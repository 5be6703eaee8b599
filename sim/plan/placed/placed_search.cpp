#include "offsim/sim/plan/placed/placed_search.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <ranges>
#include <set>

#include "offsim/core/parallel.hpp"
#include "offsim/sim/plan/placed/expert_reads.hpp"
#include "offsim/sim/plan/placed/pool_estimate.hpp"
#include "offsim/sim/plan/placed/short_run.hpp"
#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/language/conversion.hpp"

namespace offsim::planning {
namespace {

constexpr Bytes kEndlessMemory{std::int64_t{1} << 60};
// Where a batch reads less than this share of the experts, uploading only the chosen ones is worth a try.
constexpr double kSparseShare = 0.9;

constexpr PhaseRecipe kOnCpu{};
constexpr PhaseRecipe kOnDemand{Placing::Streamed, Placing::Streamed, 1};

PhaseRecipe streamed_ahead(std::int64_t buffer_kernels) {
  return {Placing::Streamed, Placing::Streamed, buffer_kernels};
}

std::vector<std::optional<std::int64_t>> micro_batches_for(const Workload& workload) {
  constexpr std::int64_t kLargest = 32'768;  // beyond this the uploads are long hidden
  constexpr std::int64_t kSmallest = 16;
  constexpr std::int64_t kMostParts = 64;  // each takes time to simulate, and uploads the weights again
  if (why_no_ggml_passes(workload) || is_compiled(workload) || !gguf_holds_weights(workload))
    return {std::nullopt};
  // Equal parts, since a short last batch costs a whole upload.
  const std::int64_t sequences = workload.decoder->batch;
  const std::int64_t tokens = tokens_of(workload, 0, 0).count;
  std::vector<std::optional<std::int64_t>> sizes;
  for (std::int64_t parts = 1; parts < 2 * tokens; parts += parts < 4 ? 1 : parts) {
    const std::int64_t size = (tokens + parts - 1) / parts * sequences;
    if (size > std::max(kLargest, sequences)) continue;
    if (!sizes.empty() && (size < kSmallest || parts > kMostParts)) break;
    if (sizes.empty() || size != sizes.back()) sizes.emplace_back(size);
  }
  if (!has_ggml_passes(workload)) sizes.insert(sizes.begin(), std::nullopt);
  return sizes;
}

// A layer table gives the GPU's times and no arithmetic. Where the CPU would seem the faster, its time is
// unknown.
bool knows_cpu_times(const Workload& workload, const Machine& machine) {
  return std::ranges::none_of(workload.kernels,
                              [&](const Kernel& kernel) {
                                return kernel.shape.empty() && kernel.measured && kernel.bytes > Bytes(0) &&
                                       cpu_kernel_time(kernel, machine) < kernel_time(kernel, machine);
                              }) ||
         workload.decoder;
}

struct JudgedRecipe {
  Recipe recipe;
  FilledRecipe filled;
  double time = 0;  // nanoseconds, of the whole run
};

}  // namespace

// Settles one choice after another, each by simulating its alternatives.
class PlacedSearch::Descent {
 public:
  Descent(const PlacedSearch& search, std::optional<Bytes> memory, Effort effort)
      : search_(search),
        workload_(search.workload_),
        memory_(memory),
        usable_(memory ? *memory - search.margin_ : kEndlessMemory),
        effort_(effort),
        short_run_(workload_, effort) {}

  std::optional<PlacedPlan> run(Choices choices) {
    const Recipe start = search_.lean_recipe(choices);
    if (choices == Choices::Live) {
      choose_pool(start);
    } else {
      choose_all(start);
    }
    return best_ ? std::optional(std::move(best_->filled.plan)) : std::nullopt;
  }

 private:
  static Recipe changed(Recipe recipe, const std::function<void(Recipe&)>& change) {
    change(recipe);
    return recipe;
  }

  [[nodiscard]] bool leaves_experts() const {
    const ExpertReads reads(workload_);
    return std::ranges::any_of(workload_.tensors.ids(), [&](TensorId tensor) {
      return reads.layer_of(tensor) && best_->filled.plan.decode.placings[tensor] != Placing::Resident;
    });
  }

  [[nodiscard]] std::size_t layers() const {
    return workload_.decoder ? workload_.decoder->layers.size() : 0;
  }

  void choose_all(const Recipe& start) {
    choose_micro_batch(start);
    if (!best_) return;
    choose_prefill(best_->recipe);
    choose_decode(best_->recipe);
    const std::size_t host_caches = best_->recipe.host_caches;
    choose_host_caches();
    if (best_->recipe.host_caches != host_caches) choose_decode(best_->recipe);
    if (workload_.mixture && leaves_experts()) choose_pool(best_->recipe);
  }

  // Caches get device memory before weights, since the CPU attends more slowly than it multiplies.
  [[nodiscard]] std::optional<Recipe> with_room(Recipe recipe) const {
    if (search_.filler_.fill(recipe, usable_)) return recipe;
    const auto counts =
        std::views::iota(static_cast<int>(recipe.host_caches) + 1, static_cast<int>(layers()) + 1);
    const auto least = std::ranges::partition_point(counts, [&](int count) {
      recipe.host_caches = static_cast<std::size_t>(count);
      return !search_.filler_.fill(recipe, usable_);
    });
    if (least == counts.end()) return std::nullopt;
    recipe.host_caches = static_cast<std::size_t>(*least);
    return recipe;
  }

  // A long prompt may gain more from resident weights than the decoding loses.
  void choose_host_caches() {
    constexpr std::size_t kQuarters = 4;
    for (std::size_t quarter = 1; quarter <= kQuarters && !best_->filled.holds_dense; ++quarter) {
      const std::size_t count = (layers() * quarter + kQuarters - 1) / kQuarters;
      if (count <= best_->recipe.host_caches) continue;
      try_all({changed(best_->recipe, [&](Recipe& it) { it.host_caches = count; })});
      if (best_->recipe.host_caches != count) return;
    }
  }

  [[nodiscard]] bool is_sparse(std::int64_t tokens) const {
    if (!workload_.mixture) return false;
    const ExpertLayer& layer = workload_.mixture->layers.front();
    return usual_distinct_experts(layer, tokens) < kSparseShare * layer.experts;
  }

  void choose_micro_batch(const Recipe& base) {
    constexpr std::size_t kMostSizes = 6;
    if (!workload_.decoder) return try_all({base});
    std::vector<Recipe> recipes;
    std::size_t sizes = 0;
    for (const std::optional<std::int64_t> batch : search_.micro_batches_) {
      const auto with = [&](const PhaseRecipe& phase) {
        return changed(base,
                       [&](Recipe& it) { std::tie(it.micro_batch, it.prefill) = std::pair(batch, phase); });
      };
      const std::size_t before = recipes.size();
      // The first of these that leaves the caches on the device, and one that overlaps at any price.
      for (const PhaseRecipe& phase : {streamed_ahead(4), streamed_ahead(2), kOnDemand, kOnCpu}) {
        const std::optional<Recipe> recipe = with_room(with(phase));
        const bool holds_caches = recipe && recipe->host_caches == 0;
        if (holds_caches || (recipe && phase == streamed_ahead(2))) recipes.push_back(*recipe);
        if (holds_caches) break;
      }
      if (batch && recipes.size() > before && ++sizes == kMostSizes) break;
    }
    try_all(recipes);
    for (const PhaseRecipe& phase : {kOnDemand, kOnCpu}) {
      const std::optional<Recipe> lean = with_room(changed(base, [&](Recipe& it) { it.prefill = phase; }));
      if (lean && !best_) try_all({*lean});
    }
  }

  void choose_prefill(const Recipe& base) {
    if (!workload_.decoder) return;
    std::vector<Recipe> recipes;
    const auto add = [&](std::optional<PhaseRecipe> phase) {
      recipes.push_back(changed(base, [&](Recipe& it) { it.prefill = phase; }));
    };
    for (const PhaseRecipe& phase :
         {streamed_ahead(2), streamed_ahead(8), kOnCpu, PhaseRecipe{Placing::Streamed, Placing::Cpu, 2}})
      add(phase);
    if (is_sparse(base.micro_batch.value_or(tokens_of(workload_, 0, 0).count))) add(kOnDemand);
    try_all(recipes);
  }

  void choose_decode(const Recipe& base) {
    std::vector<Recipe> recipes;
    const auto add = [&](PhaseRecipe phase, Rounds rounds = {}) {
      phase.reserve = base.decode.reserve;
      const auto recipe = with_room(
          changed(base, [&](Recipe& it) { std::tie(it.decode, it.rounds) = std::pair(phase, rounds); }));
      if (recipe) recipes.push_back(*recipe);
    };
    const bool shares_dense = !best_->filled.holds_dense && search_.uses_cpu_;
    if (shares_dense) {
      add(kOnCpu);
      for (const Rounds& rounds : search_.filler_.rounds_to_try(base, best_->filled.plan))
        add(kOnCpu, rounds);
      add({Placing::Streamed, Placing::Cpu, 2});
      add({Placing::Streamed, Placing::Cpu, 1});
    }
    if (workload_.mixture && (!has_fused_experts(workload_) || ExpertReads(workload_).share_read() > 0.5)) {
      add(streamed_ahead(2));
      add(streamed_ahead(8));
    }
    try_all(recipes);
    if (!shares_dense) return;
    // More rounds spread the resident weights, which suits the prompt. A short one may run as the decoding
    // does.
    const Recipe chosen = best_->recipe;
    recipes.clear();
    const std::size_t count = chosen.rounds.count;
    for (const std::size_t other : std::set{count - count / 4, count + std::max<std::size_t>(count / 4, 3)}) {
      if (chosen.rounds.buffer > Bytes(0))
        recipes.push_back(changed(chosen, [&](Recipe& it) { it.rounds.count = other; }));
    }
    if (chosen.prefill && chosen.prefill->dense == Placing::Cpu)
      recipes.push_back(changed(chosen, [](Recipe& it) { it.prefill.reset(); }));
    try_all(recipes);
  }

  // The estimate chooses the pool's settings, and only the best are simulated.
  void choose_pool(Recipe base) {
    if (base.micro_batch && !has_fused_experts(workload_)) {  // ggml reads a list as one tensor
      if (has_ggml_passes(workload_)) return;
      base.micro_batch.reset();
    }
    base.decode.experts = Placing::Cached;
    if (base.decode.dense == Placing::Streamed) base.decode.buffer_kernels = 2;
    if (!search_.filler_.fill(base, usable_)) base.decode.buffer_kernels = 1;
    if (!search_.filler_.fill(base, usable_)) return;
    const PoolEstimate estimate(workload_, search_.filler_.machine_for(base), short_run_.steps());
    const std::vector<Eviction> evictions{Eviction::Lru, Eviction::AgedScore, Eviction::Lfu};
    settle(estimate, base, &Recipe::eviction, evictions);
    const bool uses_cpu = !base.is_live && search_.uses_cpu_;
    if (uses_cpu) settle(estimate, base, &Recipe::cpu_share, {0, 0.25, 0.5, 0.65, 0.8, 0.9, 0.97});
    settle_pool_share(estimate, base, uses_cpu);
    std::vector<Recipe> recipes{base};
    // A short prompt reads few experts, and warms the pool.
    if (base.prefill && is_sparse(workload_.decoder->prompt_tokens * workload_.decoder->batch))
      recipes.push_back(changed(base, [](Recipe& it) { it.prefill.reset(); }));
    if (base.is_live) return try_all(recipes);
    if (effort_ == Effort::Thorough && base.cpu_share > 0)
      recipes.push_back(changed(base, [](Recipe& it) { it.cpu_share = 0; }));
    // The usual choices stay, as in KTransformers, and the CPU works beside them.
    Recipe fixed = changed(base, [](Recipe& it) { it.eviction = Eviction::Static; });
    fixed.cpu_share = uses_cpu ? 1 : 0;
    const Recipe whole = changed(fixed, [](Recipe& it) { it.pool_share = 1; });
    if (estimate.on_disk(search_.filler_.fill(whole, usable_)->plan) == Bytes(0)) fixed = whole;
    if (effort_ == Effort::Thorough || !workload_.decoder) recipes.push_back(fixed);
    // The set-up fills the pool with those, and the prompt, which runs through it, shows what this text
    // chooses.
    Recipe counted = changed(fixed, [](Recipe& it) { it.eviction = Eviction::Counted; });
    counted.prefill.reset();
    if (search_.filler_.fill(counted, usable_)) {
      if (uses_cpu) settle(estimate, counted, &Recipe::cpu_share, {1, base.cpu_share});
      counted.pool_share = base.pool_share;
      if (base.pool_share < 1 || base.pools_only_disk) settle_pool_share(estimate, counted, uses_cpu);
      recipes.push_back(counted);
    }
    try_all(recipes);
  }

  template <class Value>
  double settle(const PoolEstimate& estimate, Recipe& base, Value Recipe::*member,
                const std::vector<Value>& values) const {
    std::vector<double> times(values.size());
    for_each_in_parallel(times.size(), [&](std::size_t index) {
      const Recipe recipe = changed(base, [&](Recipe& it) { it.*member = values[index]; });
      times[index] = estimate.time_of(search_.filler_.fill(recipe, usable_)->plan);
    });
    const auto least = std::ranges::min_element(times);
    base.*member = values[least - times.begin()];
    return *least;
  }

  // What a pool holds is in RAM too. So where that is short, resident layers spare the disk, and so does a
  // pool that serves only the layers on the disk.
  void settle_pool_share(const PoolEstimate& estimate, Recipe& base, bool uses_cpu) const {
    std::vector<double> shares{1, 0.75, 0.5, 0.25, 0.1, 0};
    const auto reads_disk = [&](double share) {
      const Recipe recipe = changed(base, [&](Recipe& it) { it.pool_share = share; });
      return estimate.on_disk(search_.filler_.fill(recipe, usable_)->plan) > Bytes(0);
    };
    base.pools_only_disk = false;
    const bool is_short = reads_disk(1);
    if (is_short) {
      constexpr int kParts = 128;
      const auto parts = std::views::iota(0, kParts + 1);
      const int too_large =
          *std::ranges::partition_point(parts, [&](int part) { return !reads_disk(1.0 * part / kParts); });
      if (too_large > 0) shares.push_back(1.0 * (too_large - 1) / kParts);
    }
    const double time = settle(estimate, base, &Recipe::pool_share, shares);
    if (!is_short || !uses_cpu) return;
    Recipe other = changed(base, [](Recipe& it) { it.pools_only_disk = true; });
    if (settle(estimate, other, &Recipe::pool_share, {1, 0.5}) < time) base = other;
  }

  void try_all(const std::vector<Recipe>& recipes) {
    std::vector<std::optional<JudgedRecipe>> judged(recipes.size());
    for_each_in_parallel(recipes.size(), [&](std::size_t index) { judged[index] = judge(recipes[index]); });
    for (std::optional<JudgedRecipe>& each : judged) {
      if (each && (!best_ || each->time < best_->time)) best_ = std::move(each);
    }
  }

  // Fills the recipe, and again with less of whatever the simulator finds it short of.
  [[nodiscard]] std::optional<JudgedRecipe> judge(Recipe recipe) const {
    constexpr int kAttempts = 8;
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      std::optional<FilledRecipe> filled = search_.filler_.fill(recipe, usable_);
      if (!filled || (best_ && filled->plan == best_->filled.plan)) break;
      const std::optional<FitCheck> check =
          short_run_.check(filled->plan, search_.machine_, memory_, search_.margin_);
      if (!check) break;
      if (check->fits) return JudgedRecipe{recipe, std::move(*filled), short_run_.whole_time(check->timing)};
      if (const Bytes over = std::max(check->ram_over, check->pinned_over); over > Bytes(0)) {
        if (check->timing.peak_pinned == Bytes(0) && filled->plan.homes.empty()) break;
        recipe.host_reserve = recipe.host_reserve * 4 + over * 4;
      }
      if (!check->device) continue;
      const bool in_prefill = recipe.prefill && is_prefill(workload_, check->device->stage.value_or(0));
      Bytes& reserve = in_prefill ? recipe.prefill->reserve : recipe.decode.reserve;
      reserve +=
          (in_prefill ? filled->prefill_spare : filled->decode_spare) + shortfall(*check) * (1 << attempt);
    }
    return std::nullopt;
  }

  [[nodiscard]] Bytes shortfall(const FitCheck& check) const {
    constexpr std::int64_t kCachedPart = 4;  // of the peak's excess, since a full device gives up its cache
    return std::max(
        {check.device->missing, Bytes((check.timing.peak_device - usable_).count() / kCachedPart), Bytes(1)});
  }

  const PlacedSearch& search_;
  const Workload& workload_;
  const std::optional<Bytes> memory_;
  const Bytes usable_;
  const Effort effort_;
  const ShortRun short_run_;
  std::optional<JudgedRecipe> best_;
};

PlacedSearch::PlacedSearch(const Workload& workload, const Machine& machine, Bytes margin,
                           bool knows_popularity)
    : workload_(workload),
      machine_(machine),
      margin_(margin),
      uses_cpu_(knows_cpu_times(workload, machine)),
      micro_batches_(micro_batches_for(workload)),
      filler_(workload, machine, rank_weights(workload, knows_popularity), micro_batches_) {}

Recipe PlacedSearch::lean_recipe(Choices choices) const {
  if (choices == Choices::Live) return {.decode = {Placing::Streamed, Placing::Cached, 1}, .is_live = true};
  // Resident weights in every layer let a prompt hide its uploads.
  return {.decode = uses_cpu_ ? kOnCpu : kOnDemand,
          .rounds = {workload_.decoder ? workload_.decoder->layers.size() : 1},
          .micro_batch = micro_batches_.back()};
}

std::optional<PlacedPlan> PlacedSearch::best(std::optional<Bytes> memory, Effort effort,
                                             Choices choices) const {
  return Descent(*this, memory, effort).run(choices);
}

PlacedPlan PlacedSearch::leanest(Choices choices) const {
  Recipe recipe = lean_recipe(choices);
  if (choices == Choices::All && workload_.decoder) recipe.host_caches = workload_.decoder->layers.size();
  return filler_.leanest(recipe);
}

PlacedPlan PlacedSearch::all_resident() const {
  PlacedPlan plan = all_resident_plan(workload_);
  plan.micro_batch = micro_batches_.front();
  return plan;
}

}  // namespace offsim::planning
