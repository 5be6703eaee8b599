#include "offsim/schedules/language/eviction_order.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <list>
#include <set>
#include <tuple>

#include "offsim/core/progress.hpp"

namespace offsim::caching {
namespace {

// Both are llama.cpp's, in src/llama-moe-cache.cpp.
constexpr double kHalfLifeTokens = 128;
constexpr int kScoreClasses = 8;

// Assumed, in tokens: what the choices of other runs weigh, and the most that a run's own past does.
constexpr double kWeightOfOtherRuns = 16;
constexpr double kLongestSample = 512;

// A list in the order of use for each class of score. With one class, that is LRU.
class RecencyLists : public EvictionOrder {
 public:
  struct Place {
    std::size_t list = 0;
    std::list<std::int32_t>::iterator entry;
  };
  using Places = std::shared_ptr<std::vector<Place>>;

  RecencyLists(const UseHistory& history, Places places, int classes)
      : history_(history), places_(std::move(places)), lists_(classes) {}

  void add(std::int32_t expert) override {
    const auto rank = static_cast<std::size_t>(lists_.size() == 1 ? 0 : std::ilogb(history_.worth(expert)));
    const std::size_t list = std::min(rank, lists_.size() - 1);
    (*places_)[expert] = {list, lists_[list].insert(lists_[list].end(), expert)};
  }

  void remove(std::int32_t expert) override {
    lists_[(*places_)[expert].list].erase((*places_)[expert].entry);
  }

  [[nodiscard]] std::int32_t victim() const override {
    std::int32_t stalest = 0;
    std::int64_t most = -1;
    for (std::size_t list = 0; list < lists_.size(); ++list) {
      if (lists_[list].empty()) continue;
      const std::int64_t staleness = history_.age(lists_[list].front()) << (lists_.size() - list);
      if (staleness > most) std::tie(stalest, most) = std::pair(lists_[list].front(), staleness);
    }
    return stalest;
  }

 private:
  const UseHistory& history_;
  Places places_;
  std::vector<std::list<std::int32_t>> lists_;
};

// The least worth goes first, and among equals the least recently used.
class WorthRanking : public EvictionOrder {
 public:
  using Ranking = std::set<std::tuple<double, std::int64_t, std::int32_t>>;
  using Places = std::shared_ptr<std::vector<Ranking::iterator>>;

  WorthRanking(const UseHistory& history, Places places) : history_(history), places_(std::move(places)) {}

  void add(std::int32_t expert) override {
    (*places_)[expert] = ranking_.emplace(history_.worth(expert), ++added_, expert).first;
  }
  void remove(std::int32_t expert) override { ranking_.erase((*places_)[expert]); }
  [[nodiscard]] std::int32_t victim() const override { return std::get<std::int32_t>(*ranking_.begin()); }

 private:
  const UseHistory& history_;
  Places places_;
  Ranking ranking_;
  std::int64_t added_ = 0;
};

}  // namespace

UseHistory::UseHistory(const Workload& workload, Eviction eviction)
    : eviction_(eviction),
      clocks_(workload.mixture->layers.size()),
      samples_(clocks_.size(), {kWeightOfOtherRuns, kWeightOfOtherRuns}) {
  const double unused = eviction == Eviction::HalvingScore ? -std::numeric_limits<double>::infinity() : 0;
  for (const ExpertLayer& layer : workload.mixture->layers) {
    const Uses none{.layer = static_cast<std::int32_t>(first_of_layer_.size()), .worth = unused};
    first_of_layer_.push_back(count());
    uses_.resize(uses_.size() + layer.experts, none);
  }
  if (eviction == Eviction::Belady) foresee(workload);
}

void UseHistory::foresee(const Workload& workload) {
  for (std::size_t stage = 0; stage < workload.stages.size(); ++stage) {
    for (std::size_t pass = 0; pass < workload.stages[stage].passes.size(); ++pass) {
      check_interrupt();
      const TokenSpan tokens = tokens_of(workload, stage, pass);
      for (std::size_t layer = 0; layer < clocks_.size(); ++layer) {
        for (const ExpertLoad& load : chosen_experts(workload, layer, tokens))
          uses_[first_of_layer_[layer] + load.expert].passes_to_come.push_back(std::ssize(positions_));
      }
      positions_.push_back(tokens.first);
    }
  }
  for (Uses& uses : uses_) std::ranges::reverse(uses.passes_to_come);
}

void UseHistory::begin_call(std::int32_t layer, std::int64_t position, std::span<const ExpertLoad> loads,
                            std::int64_t tokens) {
  samples_[layer].tokens += static_cast<double>(tokens);
  const auto pass = std::find(positions_.begin() + pass_, positions_.end(), position);
  if (pass != positions_.end()) pass_ = pass - positions_.begin();
  for (const ExpertLoad& load : loads) {
    Uses& uses = uses_[number({layer, load.expert})];
    uses.worth = worth_after_use(uses, load.tokens);
    uses.last = clocks_[layer];
  }
}

void UseHistory::expect(std::int32_t expert, double share) {
  uses_[expert].worth = share;
  uses_[expert].tokens = share * kWeightOfOtherRuns;
}

bool UseHistory::refresh(std::int32_t layer) {
  constexpr double kGrowth = 1.1;
  Sample& sample = samples_[layer];
  if (sample.tokens < kGrowth * sample.at_refresh) return false;
  const double kept = std::min(sample.tokens, kLongestSample);
  for (std::int32_t each = first_of_layer_[layer]; each < count() && uses_[each].layer == layer; ++each) {
    uses_[each].worth = uses_[each].tokens / sample.tokens;
    uses_[each].tokens = uses_[each].worth * kept;
  }
  sample = {kept, kept};
  return true;
}

double UseHistory::worth_after_use(Uses& uses, std::int32_t tokens) const {
  const auto now = static_cast<double>(clocks_[uses.layer]);
  switch (eviction_) {
    case Eviction::Belady: {
      std::vector<std::int64_t>& passes = uses.passes_to_come;
      while (!passes.empty() && passes.back() <= pass_) passes.pop_back();
      if (passes.empty()) return std::numeric_limits<double>::lowest();
      return -static_cast<double>(passes.back() * std::ssize(clocks_) + uses.layer);
    }
    case Eviction::AgedScore:
      return uses.worth * std::exp2((static_cast<double>(uses.last) - now) / kHalfLifeTokens) + 1;
    case Eviction::HalvingScore:
      // Every score halves with each token, so its logarithm plus the time keeps its rank between uses.
      return std::log2(std::exp2(uses.worth - now) + tokens) + now;
    case Eviction::Counted:
      return (uses.tokens += tokens) / samples_[uses.layer].tokens;
    default:
      return uses.worth + 1;
  }
}

std::vector<std::unique_ptr<EvictionOrder>> eviction_orders(Eviction eviction, const UseHistory& history,
                                                            std::size_t pools) {
  std::vector<std::unique_ptr<EvictionOrder>> orders(pools);
  if (eviction == Eviction::Lru || eviction == Eviction::Static || eviction == Eviction::AgedScore) {
    const auto places = std::make_shared<RecencyLists::Places::element_type>(history.count());
    const int classes = eviction == Eviction::AgedScore ? kScoreClasses : 1;
    for (auto& order : orders) order = std::make_unique<RecencyLists>(history, places, classes);
  } else {
    const auto places = std::make_shared<WorthRanking::Places::element_type>(history.count());
    for (auto& order : orders) order = std::make_unique<WorthRanking>(history, places);
  }
  return orders;
}

}  // namespace offsim::caching
