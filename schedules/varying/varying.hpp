#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "offsim/workloads/workload.hpp"

// Makes a workload's passes differ, as step caches and routed experts do. docs/varying-passes.md has the
// model. Each function changes a recorded pass in place into its fullest form, and adds the shorter ones
// after it.
namespace offsim {

// Gives the same numbers with every standard library, which the standard's distributions do not.
class Dice {
 public:
  // Each purpose has a sequence of its own, so that one option does not change another's draws.
  enum class Purpose : std::uint8_t { Routing, Cache, Guessing };
  Dice(std::uint32_t seed, Purpose purpose);

  double roll();  // uniform in [0, 1)

 private:
  std::mt19937_64 engine_;
};

struct StepCache {
  std::string method = "teacache";
  std::size_t front = 0;  // blocks that always run
  std::size_t back = 0;
  std::size_t warm_up = 1;    // steps that never hit
  bool syncs = true;          // the host reads a difference from the device to decide
  std::int64_t kept = 1;      // tensors of the hidden state's size that it holds
  bool calls_blocks = false;  // a skipped block is still entered, so its offload hooks run
  std::vector<bool> pattern;  // hits, repeated from the first step; empty where they are drawn
  double hit_rate = 0;
  std::size_t passes_per_step = 1;
};

// A published method with its defaults: teacache, first-block, magcache or cache-dit.
StepCache step_cache_of(std::string_view method);

struct CacheHits {
  std::int64_t hits = 0;
  std::int64_t steps = 0;
};

CacheHits add_step_cache(Workload& workload, const StepCache& cache, std::uint32_t seed);

struct RouteTable;  // workloads/language/routes.hpp

struct Routing {
  double skew = 0;             // expert i is chosen in proportion to 1 / (i + 1)^skew
  std::vector<double> shares;  // or to these
  std::optional<std::int64_t> top_k;
  std::optional<std::int64_t> tokens;
  // With this nothing is drawn. Pass after pass, each router takes its next turn, starting from this one:
  // as few neighbouring experts as it can, further along each time, and last as many as it can.
  std::optional<std::size_t> first_turn;
  bool is_realistic = false;                // in place of `skew` and `shares`: as real routers choose
  std::string file;                         // of real routing, in place of all the above
  std::shared_ptr<const RouteTable> table;  // what `file` holds, once it is read
};

// Of the router that has most.
std::size_t count_turns(const Workload& workload, const Routing& routing);

// Replaces the routing of every layer of experts.
void draw_routing(Workload& workload, const Routing& routing, std::uint32_t seed);

// Whether other routing gives it other passes.
bool has_rerouted_lists(const Workload& workload);
// Whether it is a language model whose lists were recorded without real routers, in a run short enough to
// draw.
bool wants_drawn_lists(const Workload& workload);

// Real routing for its fused experts, in which each router takes its turns as with Routing::first_turn.
RouteTable routes_in_turns(const Workload& workload);

// Of one call, those before its repeated stage.
std::int64_t passes_before_steps(const Workload& workload);

// Whether a pass's path is settled only as it runs, so that a schedule cannot know it beforehand.
bool is_decided_at_run_time(const Workload& workload);
void mark_decided_at_run_time(Workload& workload);

// Steps [begin, end) of a pass.
struct StepRange {
  std::size_t begin = 0;
  std::size_t end = 0;
};

// Marks what need not run in the range: its kernels and syncs, and the calls and activations wholly inside
// it.
void mark_skipped(const Pass& pass, StepRange range, std::vector<bool>& skipped);

std::int32_t first_unused_slot(const Pass& pass);

}  // namespace offsim
