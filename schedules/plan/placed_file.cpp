#include "offsim/schedules/plan/placed_file.hpp"

#include <array>
#include <nlohmann/json.hpp>

#include "offsim/schedules/plan/names.hpp"

namespace offsim::planning {
namespace {

constexpr std::array<std::pair<std::string_view, Placing>, 3> kPlacingLists{
    {{"streamed", Placing::Streamed}, {"cached", Placing::Cached}, {"cpu", Placing::Cpu}}};
constexpr std::array<std::pair<std::string_view, Place>, 2> kPlacedHomeLists{
    {{"pageable", Place::Pageable}, {"disk", Place::Disk}}};

PhasePlan read_phase_plan(const Workload& workload, const Names& names, const JsonValue& json) {
  json.allow_keys({"streamed", "cached", "cpu", "buffer", "ahead", "upload_caches"});
  Claims<Placing> claims(names);
  for (const auto& [key, placing] : kPlacingLists) {
    if (const auto list = json.find(key)) claims.add(*list, placing);
  }
  PhasePlan phase;
  for (const TensorId tensor : workload.tensors.ids())
    phase.placings.add(claims.of(tensor, Placing::Resident));
  if (const auto buffer = json.find("buffer")) phase.buffer = size_in(*buffer);
  if (const auto ahead = json.find("ahead")) phase.ahead = ahead->boolean();
  if (const auto uploads = json.find("upload_caches")) phase.uploads_caches = uploads->boolean();
  return phase;
}

void read_pool(const JsonValue& json, PlacedPlan& plan) {
  if (!plan.has(Placing::Cached)) {
    for (const std::string_view key : {"pool", "eviction", "cpu_share"}) {
      if (json.find(key)) throw json[key].error("has no use, since nothing is \"cached\"; leave it out");
    }
    return;
  }
  plan.pool = size_in(json["pool"]);
  if (const auto eviction = json.find("eviction")) {
    std::vector<std::string> known;
    for (const auto& entry : plan_evictions()) known.push_back(entry.first);
    plan.eviction = plan_evictions()[eviction->choice(known)].second;
  }
  if (const auto share = json.find("cpu_share")) {
    plan.cpu_share = share->number();
    if (plan.cpu_share > 1) throw share->error("is above 1; give a share from 0 to 1");
  }
}

void read_homes(const Workload& workload, const Names& names, const JsonValue& json, PlacedPlan& plan) {
  Claims<Place> claims(names);
  for (const auto& [key, home] : kPlacedHomeLists) {
    if (const auto list = json.find(key)) claims.add(*list, home);
  }
  for (const TensorId tensor : workload.tensors.ids()) {
    const Place usual = plan.home_of(tensor);
    if (const Place home = claims.of(tensor, usual); home != usual) plan.homes[tensor] = home;
  }
}

Json phase_plan_json(const Workload& workload, const Names& names, const PhasePlan& phase) {
  Json json = Json::object();
  if (phase.buffer > Bytes(0)) json["buffer"] = phase.buffer.count();
  if (phase.ahead) json["ahead"] = true;
  if (phase.uploads_caches) json["upload_caches"] = true;
  for (const auto& [key, placing] : kPlacingLists) {
    std::vector<TensorId> tensors;
    for (const TensorId tensor : workload.tensors.ids()) {
      if (phase.placings[tensor] == placing) tensors.push_back(tensor);
    }
    if (!tensors.empty()) json[std::string(key)] = names.shortest_for(tensors);
  }
  return json;
}

}  // namespace

PlacedPlan read_placed_plan(const Workload& workload, const JsonValue& json) {
  constexpr std::int64_t kMostBatchTokens = std::int64_t{1} << 30;
  if (workload.components.size() != 1)
    throw json.error("is for a model of one component; name one, as in flux-dev/transformer");
  json.allow_keys({"prefill", "decode", "pool", "eviction", "cpu_share", "host_caches", "micro_batch",
                   "pinned", "pageable", "disk"});
  const Names names(workload, ComponentId(0));
  PlacedPlan plan{.decode = read_phase_plan(workload, names, json["decode"])};
  plan.prefill = json.find("prefill") ? read_phase_plan(workload, names, json["prefill"]) : plan.decode;
  read_pool(json, plan);
  if (const auto layers = json.find("host_caches")) {
    for (const JsonValue& layer : layers->items())
      plan.host_caches.insert(static_cast<std::size_t>(layer.integer(0, kMaxModulesOrTensors)));
  }
  if (const auto batch = json.find("micro_batch")) plan.micro_batch = batch->integer(1, kMostBatchTokens);
  if (const auto pinned = json.find("pinned")) plan.pinned = pinned->boolean();
  read_homes(workload, names, json, plan);
  return plan;
}

Json placed_plan_json(const Workload& workload, const PlacedPlan& plan) {
  const Names names(workload, ComponentId(0));
  Json json = Json::object();
  if (plan.micro_batch) json["micro_batch"] = *plan.micro_batch;
  if (!plan.pinned) json["pinned"] = false;
  if (plan.has(Placing::Cached)) {
    json["pool"] = plan.pool.count();
    json["eviction"] = name_of(plan.eviction);
    json["cpu_share"] = plan.cpu_share;
  }
  if (!plan.host_caches.empty()) json["host_caches"] = plan.host_caches;
  if (plan.prefill != plan.decode) json["prefill"] = phase_plan_json(workload, names, plan.prefill);
  json["decode"] = phase_plan_json(workload, names, plan.decode);
  for (const auto& [key, home] : kPlacedHomeLists) {
    std::vector<TensorId> tensors;
    for (const auto& [tensor, own] : plan.homes) {
      if (own == home) tensors.push_back(tensor);
    }
    if (!tensors.empty()) json[std::string(key)] = names.shortest_for(tensors);
  }
  return json;
}

}  // namespace offsim::planning
