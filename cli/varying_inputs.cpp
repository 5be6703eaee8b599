#include "varying_inputs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "offsim/core/text.hpp"
#include "offsim/schedules/varying.hpp"

namespace offsim::cli {
namespace {

constexpr std::int64_t kLargestSeed = 2'147'483'647;  // leaves room in 32 bits to count up from it
constexpr std::size_t kMostDrawnPasses = 2000;        // they never cycle, so each is lowered in each sample
constexpr double kSteepestSkew = 30;
constexpr double kLargestShare = 1e15;

struct CacheMethod {
  std::string_view name;
  std::size_t front;
  std::size_t warm_up;
  bool syncs;
  std::int64_t kept;
};

// From TeaCache's forward for FLUX, diffusers' first_block_cache.py and mag_cache.py, and DBCache's defaults.
constexpr std::array<CacheMethod, 4> kCacheMethods{{{"teacache", 0, 1, true, 2},
                                                    {"first-block", 1, 1, true, 3},
                                                    {"magcache", 0, 1, false, 1},
                                                    {"cache-dit", 8, 8, true, 2}}};

const CacheMethod& read_cache_method(const Arguments& arguments) {
  const std::string name = lowercase(trim(arguments.get("--cache").value_or("teacache")));
  std::vector<std::string> names;
  for (const CacheMethod& method : kCacheMethods) {
    if (method.name == name) return method;
    names.emplace_back(method.name);
  }
  throw unknown_name("--cache method", name, names);
}

double parse_hit_rate(const std::string& text) {
  const std::string_view rate = trim(text);
  const bool is_percent = rate.ends_with('%');
  const double value = parse_number(rate.substr(0, rate.size() - (is_percent ? 1 : 0)), "--cache-hit-rate") /
                       (is_percent ? 100 : 1);
  if (value <= 1) return value;
  throw InputError(fmt::format("--cache-hit-rate is {}; give from 0 to 1, or as 40%", quote(text)));
}

// Not digits, since the libraries' masks disagree on what a 1 means.
std::vector<bool> parse_hit_pattern(const std::string& text) {
  const std::string letters = lowercase(trim(text));
  if (letters.empty() || letters.find_first_not_of("mh") != std::string::npos) {
    throw InputError(fmt::format(
        "--cache-pattern is {}; write m for a step that computes and h for one that hits, as in mhh",
        quote(text)));
  }
  std::vector<bool> hits;
  for (const char letter : letters) hits.push_back(letter == 'h');
  return hits;
}

bool has_step_cache(const Arguments& arguments) {
  return arguments.has("--cache-hit-rate") || arguments.has("--cache-pattern");
}

void refuse_idle_varying_options(const Arguments& arguments) {
  const auto refuse_unless = [&](bool met, std::initializer_list<const char*> options, const char* need) {
    for (const char* option : options) {
      if (!met && arguments.has(option)) throw InputError(fmt::format("{} needs {}", option, need));
    }
  };
  refuse_unless(has_step_cache(arguments),
                {"--cache", "--cache-blocks", "--cache-warmup", "--cache-calls-blocks"},
                "--cache-hit-rate or --cache-pattern");
  refuse_unless(arguments.has("--routing"), {"--top-k", "--routed-tokens"}, "--routing");
  refuse_unless(draws_at_random(arguments), {"--seed", "--samples"},
                "something to draw: --cache-hit-rate or --routing");
  if (arguments.has("--cache-hit-rate") && arguments.has("--cache-pattern"))
    throw InputError("--cache-hit-rate and --cache-pattern contradict each other; give one");
}

// The branch that skips idle experts takes their counts to NumPy and loops over them.
void refuse_skipping_in_one_graph(const Arguments& arguments, const Workload& workload) {
  const auto form = workload.settings.find("experts");
  if (form == workload.settings.end() || form->second != "skip") return;
  if (!arguments.has("--fullgraph") || !arguments.has("--compile") || arguments.has("--compile-blocks"))
    return;
  const std::vector<std::string> compiled = split(arguments.get("--compile-components").value_or(""), ',');
  const std::string& main = workload.components[workload.stages[workload.repeated_stage].component].name;
  const bool is_routed = main.starts_with("transformer");
  if (is_routed && (!arguments.has("--compile-components") || std::ranges::count(compiled, main) > 0))
    throw InputError(
        "--fullgraph raises where HiDream skips idle experts; leave it out, or give --experts all");
}

void refuse_too_many_draws(const Workload& workload) {
  std::size_t passes = 0;
  for (const Stage& stage : workload.stages) passes += stage.passes.size();
  if (passes <= kMostDrawnPasses) return;
  throw InputError(
      fmt::format("{} passes are above the limit of {} drawn at random; give fewer --steps or --calls",
                  passes, kMostDrawnPasses));
}

StepCache read_step_cache(const Arguments& arguments, const Workload& workload) {
  const CacheMethod& method = read_cache_method(arguments);
  StepCache cache{.front = method.front,
                  .warm_up = method.warm_up,
                  .syncs = method.syncs,
                  .kept = method.kept,
                  .calls_blocks = arguments.has("--cache-calls-blocks")};
  if (const auto text = arguments.get("--cache-blocks")) {
    const std::vector<std::string> counts = split(*text, ',');
    if (counts.empty() || counts.size() > 2)
      throw InputError(
          fmt::format("--cache-blocks is {}; give the front and the back, as 8,0", quote(*text)));
    cache.front = parse_count(counts.front(), "--cache-blocks", 0, kMaxModulesOrTensors);
    if (counts.size() == 2)
      cache.back = parse_count(counts.back(), "--cache-blocks", 0, kMaxModulesOrTensors);
  }
  if (const auto text = arguments.get("--cache-warmup"))
    cache.warm_up = parse_count(*text, "--cache-warmup", 1, kMaxSteps);
  if (const auto text = arguments.get("--cache-hit-rate")) cache.hit_rate = parse_hit_rate(*text);
  if (const auto text = arguments.get("--cache-pattern")) cache.pattern = parse_hit_pattern(*text);
  if (const auto passes = workload.settings.find("passes_per_step");
      !workload.pipeline.empty() && passes != workload.settings.end()) {
    cache.passes_per_step = parse_count(passes->second, "settings.passes_per_step", 1, kMaxSteps);
  }
  if (cache.syncs && arguments.has("--fullgraph") &&
      lowercase(trim(arguments.get("--compile").value_or(""))) == "full") {
    throw InputError(fmt::format(
        "--fullgraph raises where {} branches on a tensor; leave it out, or use --compile regional",
        method.name));
  }
  return cache;
}

Routing read_routing(const Arguments& arguments) {
  constexpr std::string_view kZipf = "zipf:";
  const std::string text = lowercase(trim(arguments.get("--routing").value_or("")));
  Routing routing;
  bool is_valid = text == "uniform";
  if (text.starts_with(kZipf)) {
    routing.skew = parse_number(text.substr(kZipf.size()), "--routing zipf");
    is_valid = routing.skew <= kSteepestSkew;
  } else if (text.find(',') != std::string::npos) {
    for (const std::string& share : split(text, ','))
      routing.shares.push_back(parse_number(share, "--routing"));
    const double largest = std::ranges::max(routing.shares);
    is_valid = largest > 0 && largest <= kLargestShare;
  }
  if (!is_valid) {
    throw InputError(fmt::format(
        "--routing is {}; give uniform, zipf:S with S up to {}, or each expert's share as 8,4,2,1",
        quote(text), kSteepestSkew));
  }
  if (const auto count = arguments.get("--top-k"))
    routing.top_k = parse_count(*count, "--top-k", 1, kMaxModulesOrTensors);
  if (const auto count = arguments.get("--routed-tokens"))
    routing.tokens = parse_count(*count, "--routed-tokens", 1, kMaxSteps);
  return routing;
}

}  // namespace

std::vector<Option> varying_options() {
  return {
      {"--cache-hit-rate", "Step caching: the chance that a step skips its blocks", Arity::Optional, "SHARE"},
      {"--cache-pattern", "Step caching: misses and hits that repeat, as mhh", Arity::Optional, "LETTERS"},
      {"--cache", "How it skips: teacache (default), first-block, magcache or cache-dit", Arity::Optional,
       "METHOD"},
      {"--cache-blocks", "How many blocks at the front and at the back always run", Arity::Optional, "F,B"},
      {"--cache-warmup", "How many steps at the start never hit", Arity::Optional, "N"},
      {"--cache-calls-blocks", "Skipped blocks are still called, so their offload hooks run", Arity::Flag},
      {"--routing", "Draw the experts: uniform, zipf:S, or shares as 8,4,2,1", Arity::Optional, "A,B"},
      {"--top-k", "Experts that each token takes (default: 2)", Arity::Optional, "N"},
      {"--routed-tokens", "Tokens at each router (default: as recorded; 1 in a layer table)", Arity::Optional,
       "N"},
      {"--seed", "For --cache-hit-rate and --routing (default: 0)", Arity::Optional, "N"}};
}

bool varies_passes(const Arguments& arguments) {
  return has_step_cache(arguments) || arguments.has("--routing");
}

bool draws_at_random(const Arguments& arguments) {
  return arguments.has("--cache-hit-rate") || arguments.has("--routing");
}

std::uint32_t read_seed(const Arguments& arguments) {
  return static_cast<std::uint32_t>(
      parse_count(arguments.get("--seed").value_or("0"), "--seed", 0, kLargestSeed));
}

void apply_varying_options(const Arguments& arguments, Workload& workload, std::uint32_t seed) {
  refuse_idle_varying_options(arguments);
  refuse_skipping_in_one_graph(arguments, workload);
  if (draws_at_random(arguments)) refuse_too_many_draws(workload);
  if (arguments.has("--routing")) draw_routing(workload, read_routing(arguments), seed);
  if (!has_step_cache(arguments)) return;
  const StepCache cache = read_step_cache(arguments, workload);
  const CacheHits tally = add_step_cache(workload, cache, seed);
  workload.assumptions.push_back(
      fmt::format("Cache hits are assumed, not recorded: {} hits in {} of {} steps{}.",
                  read_cache_method(arguments).name, tally.hits, tally.steps,
                  cache.pattern.empty() ? fmt::format(", drawn at random (seed {})", seed) : ""));
}

OtherPaths read_other_paths(const Arguments& arguments, const Workload& undrawn,
                            const std::function<void(Workload&)>& finish) {
  std::optional<Routing> routing;
  std::optional<StepCache> cache;
  if (arguments.has("--routing")) routing = read_routing(arguments);
  if (has_step_cache(arguments)) cache = read_step_cache(arguments, undrawn);
  return paths_to_check(undrawn, routing, cache, finish);
}

}  // namespace offsim::cli
