#pragma once

#include <string>
#include <vector>

#include "offsim/schedules/varying/routing_sites.hpp"

// How many tokens a router gives each expert in one call. Those that get none have the load `unchosen`.
namespace offsim::routing {

struct Router {
  std::vector<double> shares;
  std::int64_t top_k = 0;
  std::int64_t tokens = 0;
};

// For a list or for fused tensors, whose `top_k` is the one to take unless the user gives another.
Router router_for(const std::string& name, std::size_t experts, std::int64_t top_k, const Routing& routing);
Router router_at(const Workload& workload, const Site& site, const Routing& routing);

// Each token takes its experts one after another, by the shares of those that are left.
Loads draw_loads(const Router& router, std::int64_t unchosen, Dice& dice);

// See Routing::first_turn.
Loads loads_in_turn(const Router& router, std::int64_t unchosen, std::size_t turn, bool takes_most);
std::size_t turns_of_router(const Router& router);

}  // namespace offsim::routing
