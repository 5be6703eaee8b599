#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "offsim/schedules/language/expert_cache.hpp"

// The plan of a language model or a mixture of experts. docs/plan-files.md says what each decision means.
namespace offsim {

struct PhasePlan {
  Table<TensorId, Placing> placings;  // never OverLink
  Bytes buffer;                       // for streamed weights
  bool ahead = false;                 // see Phase::streams_ahead
  bool uploads_caches = false;        // those on the host, for their attention
  bool operator==(const PhasePlan&) const = default;

  [[nodiscard]] bool has(Placing placing) const;
};

// For a workload of one component.
struct PlacedPlan {
  PhasePlan prefill;  // counts only where the workload has a Decoder
  PhasePlan decode;
  Bytes pool;                         // for the experts that are Cached
  Eviction eviction = Eviction::Lru;  // one that needs no foresight
  double cpu_share = 0;               // of the pool's misses
  std::set<std::size_t> host_caches;  // the layers whose key-value cache is in RAM
  // If set, the kernels are ggml's, and the prompt is cut into batches of this many tokens.
  std::optional<std::int64_t> micro_batch;
  bool pinned = true;  // otherwise nothing is, and weights that are not resident stay in the mapped file
  std::map<TensorId, Place> homes;  // of the weights that wait elsewhere: Pageable or Disk
  bool operator==(const PlacedPlan&) const = default;

  [[nodiscard]] bool has(Placing placing) const { return prefill.has(placing) || decode.has(placing); }
  [[nodiscard]] Place home_of(TensorId tensor) const;
};

PlacedPlan all_resident_plan(const Workload& workload);

// Those that a plan may use, and their names in a file.
const std::vector<std::pair<std::string, Eviction>>& plan_evictions();
const std::string& name_of(Eviction eviction);

// Of each layer, where they are allocated whole; empty where they grow as in the passes.
std::vector<PlacedCache> caches_of(const Workload& workload, const PlacedPlan& plan);

ExpertCacheSettings pool_settings(const Workload& workload, const PlacedPlan& plan);

// Throws InputError where the plan does not suit the workload, as when it caches what is no expert.
Placement placement_of(const Workload& workload, const PlacedPlan& plan);

// Why hooks on a live PyTorch model cannot follow it; none if they can.
std::optional<std::string> why_not_live(const PlacedPlan& plan);

}  // namespace offsim
