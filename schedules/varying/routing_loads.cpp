#include "offsim/schedules/varying/routing_loads.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "offsim/core/error.hpp"

namespace offsim::routing {
namespace {

constexpr std::int64_t kUsualTopK = 2;  // HiDream's and Mixtral's

std::vector<std::size_t> eligible_experts(const Router& router) {
  std::vector<std::size_t> experts;
  for (std::size_t expert = 0; expert < router.shares.size(); ++expert) {
    if (router.shares[expert] > 0) experts.push_back(expert);
  }
  return experts;
}

// Among many experts, turns advance by whole choices, which still calls each.
std::size_t stride_of(const Router& router) {
  constexpr std::size_t kFewExperts = 8;
  return router.shares.size() <= kFewExperts ? 1 : static_cast<std::size_t>(router.top_k);
}

}  // namespace

Router router_for(const std::string& name, std::size_t experts, std::int64_t top_k, const Routing& routing) {
  Router router{.shares = routing.shares, .tokens = 1};
  for (std::size_t rank = 1; routing.shares.empty() && rank <= experts; ++rank)
    router.shares.push_back(std::pow(static_cast<double>(rank), -routing.skew));
  if (router.shares.size() != experts) {
    throw InputError(fmt::format("--routing gives {} shares, but {} has {} experts; give one for each",
                                 router.shares.size(), name, experts));
  }
  const std::int64_t eligible = std::ranges::count_if(router.shares, [](double share) { return share > 0; });
  router.top_k = routing.top_k.value_or(std::min(top_k, eligible));
  if (router.top_k > eligible) {
    throw InputError(fmt::format("--top-k is {}, but {} has {} experts that can be chosen; give no more",
                                 router.top_k, name, eligible));
  }
  return router;
}

Router router_at(const Workload& workload, const Site& site, const Routing& routing) {
  const Module& list = workload.modules[site.list];
  std::int64_t rows = 0;
  for (const ExpertCall& call : site.calls) rows += call.tokens;
  // A decoder's one token shows how many experts it takes.
  const bool is_one_token = rows == std::ssize(site.calls) && site.calls.size() < list.children.size();
  Router router = router_for(list.name, list.children.size(), is_one_token ? rows : kUsualTopK, routing);
  const std::int64_t recorded = is_one_token ? 1 : rows / routing.top_k.value_or(kUsualTopK);
  router.tokens = routing.tokens.value_or(std::max<std::int64_t>(1, recorded));
  return router;
}

Loads draw_loads(const Router& router, std::int64_t unchosen, Dice& dice) {
  Loads loads(router.shares.size(), 0);
  std::vector<double> left;
  for (std::int64_t token = 0; token < router.tokens; ++token) {
    left = router.shares;
    for (std::int64_t choice = 0; choice < router.top_k; ++choice) {
      double point = dice.roll() * std::accumulate(left.begin(), left.end(), 0.0);
      std::size_t chosen = 0;
      for (std::size_t expert = 0; expert < left.size() && point >= 0; ++expert) {
        if (left[expert] > 0) chosen = expert;
        point -= left[expert];
      }
      left[chosen] = 0;
      ++loads[chosen];
    }
  }
  std::ranges::replace(loads, 0, unchosen);
  return loads;
}

// Hazards do not depend on how many tokens an expert gets.
Loads loads_in_turn(const Router& router, std::int64_t unchosen, std::size_t turn, bool takes_most) {
  const std::vector<std::size_t> experts = eligible_experts(router);
  const std::int64_t count =
      takes_most ? std::min(std::ssize(experts), router.top_k * router.tokens) : router.top_k;
  Loads loads(router.shares.size(), unchosen);
  const std::size_t start = turn == 0 ? 0 : 1 + (turn - 1) * stride_of(router);  // out of step with the first
  for (std::int64_t taken = 0; taken < count; ++taken) loads[experts[(start + taken) % experts.size()]] = 1;
  return loads;
}

std::size_t turns_of_router(const Router& router) {
  return (eligible_experts(router).size() - 1) / stride_of(router) + 3;
}

}  // namespace offsim::routing
