#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "offsim/schedules/language/placement.hpp"

// Which experts a pool holds, with no word of time. docs/language-schedules.md has the rules.
namespace offsim {

enum class Eviction : std::uint8_t {
  Lru,
  Lfu,
  Static,        // none: it holds the experts that other runs choose most, or else the first that come
  Belady,        // looks ahead
  AgedScore,     // llama.cpp's classes of decaying use
  HalvingScore,  // HybriMoE's
  Counted,       // starts as Static, and takes a miss in only if this run's tokens choose it more often
};

// Which misses run on the CPU.
enum class CpuSplit : std::uint8_t {
  Share,     // `cpu_share` of them
  Cheaper,   // each that the CPU runs sooner than it is uploaded, as in Fiddler
  Balanced,  // so many that the CPU and the uploads end together, as in HybriMoE
};

struct ExpertCacheSettings {
  Bytes size;
  std::optional<std::int64_t> slots;  // in place of `size`; either is for all pools together
  enum class Pools : std::uint8_t { One, PerLayer, PerExpertSize } pools = Pools::One;
  Eviction eviction = Eviction::Lru;
  double cpu_share = 0;      // of the misses in decoding, once the pool is full
  bool overlaps = true;      // hits run while the misses are uploaded
  std::vector<bool> layers;  // of the Mixture, which it serves; empty for all
  CpuSplit split = CpuSplit::Share;
  double upload_cost = 0;     // an upload's time, over that of one token of one expert on the CPU
  bool cpu_in_turn = false;   // the GPU waits while the CPU computes
  bool copies_back = false;   // each evicted expert
  std::int32_t prefetch = 0;  // layers ahead whose choice is guessed in decoding
  double accuracy = 0;        // the chance that a guess one layer ahead is right

  [[nodiscard]] bool looks_ahead() const {
    return eviction == Eviction::Belady || (prefetch > 0 && accuracy >= 1);
  }
};

// What to do for one call of a layer.
struct CacheLookup {
  std::vector<ExpertLoad> hits;
  std::vector<ExpertId> evicted;
  std::vector<ExpertLoad> admitted;
  std::vector<ExpertLoad> passed_over;  // misses for which there is no room: uploaded, run and dropped
  std::vector<ExpertLoad> on_cpu;
};

// The workload must outlive it. Only Belady's eviction needs routes.
class ExpertCache {
 public:
  ExpertCache(const Workload& workload, const ExpertCacheSettings& settings);
  ExpertCache(ExpertCache&&) noexcept;
  ExpertCache& operator=(ExpertCache&&) noexcept;
  ~ExpertCache();

  // `position` is the call's first token. The answer lasts until the next call. Experts that were
  // `prefetched` are misses that never go to the CPU.
  const CacheLookup& look_up(std::int32_t layer, std::int64_t position, std::span<const ExpertLoad> loads,
                             std::span<const std::int32_t> prefetched = {});

  [[nodiscard]] std::vector<ExpertId> held() const;
  [[nodiscard]] Bytes bytes() const;  // the most that it can hold
  // How many of the layer's experts it can surely hold at once.
  [[nodiscard]] std::int64_t room_for(std::int32_t layer) const;

 private:
  class Contents;
  std::unique_ptr<Contents> contents_;
};

// Over the repeated stage of the workload's own routing, with nothing lowered or prefetched.
double expected_hit_rate(const Workload& workload, const ExpertCacheSettings& settings);

// Sets the pool's size, `set_up_experts` and `run_experts`, for the tensors that are already Cached. The pool
// also has room for the experts that are passed over, prefetched or being copied back.
void add_expert_cache(Placement& placement, const Workload& workload, const ExpertCacheSettings& settings);

// Every expert Cached, and all else resident.
Placement experts_cached(const Workload& workload);

// Rejects a run whose passes, which differ with the routing, would not fit in memory once lowered.
void refuse_too_many_routed_passes(const Workload& workload);

// Whether a cache of experts is worth a row in the default sweep.
bool suits_expert_cache(const Workload& workload);

// Of the schedule expert-cache, once its size is settled.
ExpertCacheSettings expert_cache_settings(const Options& options);

}  // namespace offsim
