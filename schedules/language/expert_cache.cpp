#include "offsim/schedules/language/expert_cache.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <tuple>
#include <utility>

#include "offsim/schedules/language/eviction_order.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/workloads/language/routes.hpp"

namespace offsim {

class ExpertCache::Contents {
 public:
  Contents(const Workload& workload, const ExpertCacheSettings& settings)
      : workload_(workload),
        layers_(workload.mixture->layers),
        settings_(settings),
        history_(workload, settings.eviction),
        experts_(history_.count()),
        pool_of_(layers_.size()),
        share_carried_(layers_.size()) {
    make_pools();
    divide_capacity();
    orders_ = caching::eviction_orders(settings.eviction, history_, pools_.size());
    if (is_selective()) fill_with_usual_choices();
  }

  const CacheLookup& look_up(std::int32_t layer, std::int64_t position, std::span<const ExpertLoad> loads,
                             std::span<const std::int32_t> prefetched) {
    layer_ = layer;
    for (auto* list : {&answer_.hits, &answer_.admitted, &answer_.passed_over, &answer_.on_cpu, &misses_})
      list->clear();
    answer_.evicted.clear();
    for (const ExpertLoad& load : loads) (expert(load).is_held ? answer_.hits : misses_).push_back(load);
    const bool is_counted = !is_prompt_without_routing(workload_, position);
    if (!is_counted) {
      send_to_cpu(true, prefetched);
      answer_.passed_over = misses_;
      return answer_;
    }
    std::int64_t choices = 0;
    for (const ExpertLoad& load : loads) choices += load.tokens;
    const std::int64_t tokens = std::max<std::int64_t>(1, choices / std::max(1, layers_[layer].top_k));
    history_.begin_call(layer, position, loads, tokens);
    std::vector<ExpertLoad> deserving;
    if (settings_.eviction == Eviction::Counted) deserving = take_deserving();
    send_to_cpu(is_prompt_position(workload_, position), prefetched);
    if (settings_.eviction == Eviction::Counted) answer_.passed_over = std::exchange(misses_, deserving);
    admit();
    history_.end_call(layer, tokens);
    return answer_;
  }

  [[nodiscard]] std::vector<ExpertId> held() const {
    std::vector<ExpertId> ids;
    for (std::int32_t number = 0; number < history_.count(); ++number) {
      if (experts_[number].is_held) ids.push_back(history_.id(number));
    }
    return ids;
  }

  [[nodiscard]] Bytes bytes() const {
    Bytes sum;
    for (const Pool& pool : pools_)
      sum += std::min(pool.all_bytes, settings_.slots ? pool.largest * pool.capacity : Bytes(pool.capacity));
    return sum;
  }

  [[nodiscard]] std::int64_t room_for(std::int32_t layer) const {
    const Pool& pool = pools_[pool_of_[layer]];
    if (pool.capacity > 0 && pool.capacity == pool.all_cost) return layers_[layer].experts;
    return is_selective() ? 0 : pool.capacity / std::max<std::int64_t>(1, pool.dearest);
  }

 private:
  // Costs and capacities count slots or bytes, as the settings do.
  struct Expert {
    std::int64_t cost = 1;
    bool is_held = false;
  };
  struct Pool {
    std::int64_t capacity = 0;
    std::int64_t used = 0;
    std::int64_t all_cost = 0;
    std::int64_t dearest = 0;
    Bytes all_bytes;
    Bytes largest;
  };

  // It starts full, and turns misses away.
  [[nodiscard]] bool is_selective() const {
    return settings_.eviction == Eviction::Static || settings_.eviction == Eviction::Counted;
  }

  [[nodiscard]] bool has_room_for_a_miss() {
    const Pool& pool = pools_[pool_of_[layer_]];
    return std::ranges::any_of(
        misses_, [&](ExpertLoad load) { return pool.used + expert(load).cost <= pool.capacity; });
  }

  [[nodiscard]] std::int32_t number(ExpertLoad load) const { return history_.number({layer_, load.expert}); }
  Expert& expert(ExpertLoad load) { return experts_[number(load)]; }

  // The first pool is for the layers that it does not serve, and stays empty.
  void make_pools() {
    using enum ExpertCacheSettings::Pools;
    pools_.emplace_back();
    std::map<std::int64_t, std::size_t> pools_by_key;
    for (std::int32_t layer = 0; layer < std::ssize(layers_); ++layer) {
      if (!settings_.layers.empty() && !settings_.layers[layer]) continue;
      std::int64_t key = settings_.pools == PerLayer ? layer : 0;
      if (settings_.pools == PerExpertSize) key = expert_bytes(workload_, layers_[layer], 0).count();
      pool_of_[layer] = pools_by_key.try_emplace(key, pools_.size()).first->second;
      if (pool_of_[layer] == pools_.size()) pools_.emplace_back();
      Pool& pool = pools_[pool_of_[layer]];
      for (std::int32_t index = 0; index < layers_[layer].experts; ++index) {
        const Bytes bytes = expert_bytes(workload_, layers_[layer], index);
        const std::int64_t cost = settings_.slots ? 1 : bytes.count();
        experts_[history_.number({layer, index})].cost = cost;
        pool.all_cost += cost;
        pool.dearest = std::max(pool.dearest, cost);
        pool.all_bytes += bytes;
        pool.largest = std::max(pool.largest, bytes);
      }
    }
  }

  // Layers get equal parts, and sizes of expert get parts in proportion to their bytes.
  void divide_capacity() {
    const std::int64_t whole = settings_.slots.value_or(settings_.size.count());
    const std::int64_t count = std::ssize(pools_) - 1;
    double all_cost = 0;
    for (const Pool& pool : pools_) all_cost += static_cast<double>(pool.all_cost);
    for (std::int64_t index = 0; index < count; ++index) {
      Pool& pool = pools_[index + 1];
      pool.capacity = whole / count + (settings_.slots && index < whole % count ? 1 : 0);
      if (settings_.pools == ExpertCacheSettings::Pools::PerExpertSize && count > 1) {
        const double part = std::min(static_cast<double>(whole) / all_cost, 1.0);
        pool.capacity = static_cast<std::int64_t>(part * static_cast<double>(pool.all_cost));
      }
      pool.capacity = std::min(pool.capacity, pool.all_cost);
    }
  }

  void fill_with_usual_choices() {
    if (!workload_.mixture->routes) return;
    std::vector<std::tuple<double, std::int32_t, std::int32_t>> ranked;  // equals spread over the layers
    for (std::int32_t layer = 0; layer < std::ssize(layers_); ++layer) {
      const bool is_as_recorded = layers_[layer].fused.empty() && !is_decided_at_run_time(workload_);
      if (pool_of_[layer] == 0 || is_as_recorded) continue;
      const std::vector<double> shares = workload_.mixture->routes->usual_shares(layer);
      for (std::int32_t index = 0; index < std::ssize(shares); ++index) {
        const std::int64_t cost = std::max<std::int64_t>(1, experts_[history_.number({layer, index})].cost);
        if (settings_.eviction == Eviction::Counted)
          history_.expect(history_.number({layer, index}), shares[index] * layers_[layer].top_k);
        ranked.emplace_back(-shares[index] / static_cast<double>(cost), index, layer);
      }
    }
    std::ranges::sort(ranked);
    for (const auto& [gain, index, layer] : ranked) {
      const std::int32_t each = history_.number({layer, index});
      Pool& pool = pools_[pool_of_[layer]];
      if (pool.used + experts_[each].cost > pool.capacity) continue;
      pool.used += experts_[each].cost;
      experts_[each].is_held = true;
      orders_[pool_of_[layer]]->add(each);
    }
  }

  void sort_misses_by_worth() {
    std::ranges::sort(misses_, {}, [&](ExpertLoad load) {
      const double worth = history_.worth(number(load));
      const bool tokens_count = settings_.split != CpuSplit::Share || settings_.eviction == Eviction::Lru;
      return std::tuple(tokens_count ? load.tokens : 0, worth, load.expert);
    });
  }

  // Out of the misses, those that are clearly chosen more often than the expert that would leave for them.
  std::vector<ExpertLoad> take_deserving() {
    constexpr double kTimesAsOften = 1.25;  // so that chance alone seldom pays for an upload
    caching::EvictionOrder& order = *orders_[pool_of_[layer_]];
    const bool is_refreshed = history_.refresh(layer_);
    for (std::int32_t index = 0; is_refreshed && index < layers_[layer_].experts; ++index) {
      const std::int32_t each = history_.number({layer_, index});
      if (!experts_[each].is_held) continue;
      order.remove(each);
      order.add(each);
    }
    if (has_room_for_a_miss()) return std::exchange(misses_, {});
    if (pools_[pool_of_[layer_]].used == 0) return {};
    const double bar = kTimesAsOften * history_.worth(order.victim());
    const auto deserves = [&](ExpertLoad load) { return history_.worth(number(load)) > bar; };
    std::vector<ExpertLoad> deserving;
    std::ranges::copy_if(misses_, std::back_inserter(deserving), deserves);
    std::erase_if(misses_, deserves);
    return deserving;
  }

  // How many of the sorted misses, from the first.
  std::size_t count_for_cpu(bool is_prompt) {
    const bool has_room = has_room_for_a_miss();
    // A static pool that could not be filled beforehand must get its experts now.
    if (has_room && settings_.eviction == Eviction::Static) return 0;
    if (settings_.split == CpuSplit::Cheaper)
      return std::ranges::count_if(misses_,
                                   [&](ExpertLoad load) { return load.tokens < settings_.upload_cost; });
    if (is_prompt) return 0;
    if (settings_.split == CpuSplit::Balanced) {
      double link_busy = 0;
      double cpu_busy = 0;
      std::size_t count = 0;
      for (std::size_t left = misses_.size(); left > 0; --left) {
        if (cpu_busy + misses_[count].tokens < link_busy + settings_.upload_cost) {
          cpu_busy += misses_[count++].tokens;
        } else {
          link_busy += settings_.upload_cost;
        }
      }
      return count;
    }
    if (has_room) return 0;
    constexpr std::int64_t kWhole = 65'536;  // llama.cpp rounds the share so, and carries the rest
    std::int64_t& carried = share_carried_[layer_];
    carried += std::ssize(misses_) * std::llround(settings_.cpu_share * kWhole);
    return std::exchange(carried, carried % kWhole) / kWhole;
  }

  void send_to_cpu(bool is_prompt, std::span<const std::int32_t> prefetched) {
    if (settings_.split == CpuSplit::Share && settings_.cpu_share == 0) return;
    const auto has_arrived = [&](ExpertLoad load) { return std::ranges::count(prefetched, load.expert) > 0; };
    std::vector<ExpertLoad> arrived;
    std::ranges::copy_if(misses_, std::back_inserter(arrived), has_arrived);
    std::erase_if(misses_, has_arrived);
    sort_misses_by_worth();
    const auto end = misses_.begin() + static_cast<std::ptrdiff_t>(count_for_cpu(is_prompt));
    answer_.on_cpu.assign(misses_.begin(), end);
    misses_.erase(misses_.begin(), end);
    misses_.insert(misses_.end(), arrived.begin(), arrived.end());
    for (auto* list : {&misses_, &answer_.on_cpu}) std::ranges::sort(*list, {}, &ExpertLoad::expert);
  }

  // As many misses as fit beside what must stay, the worthiest first.
  void choose_admitted(std::int64_t room) {
    std::int64_t wanted = 0;
    for (const ExpertLoad& load : misses_) wanted += expert(load).cost;
    if (wanted <= room) {
      answer_.admitted = misses_;
      return;
    }
    sort_misses_by_worth();
    std::ranges::reverse(misses_);
    for (const ExpertLoad& load : misses_) {
      const bool fits = expert(load).cost <= room;
      (fits ? answer_.admitted : answer_.passed_over).push_back(load);
      if (fits) room -= expert(load).cost;
    }
    for (auto* list : {&answer_.admitted, &answer_.passed_over})
      std::ranges::sort(*list, {}, &ExpertLoad::expert);
  }

  // This call's experts are out of the order meanwhile, so none is evicted for another.
  void admit() {
    Pool& pool = pools_[pool_of_[layer_]];
    caching::EvictionOrder& order = *orders_[pool_of_[layer_]];
    std::int64_t staying = 0;
    for (const ExpertLoad& load : answer_.hits) {
      order.remove(number(load));
      staying += expert(load).cost;
    }
    choose_admitted(pool.capacity - (settings_.eviction == Eviction::Static ? pool.used : staying));
    for (const ExpertLoad& load : answer_.admitted) {
      pool.used += expert(load).cost;
      expert(load).is_held = true;
    }
    while (pool.used > pool.capacity) {
      const std::int32_t victim = order.victim();
      order.remove(victim);
      pool.used -= experts_[victim].cost;
      experts_[victim].is_held = false;
      answer_.evicted.push_back(history_.id(victim));
    }
    staying_ = answer_.hits;
    staying_.insert(staying_.end(), answer_.admitted.begin(), answer_.admitted.end());
    // llama.cpp promotes its hits before it takes in the misses.
    if (settings_.eviction != Eviction::AgedScore) std::ranges::sort(staying_, {}, &ExpertLoad::expert);
    for (const ExpertLoad& load : staying_) order.add(number(load));
  }

  const Workload& workload_;
  const std::vector<ExpertLayer>& layers_;
  const ExpertCacheSettings settings_;
  caching::UseHistory history_;
  std::vector<Expert> experts_;
  std::vector<Pool> pools_;
  std::vector<std::unique_ptr<caching::EvictionOrder>> orders_;
  std::vector<std::size_t> pool_of_;  // each layer's
  std::vector<std::int64_t> share_carried_;

  std::int32_t layer_ = 0;  // of the call
  std::vector<ExpertLoad> misses_;
  std::vector<ExpertLoad> staying_;
  CacheLookup answer_;
};

ExpertCache::ExpertCache(const Workload& workload, const ExpertCacheSettings& settings)
    : contents_(std::make_unique<Contents>(workload, settings)) {}
ExpertCache::ExpertCache(ExpertCache&&) noexcept = default;
ExpertCache& ExpertCache::operator=(ExpertCache&&) noexcept = default;
ExpertCache::~ExpertCache() = default;

const CacheLookup& ExpertCache::look_up(std::int32_t layer, std::int64_t position,
                                        std::span<const ExpertLoad> loads,
                                        std::span<const std::int32_t> prefetched) {
  return contents_->look_up(layer, position, loads, prefetched);
}

std::vector<ExpertId> ExpertCache::held() const { return contents_->held(); }
Bytes ExpertCache::bytes() const { return contents_->bytes(); }
std::int64_t ExpertCache::room_for(std::int32_t layer) const { return contents_->room_for(layer); }

double expected_hit_rate(const Workload& workload, const ExpertCacheSettings& settings) {
  ExpertCache cache(workload, settings);
  std::size_t read = 0;
  std::size_t hits = 0;
  for (std::size_t stage = 0; stage <= workload.repeated_stage; ++stage) {
    read = hits = 0;
    for (std::size_t pass = 0; pass < workload.stages[stage].passes.size(); ++pass) {
      const TokenSpan tokens = tokens_of(workload, stage, pass);
      for (std::int32_t layer = 0; layer < std::ssize(workload.mixture->layers); ++layer) {
        if (!settings.layers.empty() && !settings.layers[layer]) continue;
        const std::vector<ExpertLoad> loads = chosen_experts(workload, layer, tokens);
        read += loads.size();
        hits += cache.look_up(layer, tokens.first, loads).hits.size();
      }
    }
  }
  return read == 0 ? 0 : static_cast<double>(hits) / static_cast<double>(read);
}

}  // namespace offsim
