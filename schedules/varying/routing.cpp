#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/progress.hpp"
#include "offsim/schedules/varying/routing_loads.hpp"
#include "offsim/schedules/varying/routing_sites.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/workloads/language/cache_growth.hpp"
#include "offsim/workloads/language/expert_lists.hpp"
#include "offsim/workloads/language/route_files.hpp"
#include "offsim/workloads/language/router_model.hpp"

namespace offsim {
namespace routing {
namespace {

constexpr double kMostDrawnSteps = 1e7;  // of all drawn passes together: about a gigabyte once lowered
constexpr double kMostWeighings = 2e9;   // tokens times choices times experts: a few seconds

struct RoutedPass {
  Pass recorded;
  std::vector<Site> sites;
  std::vector<Router> routers;
  std::map<std::vector<std::int64_t>, PassId> drawn;  // by its calls and their tokens
  std::size_t draws = 0;
  std::size_t turns = 1;
};

class RoutedPasses {
 public:
  RoutedPasses(Workload& workload, const Routing& routing, std::uint32_t seed)
      : workload_(workload), routing_(routing), rerouter_(workload), dice_(seed, Dice::Purpose::Routing) {
    const auto form = workload.settings.find("experts");
    unchosen_ = form != workload.settings.end() && form->second == "all" ? 0 : kIdle;
  }

  // Once the Mixture is settled. The passes then call what its routes choose, or else have draws of their
  // own.
  void start(bool follows_routes) {
    follows_routes_ = follows_routes;
    const std::vector<ExpertLayer>& layers = workload_.mixture->layers;
    for (std::size_t layer = 0; layer < layers.size(); ++layer) layer_of_[layers[layer].module] = layer;
  }

  PassId draw(PassId id, TokenSpan tokens) {
    RoutedPass& pass = routed(id);
    if (pass.sites.empty()) return id;
    check_interrupt();
    const std::size_t turn = (routing_.first_turn.value_or(0) + pass.draws++) % pass.turns;
    std::vector<Loads> loads;
    std::vector<std::int64_t> key;
    for (std::size_t site = 0; site < pass.sites.size(); ++site) {
      const Router& router = pass.routers[site];
      if (routing_.first_turn) {
        loads.push_back(loads_in_turn(router, unchosen_, turn, turn + 1 == pass.turns));
      } else {
        loads.push_back(follows_routes_ ? routed_loads(layer_of_.at(pass.sites[site].list), tokens)
                                        : drawn_loads(router));
      }
      for (std::int64_t expert = 0; expert < std::ssize(loads.back()); ++expert) {
        if (loads.back()[expert] != unchosen_) key.insert(key.end(), {expert, loads.back()[expert]});
      }
      key.push_back(kIdle);
    }
    const auto [entry, added] = pass.drawn.try_emplace(std::move(key));
    if (added) {
      entry->second = workload_.passes.add(rerouter_.reroute(pass.recorded, pass.sites, loads));
      remember(entry->second, pass.sites, loads);
      drawn_steps_ += static_cast<double>(workload_.passes.back().steps.size());
      refuse_beyond(drawn_steps_, kMostDrawnSteps, "operations in differing passes");
    }
    return entry->second;
  }

  std::size_t turns_of(PassId id) { return routed(id).turns; }

  // For each list, the router of its call with the fewest tokens.
  std::map<ModuleId, Router> routers_of_lists() {
    for (const Stage& stage : workload_.stages) {
      for (const PassId pass : stage.passes) routed(pass);
    }
    std::map<ModuleId, Router> routers;
    for (const auto& [id, pass] : passes_) {
      for (std::size_t site = 0; site < pass.sites.size(); ++site) {
        Router& known = routers.try_emplace(pass.sites[site].list, pass.routers[site]).first->second;
        if (pass.routers[site].tokens < known.tokens) known = pass.routers[site];
      }
    }
    return routers;
  }

  // What was drawn from, as "2 of 4 experts for each of 4096 tokens".
  [[nodiscard]] std::string summary() const {
    std::set<std::pair<std::int64_t, std::size_t>> choices;
    std::set<std::int64_t> tokens;
    for (const auto& entry : passes_) {
      for (const Router& router : entry.second.routers) {
        choices.emplace(router.top_k, router.shares.size());
        tokens.insert(router.tokens);
      }
    }
    if (tokens.empty()) return "";
    const std::string most = tokens.size() > 1 ? fmt::format(" to {}", *tokens.rbegin()) : "";
    return fmt::format("{} of {} experts{} for each of {}{} token(s)", choices.begin()->first,
                       choices.begin()->second, choices.size() > 1 ? " or more" : "", *tokens.begin(), most);
  }

 private:
  static void refuse_beyond(double count, double limit, std::string_view what) {
    if (count <= limit) return;
    throw InputError(
        fmt::format("--routing passes the limit of {:.0f} {}; give fewer --steps, --calls or --routed-tokens",
                    limit, what));
  }

  void remember(PassId pass, const std::vector<Site>& sites, const std::vector<Loads>& loads) const {
    std::vector<std::vector<ExpertLoad>> of_layers(workload_.mixture->layers.size());
    for (std::size_t site = 0; site < sites.size(); ++site) {
      for (std::int32_t expert = 0; expert < std::ssize(loads[site]); ++expert) {
        if (const auto tokens = static_cast<std::int32_t>(loads[site][expert]); tokens != kIdle)
          of_layers[layer_of_.at(sites[site].list)].push_back({expert, tokens});
      }
    }
    workload_.mixture->called->remember(pass, std::move(of_layers));
  }

  Loads drawn_loads(const Router& router) {
    weighings_ += static_cast<double>(router.tokens) * static_cast<double>(router.top_k) *
                  static_cast<double>(router.shares.size());
    refuse_beyond(weighings_, kMostWeighings, "choices");
    return draw_loads(router, unchosen_, dice_);
  }

  [[nodiscard]] Loads routed_loads(std::size_t layer, TokenSpan tokens) const {
    std::vector<std::int32_t> counts(workload_.mixture->layers[layer].experts);
    workload_.mixture->routes->count(layer, tokens, counts);
    Loads loads(counts.begin(), counts.end());
    std::ranges::replace(loads, 0, unchosen_);
    return loads;
  }

  RoutedPass& routed(PassId id) {
    const auto [entry, added] = passes_.try_emplace(id);
    RoutedPass& pass = entry->second;
    if (added) pass.sites = rerouter_.sites_in(workload_.passes[id]);
    if (!added || pass.sites.empty()) return pass;
    pass.recorded = workload_.passes[id];
    std::vector<Loads> everyone;
    for (const Site& site : pass.sites) {
      const Router& router = pass.routers.emplace_back(router_at(workload_, site, routing_));
      everyone.emplace_back(router.shares.size(), 1);
      pass.turns = std::max(pass.turns, turns_of_router(router));
    }
    // No stage runs this any more. It tells a prefetcher what the drawn passes may need.
    workload_.passes[id] = rerouter_.reroute(pass.recorded, pass.sites, everyone);
    return pass;
  }

  Workload& workload_;
  const Routing& routing_;
  Rerouter rerouter_;
  Dice dice_;
  std::int64_t unchosen_ = kIdle;
  std::map<PassId, RoutedPass> passes_;
  std::map<ModuleId, std::size_t> layer_of_;  // of each list
  bool follows_routes_ = false;
  double weighings_ = 0;
  double drawn_steps_ = 0;
};

// Gives each layer its top-k and its router, and the Mixture its routes. `lists` are what the passes show.
void set_routers(Workload& workload, const Routing& routing, const std::map<ModuleId, Router>& lists,
                 std::uint32_t seed) {
  if (routing.table) set_routes(workload, *routing.table);  // refuses a table of another model
  std::vector<ExpertLayer> layers = workload.mixture->layers;
  std::int64_t sequences = routing.tokens.value_or(1);
  for (std::size_t index = 0; index < layers.size(); ++index) {
    ExpertLayer& layer = layers[index];
    const bool is_shown = lists.contains(layer.module) && !workload.decoder;
    const Router router =
        is_shown ? lists.at(layer.module)
                 : router_for(workload.modules[layer.module].name, layer.experts, layer.top_k, routing);
    layer.top_k = routing.table ? top_k_of(*routing.table, index) : static_cast<std::int32_t>(router.top_k);
    sequences = std::max(sequences, router.tokens);
    layer.router = nullptr;
    if (!routing.is_realistic && !routing.table)
      layer.router = std::make_shared<RouterModel>(RouterModel{router.shares});
  }
  set_mixture(workload, std::move(layers));
  if (routing.table) return set_routes(workload, *routing.table, passes_before_steps(workload));
  const auto mixture = std::make_shared<Mixture>(*workload.mixture);
  mixture->routes =
      drawn_routes(mixture->layers, workload.decoder ? workload.decoder->batch : sequences, seed);
  workload.mixture = mixture;
}

void reroute_lists(Workload& workload, RoutedPasses& routed) {
  stop_cache_growth(workload);
  for (std::size_t index = 0; index < workload.stages.size(); ++index) {
    std::vector<PassId>& passes = workload.stages[index].passes;
    const std::vector<PassId> recorded = passes;
    const TokenSpan first = tokens_of(workload, index, 0);
    for (std::int64_t at = 0; at < std::ssize(passes); ++at)
      passes[at] = routed.draw(
          passes[at], workload.decoder ? tokens_of(workload, index, at) : TokenSpan{first.first + at, 1});
    // Drawn passes never settle into a cycle, so all but the first period make the steady one.
    if (index == workload.repeated_stage && passes != recorded)
      workload.period = std::max(workload.period, passes.size() - workload.period);
  }
  mark_decided_at_run_time(workload);
}

// What a file leaves open or overrules.
void note_real_routing(Workload& workload, const RouteTable& table, const ExpertLayer& before) {
  const auto say = [&](std::string sentence) { workload.assumptions.push_back(std::move(sentence)); };
  const std::int32_t top_k = workload.mixture->layers.front().top_k;
  const bool had_top_k = !before.fused.empty() || before.top_k < before.experts;
  if (had_top_k && top_k != before.top_k)
    say(fmt::format("Each token takes {} experts, as in {}; that replaces the model's top-k of {}.", top_k,
                    table.origin, before.top_k));
  if (!workload.decoder) return;
  if (table.prompt == 0) {
    say(fmt::format(
        "{} holds no prompt, so the prompt's routing is drawn and leaves a cache of experts unchanged.",
        table.origin));
  } else if (table.prompt != workload.decoder->prompt_tokens) {
    say(fmt::format("The prompt of {} tokens takes its routing from the {} in {}, over and over.",
                    workload.decoder->prompt_tokens, table.prompt, table.origin));
  }
  if (workload.decoder->batch >= 2 * table.sequences)
    say(fmt::format("The further sequences of the batch follow {} too, from other steps.", table.origin));
}

}  // namespace
}  // namespace routing

std::size_t count_turns(const Workload& workload, const Routing& routing) {
  Workload scratch = workload;
  routing::RoutedPasses routed(scratch, routing, 0);
  std::size_t turns = 1;
  for (const Stage& stage : workload.stages) {
    for (const PassId pass : stage.passes) turns = std::max(turns, routed.turns_of(pass));
  }
  return turns;
}

void draw_routing(Workload& workload, const Routing& routing, std::uint32_t seed) {
  find_mixture(workload);
  if (!workload.mixture) {
    throw InputError(
        fmt::format("--routing: {} calls no experts, which are the members of a list such as "
                    "layers.0.experts, or the slices "
                    "of a fused tensor",
                    workload.name));
  }
  const bool has_lists = has_rerouted_lists(workload);
  if (routing.tokens && workload.decoder && !has_lists)
    throw InputError(
        "--routed-tokens: a language model's routers get the tokens of --tokens and --batch; leave it out");
  const std::vector<ExpertLayer> before = workload.mixture->layers;
  routing::RoutedPasses routed(workload, routing, seed);
  routing::set_routers(workload, routing, routed.routers_of_lists(), seed);
  if (has_ggml_passes(workload)) {
    set_decode_steps(workload, std::ssize(workload.stages.back().passes));
  } else if (has_fused_experts(workload)) {
    routing::adapt_fused_kernels(workload, before);
  }
  routed.start(routing.table || routing.is_realistic || (workload.decoder && !routing.tokens));
  if (has_lists) routing::reroute_lists(workload, routed);

  std::erase_if(workload.assumptions,
                [](const std::string& sentence) { return sentence.starts_with(kAssumedRouting); });
  if (routing.table) return routing::note_real_routing(workload, *routing.table, before.front());
  const ExpertLayer& first = workload.mixture->layers.front();
  const std::string summary = has_lists && !workload.decoder ? routed.summary()
                                                             : fmt::format("{} of {} experts for each token",
                                                                           first.top_k, first.experts);
  workload.assumptions.push_back(
      fmt::format("{}, not recorded: {} are drawn {} (seed {}).", kAssumedRouting, summary,
                  routing.is_realistic ? "as real routers choose" : "at random", seed));
}

bool has_rerouted_lists(const Workload& workload) {
  if (!workload.mixture || has_ggml_passes(workload)) return false;
  return std::ranges::any_of(workload.mixture->layers,
                             [](const ExpertLayer& layer) { return layer.fused.empty(); });
}

bool wants_drawn_lists(const Workload& workload) {
  if (!workload.decoder || !has_rerouted_lists(workload) || !has_assumed_routing(workload) ||
      is_decided_at_run_time(workload))
    return false;
  double steps = 0;
  for (const Stage& stage : workload.stages) {
    for (const PassId pass : stage.passes) steps += static_cast<double>(workload.passes[pass].steps.size());
  }
  return steps <= routing::kMostDrawnSteps / 2;
}

RouteTable routes_in_turns(const Workload& workload) {
  std::vector<routing::Router> routers;
  RouteTable table{.origin = workload.name, .sequences = workload.mixture->routes->sequences()};
  for (const ExpertLayer& layer : workload.mixture->layers) {
    routers.push_back({router_of(layer).shares, layer.top_k, table.sequences});
    table.steps =
        std::max(table.steps, static_cast<std::int64_t>(routing::turns_of_router(routers.back())) + 2);
  }
  for (const routing::Router& router : routers) {
    RouteTable::Layer& layer = table.layers.emplace_back();
    const std::size_t turns = routing::turns_of_router(router);
    for (std::size_t step = 0; std::cmp_less(step, table.steps); ++step) {
      const routing::Loads loads = routing::loads_in_turn(router, 0, step % turns, step % turns + 1 == turns);
      for (std::int32_t expert = 0; expert < std::ssize(loads); ++expert) {
        if (loads[expert] > 0) layer.experts.push_back(expert);
      }
      layer.starts.push_back(layer.experts.size());
    }
  }
  return table;
}

std::int64_t passes_before_steps(const Workload& workload) {
  const auto per_call = static_cast<std::size_t>(std::ranges::count(workload.stages, 0U, &Stage::call));
  return tokens_of(workload, workload.repeated_stage % per_call, 0).first;
}

}  // namespace offsim
