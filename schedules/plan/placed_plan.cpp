#include "offsim/schedules/plan/placed_plan.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"

namespace offsim {
namespace {

std::vector<TensorId> tensors_of_all_experts(const Workload& workload, const ExpertLayer& layer) {
  std::vector<TensorId> tensors = layer.fused;
  for (std::int32_t expert = 0; layer.fused.empty() && expert < layer.experts; ++expert)
    std::ranges::copy(tensors_of(workload, layer, expert), std::back_inserter(tensors));
  return tensors;
}

// A pool serves whole layers of experts.
void check_cached_weights(const Workload& workload, const PhasePlan& phase, bool has_ggml_kernels) {
  Table<TensorId, Placing> left = phase.placings;
  for (std::size_t index = 0; workload.mixture && index < workload.mixture->layers.size(); ++index) {
    const ExpertLayer& layer = workload.mixture->layers[index];
    const std::vector<TensorId> tensors = tensors_of_all_experts(workload, layer);
    const auto is_cached = [&](TensorId tensor) { return phase.placings[tensor] == Placing::Cached; };
    if (std::ranges::none_of(tensors, is_cached)) continue;
    const std::string name = quote(workload.modules[layer.module].name);
    if (!std::ranges::all_of(tensors, is_cached))
      throw InputError(
          fmt::format("the plan caches a part of the experts of {}; name all of them, or none", name));
    if (layer.fused.empty() && has_ggml_kernels)
      throw InputError(
          fmt::format("ggml reads the members of {} as one tensor, so the plan cannot cache them", name));
    for (const TensorId tensor : tensors) left[tensor] = Placing::Resident;
  }
  if (const auto other = std::ranges::find(left, Placing::Cached); other != left.end()) {
    throw InputError(
        fmt::format("the plan caches {}, which is no expert's; name it under \"streamed\" or \"cpu\"",
                    quote(workload.tensors[TensorId(other - left.begin())].name)));
  }
}

void check_decoder_choices(const Workload& workload, const PlacedPlan& plan) {
  if (!workload.decoder && (plan.micro_batch || !plan.host_caches.empty() || plan.prefill != plan.decode)) {
    throw InputError(
        fmt::format("{} generates no text, so the plan's prefill, micro_batch and host_caches have no use; "
                    "leave them out",
                    workload.name));
  }
  if (!plan.host_caches.empty() && *plan.host_caches.rbegin() >= workload.decoder->layers.size()) {
    throw InputError(fmt::format("the plan's host_caches names layer {}, but those of {} are 0 to {}",
                                 *plan.host_caches.rbegin(), workload.name,
                                 workload.decoder->layers.size() - 1));
  }
}

}  // namespace

bool PhasePlan::has(Placing placing) const { return std::ranges::find(placings, placing) != placings.end(); }

Place PlacedPlan::home_of(TensorId tensor) const {
  const auto found = homes.find(tensor);
  return found != homes.end() ? found->second : pinned ? Place::PinnedPacked : Place::Disk;
}

PlacedPlan all_resident_plan(const Workload& workload) {
  const PhasePlan phase{Table<TensorId, Placing>(workload.tensors.size(), Placing::Resident)};
  return {.prefill = phase, .decode = phase};
}

const std::vector<std::pair<std::string, Eviction>>& plan_evictions() {
  static const std::vector<std::pair<std::string, Eviction>> evictions{{"lru", Eviction::Lru},
                                                                       {"lfu", Eviction::Lfu},
                                                                       {"aged", Eviction::AgedScore},
                                                                       {"static", Eviction::Static},
                                                                       {"counted", Eviction::Counted}};
  return evictions;
}

const std::string& name_of(Eviction eviction) {
  return std::ranges::find(plan_evictions(), eviction, &std::pair<std::string, Eviction>::second)->first;
}

std::vector<PlacedCache> caches_of(const Workload& workload, const PlacedPlan& plan) {
  std::vector<PlacedCache> caches;
  if (!plan.micro_batch && plan.host_caches.empty()) return caches;
  const std::size_t last = workload.stages.size() - 1;
  const std::int64_t tokens = tokens_of(workload, last, workload.stages[last].passes.size() - 1).end();
  Decoder decoder{.batch = workload.decoder->batch,
                  .kv_type = workload.decoder->kv_type,
                  .has_ggml_passes = workload.decoder->has_ggml_passes || plan.micro_batch};
  decoder.element_bytes = workload.decoder->element_bytes;
  for (const DecoderLayer& layer : workload.decoder->layers) {
    decoder.layers = {{.cache = layer.cache}};
    // A batch's first token still needs the window before it.
    decoder.layers.front().cache.window += plan.micro_batch.value_or(0) / decoder.batch;
    caches.push_back({cache_bytes(decoder, 0, tokens), plan.host_caches.contains(caches.size())});
  }
  return caches;
}

ExpertCacheSettings pool_settings(const Workload& workload, const PlacedPlan& plan) {
  ExpertCacheSettings settings{.size = plan.pool, .eviction = plan.eviction, .cpu_share = plan.cpu_share};
  for (const ExpertLayer& layer : workload.mixture->layers) {
    settings.layers.push_back(std::ranges::any_of(tensors_of(workload, layer, 0), [&](TensorId tensor) {
      return plan.prefill.placings[tensor] == Placing::Cached ||
             plan.decode.placings[tensor] == Placing::Cached;
    }));
  }
  return settings;
}

Placement placement_of(const Workload& workload, const PlacedPlan& plan) {
  check_decoder_choices(workload, plan);
  const auto phase_of = [&](const PhasePlan& phase) {
    check_cached_weights(workload, phase, plan.micro_batch || has_ggml_passes(workload));
    return Phase{.placings = phase.placings,
                 .stream_buffer = phase.buffer,
                 .streams_ahead = phase.ahead,
                 .uploads_caches = phase.uploads_caches};
  };
  Placement placement{.prefill = phase_of(plan.prefill),
                      .decode = phase_of(plan.decode),
                      .micro_batch = plan.micro_batch,
                      .caches = caches_of(workload, plan),
                      .home = plan.pinned ? Place::PinnedPacked : Place::Disk,
                      .other_homes = plan.homes,
                      .pins_handover = plan.pinned};
  if (plan.has(Placing::Cached)) add_expert_cache(placement, workload, pool_settings(workload, plan));
  return placement;
}

std::optional<std::string> why_not_live(const PlacedPlan& plan) {
  if (plan.micro_batch) return "the plan is for ggml's kernels, and offsim.apply runs PyTorch's";
  if (plan.has(Placing::Cpu) || plan.cpu_share > 0 || !plan.host_caches.empty())
    return "the plan computes on the CPU, which offsim.apply does not";
  if (plan.prefill != plan.decode)
    return "the plan moves weights between the prompt and the decoding, which offsim.apply does not";
  if (!plan.homes.empty()) return "the plan pins a part of its weights, and offsim.apply pins all or none";
  if (plan.eviction == Eviction::Static || plan.eviction == Eviction::Counted)
    return "the plan's pool needs a profile of other runs, which offsim.apply lacks";
  return std::nullopt;
}

}  // namespace offsim
