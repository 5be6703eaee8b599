#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/language/cache_growth.hpp"

namespace offsim {
namespace {

// Refiners prepare the inputs, and no cache covers them.
std::set<ModuleId> cached_blocks(const Workload& workload, ComponentId component) {
  std::set<ModuleId> blocks;
  for (const ModuleId block : main_blocks(workload, component)) {
    if (workload.modules[block].name.find("refiner") == std::string::npos) blocks.insert(block);
  }
  return blocks;
}

std::vector<StepRange> block_calls_in(const Pass& pass, const std::set<ModuleId>& blocks) {
  std::vector<StepRange> calls;
  std::size_t depth = 0;
  for (std::size_t at = 0; at < pass.steps.size(); ++at) {
    if (const auto* enter = std::get_if<step::Enter>(&pass.steps[at])) {
      if (depth == 0 && !blocks.contains(enter->module)) continue;
      if (depth++ == 0) calls.push_back({.begin = at});
    } else if (std::holds_alternative<step::Exit>(pass.steps[at]) && depth > 0) {
      if (--depth == 0) calls.back().end = at + 1;
    }
  }
  return calls;
}

// What a block returns is still alive when it ends. The largest such tensor is taken as the hidden state.
Bytes hidden_state_bytes(const Pass& pass, StepRange call) {
  std::map<std::int32_t, Bytes> alive;
  for (std::size_t at = call.begin; at < call.end; ++at) {
    if (const auto* allocate = std::get_if<step::Allocate>(&pass.steps[at]))
      alive[allocate->slot] = allocate->bytes;
    if (const auto* free = std::get_if<step::Free>(&pass.steps[at])) alive.erase(free->slot);
  }
  Bytes largest;
  for (const auto& entry : alive) largest = std::max(largest, entry.second);
  return largest;
}

class CachedPasses {
 public:
  CachedPasses(Workload& workload, const StepCache& cache) : workload_(workload), cache_(cache) {}

  // Turns the recorded pass into a miss, and returns its hit.
  PassId hit_of(PassId id, const std::set<ModuleId>& blocks, const std::string& stage) {
    if (hits_.contains(id)) return hits_[id];
    const Pass recorded = workload_.passes[id];
    const std::vector<StepRange> calls = block_calls_in(recorded, blocks);
    if (calls.size() <= cache_.front + cache_.back) {
      throw InputError(fmt::format(
          "{} calls {} blocks, and the cache always runs {}, which leaves none to skip; lower --cache-blocks",
          stage, calls.size(), cache_.front + cache_.back));
    }
    const std::vector<StepRange> covered(calls.begin() + static_cast<std::ptrdiff_t>(cache_.front),
                                         calls.end() - static_cast<std::ptrdiff_t>(cache_.back));
    std::vector<bool> skipped(recorded.steps.size(), false);
    workload_.passes[id] = with_cache(recorded, covered, skipped);
    if (cache_.calls_blocks) {
      for (const StepRange call : covered) mark_skipped(recorded, {call.begin + 1, call.end - 1}, skipped);
    } else {
      mark_skipped(recorded, {covered.front().begin, covered.back().end}, skipped);
    }
    return hits_[id] = workload_.passes.add(with_cache(recorded, covered, skipped));
  }

 private:
  Pass with_cache(const Pass& recorded, const std::vector<StepRange>& covered,
                  const std::vector<bool>& skipped) {
    const Bytes hidden = hidden_state_bytes(recorded, covered.back());
    const bool holds_state = hidden > Bytes(0);
    const std::int32_t slot = first_unused_slot(recorded);
    Pass pass{.entry = recorded.entry};
    if (holds_state) {
      const auto tensors = cache_.kept * static_cast<std::int64_t>(cache_.passes_per_step);
      pass.steps.emplace_back(step::Allocate{slot, hidden * tensors});
    }
    for (std::size_t at = 0; at < recorded.steps.size(); ++at) {
      if (at == covered.front().begin && cache_.syncs) pass.steps.emplace_back(step::Sync{});
      if (!skipped[at]) pass.steps.push_back(recorded.steps[at]);
      if (at + 1 == covered.back().end && holds_state)
        pass.steps.emplace_back(step::Run{residual_kernel(hidden), {}});
    }
    if (holds_state) pass.steps.emplace_back(step::Free{slot});
    return pass;
  }

  // A miss subtracts to store the residual, and a hit adds it. Either reads two tensors and writes one.
  KernelId residual_kernel(Bytes hidden) {
    const auto [entry, added] = residual_kernels_.try_emplace(hidden);
    if (added) {
      entry->second = workload_.kernels.add(
          {.op = "add", .dtype = "bfloat16", .shape = {hidden.count() / 2}, .bytes = hidden * 3});
    }
    return entry->second;
  }

  Workload& workload_;
  const StepCache& cache_;
  std::map<PassId, PassId> hits_;
  std::map<Bytes, KernelId> residual_kernels_;
};

}  // namespace

StepCache step_cache_of(std::string_view method) {
  // From TeaCache's forward for FLUX, diffusers' first_block_cache.py and mag_cache.py, and DBCache's
  // defaults.
  const std::vector<StepCache> methods{{.method = "teacache", .kept = 2},
                                       {.method = "first-block", .front = 1, .kept = 3},
                                       {.method = "magcache", .syncs = false},
                                       {.method = "cache-dit", .front = 8, .warm_up = 8, .kept = 2}};
  std::vector<std::string> names;
  for (const StepCache& cache : methods) {
    if (cache.method == method) return cache;
    names.push_back(cache.method);
  }
  throw unknown_name("--cache method", method, names);
}

CacheHits add_step_cache(Workload& workload, const StepCache& cache, std::uint32_t seed) {
  stop_cache_growth(workload);
  const auto count = static_cast<std::size_t>(passes_from_first_step(workload));
  const bool spans_stages = takes_turns(workload);
  const std::size_t warm = cache.warm_up * cache.passes_per_step;
  if (count <= warm) {
    throw InputError(fmt::format("the cache warms up for {} step(s), and {} has no more; give more --steps",
                                 cache.warm_up, workload.name));
  }
  Dice dice(seed, Dice::Purpose::Cache);
  CachedPasses cached(workload, cache);
  CacheHits tally;
  for (const ComponentId component : denoisers_among(workload, workload.components.ids())) {
    const std::set<ModuleId> blocks = cached_blocks(workload, component);
    std::size_t index = 0;  // of the pass, from the cache's start
    std::size_t call = 0;
    bool hits = false;
    for (Stage& stage : workload.stages) {
      if (stage.component != component) continue;
      if (std::exchange(call, stage.call) != stage.call || !spans_stages) index = 0;
      if (blocks.empty())
        throw InputError(fmt::format("{} has no blocks that a step cache could skip", stage.name));
      for (PassId& pass : stage.passes) {
        if (index % cache.passes_per_step == 0) {
          const std::size_t step = index / cache.passes_per_step;
          hits =
              step >= cache.warm_up && (cache.pattern.empty() ? dice.roll() < cache.hit_rate
                                                              : cache.pattern[step % cache.pattern.size()]);
          tally.hits += hits ? 1 : 0;
          ++tally.steps;
        }
        const PassId hit = cached.hit_of(pass, blocks, stage.name);
        if (hits) pass = hit;
        ++index;
      }
    }
  }
  // Drawn hits never settle into a cycle, so their steady period is all that follows the warm-up.
  const std::size_t cycle = std::lcm(workload.period, cache.pattern.size() * cache.passes_per_step);
  workload.period = cache.pattern.empty() ? count - warm : std::min(cycle, count - warm);
  workload.period = std::min(workload.period, workload.stages[workload.repeated_stage].passes.size());
  mark_decided_at_run_time(workload);
  return tally;
}

}  // namespace offsim
