#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "offsim/api/options/options.hpp"
#include "offsim/core/text.hpp"

namespace offsim {
inline namespace api {
namespace {

constexpr std::int64_t kLargestSeed = 2'147'483'647;  // leaves room in 32 bits to count up from it
constexpr double kSteepestSkew = 30;
constexpr double kLargestShare = 1e15;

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
  refuse_together(arguments, "--cache-hit-rate", "--cache-pattern");
}

StepCache read_step_cache(const Arguments& arguments) {
  StepCache cache = step_cache_of(lowercase(trim(arguments.get("--cache").value_or("teacache"))));
  cache.calls_blocks = arguments.has("--cache-calls-blocks");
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
  return cache;
}

Routing read_routing(const Arguments& arguments) {
  constexpr std::string_view kZipf = "zipf:";
  const std::string given = arguments.get("--routing").value_or("");
  const std::string text = lowercase(trim(given));
  Routing routing{.is_realistic = text == "realistic"};
  bool is_valid = text == "uniform" || routing.is_realistic;
  if (std::error_code absent; !is_valid && std::filesystem::exists(given, absent)) {
    for (const char* option : {"--top-k", "--routed-tokens"}) {
      if (arguments.has(option))
        throw InputError(
            fmt::format("{} contradicts {}, which says what is chosen; leave it out", option, given));
    }
    return {.file = given};
  }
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
    throw InputError(
        fmt::format("--routing is {}; give uniform, realistic, zipf:S with S up to {}, each expert's share "
                    "as 8,4,2,1, or a file that exists",
                    quote(given), kSteepestSkew));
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
      {"--routing",
       "Draw the experts: realistic, uniform, zipf:S or shares as 8,4,2,1; or a file of real choices",
       Arity::Optional, "A,B", FileUse::Input},
      {"--top-k", "Experts that each token takes (default: the model's, or 2)", Arity::Optional, "N"},
      {"--routed-tokens", "Tokens at each router (default: as recorded; 1 in a layer table)", Arity::Optional,
       "N"},
      {"--seed", "For drawn cache hits and routing (default: 0)", Arity::Optional, "N"}};
}

void read_varying_options(const Arguments& arguments, WorkloadRequest& request) {
  refuse_idle_varying_options(arguments);
  if (has_step_cache(arguments)) request.cache = read_step_cache(arguments);
  if (arguments.has("--routing")) request.routing = read_routing(arguments);
  request.seed = static_cast<std::uint32_t>(read_count(arguments, "--seed", 0, kLargestSeed).value_or(0));
  request.has_seed = arguments.has("--seed");
}

}  // namespace api
}  // namespace offsim
