#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "offsim/schedules/language/expert_cache.hpp"

// Which expert leaves a pool next. Experts are numbered through all layers.
namespace offsim::caching {

// What is known of each expert's uses. It outlasts evictions.
class UseHistory {
 public:
  UseHistory(const Workload& workload, Eviction eviction);

  [[nodiscard]] std::int32_t count() const { return static_cast<std::int32_t>(uses_.size()); }
  [[nodiscard]] std::int32_t number(ExpertId id) const { return first_of_layer_[id.layer] + id.expert; }
  [[nodiscard]] ExpertId id(std::int32_t expert) const {
    return {uses_[expert].layer, expert - first_of_layer_[uses_[expert].layer]};
  }

  void begin_call(std::int32_t layer, std::int64_t position, std::span<const ExpertLoad> loads,
                  std::int64_t tokens);
  void end_call(std::int32_t layer, std::int64_t tokens) { clocks_[layer] += tokens; }

  // For Eviction::Counted, whose worth is the share of tokens that choose an expert.
  void expect(std::int32_t expert, double share);  // before the run
  // Brings the worth of all the layer's experts up to date, if it has fallen behind. True if it did.
  bool refresh(std::int32_t layer);

  // As of its last use. The higher, the more it deserves a place.
  [[nodiscard]] double worth(std::int32_t expert) const { return uses_[expert].worth; }
  // Tokens that its layer has seen since.
  [[nodiscard]] std::int64_t age(std::int32_t expert) const {
    return clocks_[uses_[expert].layer] - uses_[expert].last;
  }

 private:
  struct Uses {
    std::int32_t layer = 0;
    std::int64_t last = 0;
    double worth = 0;
    double tokens = 0;                         // that chose it, of its layer's Sample
    std::vector<std::int64_t> passes_to_come;  // for Belady's eviction; the last one first
  };

  struct Sample {
    double tokens = 0;
    double at_refresh = 0;
  };

  void foresee(const Workload& workload);
  [[nodiscard]] double worth_after_use(Uses& uses, std::int32_t tokens) const;

  Eviction eviction_;
  std::vector<std::int32_t> first_of_layer_;
  std::vector<Uses> uses_;
  std::vector<std::int64_t> clocks_;     // of each layer
  std::vector<Sample> samples_;          // likewise
  std::vector<std::int64_t> positions_;  // of each pass of the run
  std::int64_t pass_ = 0;
};

// The experts of one pool that may be evicted.
class EvictionOrder {
 public:
  virtual ~EvictionOrder() = default;

  virtual void add(std::int32_t expert) = 0;  // as the most recently used
  virtual void remove(std::int32_t expert) = 0;
  [[nodiscard]] virtual std::int32_t victim() const = 0;  // there must be one
};

// One for each pool. No expert may be in two.
std::vector<std::unique_ptr<EvictionOrder>> eviction_orders(Eviction eviction, const UseHistory& history,
                                                            std::size_t pools);

}  // namespace offsim::caching
