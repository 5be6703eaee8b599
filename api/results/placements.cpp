#include "offsim/api/results/placements.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/sim/plan/placed/expert_reads.hpp"

namespace offsim {
inline namespace api {
namespace {

// Such as "resident", or "resident+cpu" where a layer is split; null for no tensors.
Json places_of_tensors(const PhasePlan& phase, const std::vector<TensorId>& tensors) {
  constexpr std::array<std::pair<Placing, const char*>, 4> kNames{{{Placing::Resident, "resident"},
                                                                   {Placing::Streamed, "streamed"},
                                                                   {Placing::Cached, "cached"},
                                                                   {Placing::Cpu, "cpu"}}};
  std::vector<std::string> names;
  for (const auto& entry : kNames) {
    if (std::ranges::any_of(tensors, [&](TensorId tensor) { return phase.placings[tensor] == entry.first; }))
      names.emplace_back(entry.second);
  }
  return names.empty() ? Json() : Json(join(names, "+"));
}

struct NamedTensors {
  std::string name;
  std::vector<TensorId> tensors;
  std::optional<std::size_t> cache;
};

std::vector<NamedTensors> layers_to_show(const Workload& workload, const planning::ExpertReads& reads) {
  std::vector<NamedTensors> layers;
  if (!workload.decoder) {
    for (std::size_t layer = 0; workload.mixture && layer < workload.mixture->layers.size(); ++layer)
      layers.push_back({std::to_string(layer)});
    layers.push_back({"others"});
    for (const TensorId tensor : workload.tensors.ids())
      layers[reads.layer_of(tensor).value_or(layers.size() - 1)].tensors.push_back(tensor);
    return layers;
  }
  const auto add = [&](std::string name, const std::vector<DecoderWeight>& weights) {
    layers.push_back({std::move(name)});
    for (const DecoderWeight& weight : weights) layers.back().tensors.push_back(weight.tensor);
  };
  add("input", workload.decoder->input);
  for (std::size_t index = 0; index < workload.decoder->layers.size(); ++index) {
    const DecoderLayer& layer = workload.decoder->layers[index];
    add(std::to_string(index), layer.weights);
    if (layer.cache.kind != CacheKind::None) layers.back().cache = index;
  }
  add("output", workload.decoder->output);
  return layers;
}

}  // namespace

Json placement_fields(const Workload& workload, const PlacedPlan& plan) {
  const planning::ExpertReads reads(workload);
  Json layers = Json::array();
  for (const NamedTensors& layer : layers_to_show(workload, reads)) {
    std::vector<TensorId> dense;
    std::vector<TensorId> experts;
    for (const TensorId tensor : layer.tensors) (reads.layer_of(tensor) ? experts : dense).push_back(tensor);
    const auto in_prefill = [&](const std::vector<TensorId>& tensors) {
      return workload.decoder ? places_of_tensors(plan.prefill, tensors) : Json();
    };
    layers.push_back(
        {{"name", layer.name},
         {"prefill_dense", in_prefill(dense)},
         {"prefill_experts", in_prefill(experts)},
         {"decode_dense", places_of_tensors(plan.decode, dense)},
         {"decode_experts", places_of_tensors(plan.decode, experts)},
         {"cache",
          layer.cache ? Json(plan.host_caches.contains(*layer.cache) ? "cpu" : "resident") : Json()}});
  }
  const auto bytes_in = [&](Place home) {
    Bytes sum;
    for (const TensorId tensor : workload.tensors.ids()) {
      const bool stays = plan.prefill.placings[tensor] == Placing::Resident &&
                         plan.decode.placings[tensor] == Placing::Resident;
      if (!stays && plan.home_of(tensor) == home) sum += workload.tensors[tensor].bytes;
    }
    return sum.count();
  };
  const bool has_pool = plan.has(Placing::Cached);
  return {{"micro_batch", plan.micro_batch ? Json(*plan.micro_batch) : Json()},
          {"prefill_buffer_bytes", plan.prefill.buffer.count()},
          {"decode_buffer_bytes", plan.decode.buffer.count()},
          {"pool_bytes", plan.pool.count()},
          {"eviction", has_pool ? Json(name_of(plan.eviction)) : Json()},
          {"cpu_share", has_pool ? Json(plan.cpu_share) : Json()},
          {"pinned", plan.pinned},
          {"pageable_bytes", bytes_in(Place::Pageable)},
          {"disk_bytes", bytes_in(Place::Disk)},
          {"layers", std::move(layers)}};
}

}  // namespace api
}  // namespace offsim
