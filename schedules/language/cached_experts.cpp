// Carries out what an ExpertCache decides.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "offsim/core/error.hpp"
#include "offsim/schedules/language/expert_cache.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/workloads/language/routes.hpp"

namespace offsim {
namespace caching {
namespace {

constexpr double kMostRoutedSteps = 6e7;  // of all passes together: a few gigabytes once lowered
constexpr double kMostStepsInASweep = 1e7;

double steps_of_run(const Workload& workload) {
  double steps = 0;
  for (const Stage& stage : workload.stages) {
    for (const PassId pass : stage.passes) steps += static_cast<double>(workload.passes[pass].steps.size());
  }
  return steps;
}

bool is_cached(const Workload& workload, const ExpertLayer& layer, const Phase& phase) {
  return std::ranges::any_of(tensors_of(workload, layer, 0),
                             [&](TensorId tensor) { return phase.placings[tensor] == Placing::Cached; });
}

// Room beside the cache, counted in experts.
struct Buffers {
  std::int64_t passing = 0;  // for misses that are not admitted
  std::int64_t call = 0;     // the most that one layer chooses in a step of decoding
  Bytes largest;
};

Buffers buffers_for(const Placement& placement, const Workload& workload, const ExpertCacheSettings& settings,
                    const ExpertCache& cache) {
  const std::vector<ExpertLayer>& layers = workload.mixture->layers;
  const bool sends_all_to_cpu = settings.split == CpuSplit::Share && settings.cpu_share >= 1 &&
                                settings.eviction != Eviction::Counted &&
                                (cache.bytes() == Bytes(0) || !cache.held().empty());
  Buffers buffers;
  for (std::int32_t layer = 0; layer < std::ssize(layers); ++layer) {
    if (!settings.layers[layer]) continue;
    for (std::int32_t expert = 0; expert < layers[layer].experts; ++expert)
      buffers.largest = std::max(buffers.largest, expert_bytes(workload, layers[layer], expert));
    const bool serves_prompt = !workload.decoder || is_cached(workload, layers[layer], placement.prefill);
    const std::int64_t room = cache.room_for(layer);
    const bool needs_sizes = room < layers[layer].experts || settings.prefetch > 0 || settings.copies_back;
    for (std::size_t stage = 0; stage < workload.stages.size(); ++stage) {
      for (std::size_t pass = 0; pass < workload.stages[stage].passes.size(); ++pass) {
        const TokenSpan tokens = tokens_of(workload, stage, pass);
        const bool is_prompt = is_prompt_position(workload, tokens.first);
        const bool is_passed_over = is_prompt_without_routing(workload, tokens.first);
        if (!needs_sizes && !is_prompt) break;
        if (is_prompt && !(serves_prompt && (needs_sizes || is_passed_over))) continue;
        const std::int64_t chosen = std::ssize(chosen_experts(workload, layer, tokens));
        if (!is_prompt) buffers.call = std::max(buffers.call, chosen);
        if (!is_prompt && sends_all_to_cpu) continue;
        const std::int64_t left = is_passed_over ? chosen : chosen - room;
        buffers.passing = std::max(buffers.passing, std::min<std::int64_t>(left, layers[layer].top_k));
      }
    }
  }
  // All of a layer's guesses may be right, and yet not be admitted.
  if (settings.prefetch > 0 && buffers.passing > 0) buffers.passing = std::max(buffers.passing, buffers.call);
  return buffers;
}

class CachedExperts {
 public:
  CachedExperts(const Workload& workload, const ExpertCacheSettings& settings, std::int64_t passing)
      : workload_(workload),
        settings_(settings),
        cache_(workload, settings),
        wave_(std::max<std::int64_t>(1, passing)),
        upload_(settings.overlaps || settings.copies_back || settings.prefetch > 0
                    ? ExpertRunner::Upload::Beside
                    : ExpertRunner::Upload::InOrder),
        guessed_(workload.mixture->layers.size()),
        guessed_for_(guessed_.size(), -1) {}

  void set_up(ExpertRunner& runner) const {
    for (const ExpertId id : cache_.held()) runner.upload(id, ExpertRunner::Upload::InOrder);
  }

  void run(ExpertRunner& runner) {
    const ExpertTurn& turn = runner.turn();
    runner.read_choice();
    const std::vector<std::int32_t> prefetched = std::exchange(guessed_[turn.layer], {});
    for (const std::int32_t expert : prefetched) {
      if (std::ranges::count(turn.loads, expert, &ExpertLoad::expert) == 0) runner.drop({turn.layer, expert});
    }
    const CacheLookup& lookup = cache_.look_up(turn.layer, turn.tokens.first, turn.loads, prefetched);
    runner.run_on_cpu(lookup.on_cpu);
    if (settings_.cpu_in_turn) runner.wait_for_cpu();
    evict(runner, lookup.evicted);

    // Those that are passed over come in waves, each of which takes the buffers of the one before.
    passing_ = lookup.passed_over;
    std::ranges::stable_partition(passing_, [&](ExpertLoad load) {
      return runner.holds({turn.layer, load.expert});
    });
    std::span<const ExpertLoad> left = passing_;
    std::span<const ExpertLoad> wave = next_wave(left);
    arriving_ = lookup.admitted;
    arriving_.insert(arriving_.end(), wave.begin(), wave.end());
    upload(runner, arriving_);
    if (settings_.prefetch > 0 && !is_prompt_position(workload_, turn.tokens.first)) prefetch(runner);
    if (settings_.overlaps) {
      runner.run_on_gpu(lookup.hits);
    } else {
      arriving_.insert(arriving_.begin(), lookup.hits.begin(), lookup.hits.end());
    }
    while (!arriving_.empty()) {
      run_on_arrival(runner, arriving_);
      for (const ExpertLoad& load : wave) runner.drop({turn.layer, load.expert});
      wave = next_wave(left);
      arriving_.assign(wave.begin(), wave.end());
      upload(runner, arriving_);
    }
  }

 private:
  std::span<const ExpertLoad> next_wave(std::span<const ExpertLoad>& left) const {
    const std::span<const ExpertLoad> wave = left.first(std::min(left.size(), wave_));
    left = left.subspan(wave.size());
    return wave;
  }

  // There are buffers for the victims of one step of decoding. A prompt's further ones leave beforehand.
  void evict(ExpertRunner& runner, std::span<const ExpertId> victims) const {
    for (const ExpertId id : victims) settings_.copies_back ? runner.copy_back(id) : runner.drop(id);
    const bool may_be_many = is_prompt_position(workload_, runner.turn().tokens.first) ||
                             victims.size() > runner.turn().loads.size();
    if (settings_.copies_back && may_be_many) runner.wait_for_copies_back();
  }

  void upload(ExpertRunner& runner, std::span<const ExpertLoad> loads) const {
    for (const ExpertLoad& load : loads) runner.upload({runner.turn().layer, load.expert}, upload_);
  }

  // A list's members have kernels of their own, so each can start when it is there.
  void run_on_arrival(ExpertRunner& runner, std::span<const ExpertLoad> loads) const {
    const std::int32_t layer = runner.turn().layer;
    const bool goes_singly = settings_.overlaps && workload_.mixture->layers[layer].fused.empty();
    for (const ExpertLoad& load : loads) {
      runner.wait({layer, load.expert});
      if (goes_singly) runner.run_on_gpu({&load, 1});
    }
    if (!goes_singly) runner.run_on_gpu(loads);
  }

  // Guesses wait in buffers of their own, so a wrong one evicts nothing.
  void prefetch(ExpertRunner& runner) {
    const ExpertTurn& turn = runner.turn();
    const auto last = static_cast<std::int32_t>(guessed_.size()) - 1;
    for (std::int32_t layer = turn.layer + 1; layer <= std::min(last, turn.layer + settings_.prefetch);
         ++layer) {
      if (!settings_.layers[layer] ||
          std::exchange(guessed_for_[layer], turn.tokens.first) == turn.tokens.first)
        continue;
      for (const std::int32_t expert :
           guess(layer, turn.tokens, std::pow(settings_.accuracy, layer - turn.layer))) {
        if (runner.holds({layer, expert})) continue;
        runner.upload({layer, expert}, ExpertRunner::Upload::Beside);
        guessed_[layer].push_back(expert);
      }
    }
    guessed_for_[turn.layer] = -1;
  }

  // Stands for a predictor. The policy cannot tell its right guesses from its wrong ones.
  std::vector<std::int32_t> guess(std::int32_t layer, TokenSpan tokens, double accuracy) {
    const std::vector<ExpertLoad> truth = chosen_experts(workload_, layer, tokens);
    const std::int32_t experts = workload_.mixture->layers[layer].experts;
    std::vector<bool> is_taken(experts);
    for (const ExpertLoad& load : truth) is_taken[load.expert] = true;
    std::int64_t others = experts - std::ssize(truth);
    std::vector<std::int32_t> guesses;
    for (const ExpertLoad& load : truth) {
      std::int32_t expert = load.expert;
      if (dice_.roll() >= accuracy && others-- > 0) {
        while (is_taken[expert]) expert = static_cast<std::int32_t>(dice_.roll() * experts);
        is_taken[expert] = true;
      }
      guesses.push_back(expert);
    }
    std::ranges::sort(guesses);
    return guesses;
  }

  const Workload& workload_;
  const ExpertCacheSettings settings_;
  ExpertCache cache_;
  const std::size_t wave_;
  const ExpertRunner::Upload upload_;
  Dice dice_{0, Dice::Purpose::Guessing};
  std::vector<std::vector<std::int32_t>> guessed_;  // for each layer: uploaded, and not in the cache
  std::vector<std::int64_t> guessed_for_;           // the token
  std::vector<ExpertLoad> passing_;
  std::vector<ExpertLoad> arriving_;
};

}  // namespace
}  // namespace caching

void add_expert_cache(Placement& placement, const Workload& workload, const ExpertCacheSettings& settings) {
  ExpertCacheSettings settled = settings;
  const std::vector<ExpertLayer>& layers = workload.mixture->layers;
  settled.layers.resize(layers.size(), true);
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    settled.layers[layer] =
        settled.layers[layer] && (caching::is_cached(workload, layers[layer], placement.decode) ||
                                  caching::is_cached(workload, layers[layer], placement.prefill));
  }
  if (std::ranges::count(settled.layers, true) == 0) return;
  refuse_too_many_routed_passes(workload);
  ExpertCacheSettings sizing = settled;
  if (sizing.eviction == Eviction::Belady) sizing.eviction = Eviction::Lru;  // the same sizes, with less work
  const ExpertCache cache(workload, sizing);
  const caching::Buffers buffers = caching::buffers_for(placement, workload, settled, cache);
  const std::int64_t calls_beside = settled.prefetch + (settled.copies_back ? 1 : 0);
  placement.prefill.expert_pool = placement.decode.expert_pool =
      cache.bytes() + buffers.largest * (buffers.passing + buffers.call * calls_beside);

  // A Placement may be lowered more than once, so each lowering starts a cache of its own.
  const auto running = std::make_shared<std::optional<caching::CachedExperts>>();
  placement.set_up_experts = [running, &workload, settled, buffers](ExpertRunner& runner) {
    running->emplace(workload, settled, buffers.passing).set_up(runner);
  };
  placement.run_experts = [running, &workload, settled, buffers](ExpertRunner& runner) {
    if (!*running) running->emplace(workload, settled, buffers.passing);  // a pool of no size is not set up
    (*running)->run(runner);
  };
}

Placement experts_cached(const Workload& workload) {
  Placement placement = all_resident(workload);
  for (const ExpertLayer& layer : workload.mixture->layers) {
    if (layer.fused.empty() && has_ggml_passes(workload)) {
      throw RejectedOptions(fmt::format(
          "ggml reads the members of {} as one tensor, so they cannot be cached; leave out GGUF's --weights",
          workload.modules[layer.module].name));
    }
    for (std::int32_t expert = 0; expert < (layer.fused.empty() ? layer.experts : 1); ++expert) {
      for (const TensorId tensor : tensors_of(workload, layer, expert))
        placement.prefill.placings[tensor] = placement.decode.placings[tensor] = Placing::Cached;
    }
  }
  return placement;
}

void refuse_too_many_routed_passes(const Workload& workload) {
  if (caching::steps_of_run(workload) <= caching::kMostRoutedSteps) return;
  throw RejectedOptions(fmt::format(
      "passes that follow the routers pass the limit of {:.0f} operations; give fewer --steps or --calls",
      caching::kMostRoutedSteps));
}

bool suits_expert_cache(const Workload& workload) {
  if (!workload.mixture || workload.components.size() > 1) return false;
  const ExpertLayer& layer = workload.mixture->layers.front();
  const TokenSpan step = tokens_of(workload, workload.repeated_stage, 0);
  return std::ssize(chosen_experts(workload, 0, step)) < layer.experts &&
         caching::steps_of_run(workload) <= caching::kMostStepsInASweep;
}

}  // namespace offsim
