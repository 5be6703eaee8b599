// Fits the figures of workloads/language/router_model.cpp to real traces, and leaves out each trace in turn.
// Usage: routing_fit FOLDER, the one that docs/appendix/accuracy.md names.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <map>

#include "offsim/core/files.hpp"
#include "offsim/schedules/language/expert_cache.hpp"
#include "offsim/workloads/language/route_files.hpp"
#include "offsim/workloads/language/router_model.hpp"

namespace offsim {
namespace {

struct Trace {
  const char* file;
  std::int32_t experts;
  bool is_specialised;
};
constexpr std::array kTraces{Trace{"olmoe_prose.jsonl.gz", 64, false},
                             Trace{"qwen_prose.jsonl.gz", 60, false},
                             Trace{"granite_prose.jsonl.gz", 40, false},
                             Trace{"qwen.route.csv.gz", 128, true}, Trace{"gptoss.route.csv.gz", 128, true}};
constexpr std::array kCachedShares{0.0625, 0.125, 0.25, 0.375, 0.5, 0.75};

// What a draw should have in common with a trace, each as a share.
struct Traits {
  std::vector<double> hit_rates;  // of LRU from cold, for each of kCachedShares
  double shared_with_last = 0;
  double used_by_64_tokens = 0;
};

Workload workload_with(std::size_t layers, const ExpertLayer& layer, std::int64_t steps) {
  Workload workload;
  workload.stages.push_back({.passes = std::vector<PassId>(steps)});
  ExpertLayer fused = layer;
  fused.fused = {workload.tensors.add({.bytes = Bytes(layer.experts)})};
  Mixture mixture{.layers = std::vector(layers, fused)};
  mixture.routes = drawn_routes(mixture.layers, 1, 0);
  workload.mixture = std::make_shared<Mixture>(mixture);
  return workload;
}

double mean_distinct(const Workload& workload, std::int64_t tokens) {
  double sum = 0;
  double count = 0;
  for (std::size_t layer = 0; layer < workload.mixture->layers.size(); ++layer) {
    for (std::int64_t first = 0; first + tokens <= std::ssize(workload.stages[0].passes);
         first += tokens / 2) {
      sum += static_cast<double>(chosen_experts(workload, layer, {first, tokens}).size());
      ++count;
    }
  }
  return sum / count;
}

Traits traits_of(const Workload& workload) {
  const ExpertLayer& layer = workload.mixture->layers.front();
  const auto all = static_cast<double>(workload.mixture->layers.size() * layer.experts);
  Traits traits{.shared_with_last = 2 - mean_distinct(workload, 2) / layer.top_k,
                .used_by_64_tokens = mean_distinct(workload, 64) / layer.experts};
  for (const double share : kCachedShares)
    traits.hit_rates.push_back(expected_hit_rate(workload, {.slots = std::llround(share * all)}));
  return traits;
}

double squared_error(const Traits& drawn, const Traits& real) {
  double sum = std::pow(drawn.shared_with_last - real.shared_with_last, 2) +
               std::pow(drawn.used_by_64_tokens - real.used_by_64_tokens, 2);
  for (std::size_t size = 0; size < kCachedShares.size(); ++size)
    sum += std::pow(drawn.hit_rates[size] - real.hit_rates[size], 2);
  return sum;
}

constexpr std::array kRepeats{0.12, 0.15, 0.18, 0.21};
constexpr std::size_t kSkews = 9;

RouterFit grid_point(std::size_t repeats, std::size_t balanced, std::size_t specialised) {
  return {0.66 + 0.03 * static_cast<double>(balanced), 1.9 + 0.1 * static_cast<double>(specialised),
          kRepeats[repeats]};
}

using Errors = std::array<std::array<double, kSkews>, kRepeats.size()>;

struct Measured {
  Trace trace;
  ExpertLayer layer;
  std::size_t layers = 0;
  std::int64_t steps = 0;
  Traits real;
  Errors errors{};  // a trace depends on the skew of its own kind alone

  [[nodiscard]] Traits drawn(const RouterFit& fit) const {
    ExpertLayer routed = layer;
    routed.router = std::make_shared<RouterModel>(fitted_router(fit, layer.experts, layer.top_k, ""));
    return traits_of(workload_with(layers, routed, steps));
  }
};

Measured measure(const std::string& folder, const Trace& trace) {
  const RouteTable table = parse_routing(read_file(folder + "/" + trace.file), trace.file);
  Measured measured{
      trace, {.experts = trace.experts, .top_k = top_k_of(table, 0)}, table.layers.size(), table.steps};
  Workload workload = workload_with(measured.layers, measured.layer, table.steps);
  set_routes(workload, table);  // with no pass for its prompt
  measured.real = traits_of(workload);
  for (std::size_t repeats = 0; repeats < kRepeats.size(); ++repeats) {
    for (std::size_t skew = 0; skew < kSkews; ++skew)
      measured.errors[repeats][skew] =
          squared_error(measured.drawn(grid_point(repeats, skew, skew)), measured.real);
  }
  return measured;
}

RouterFit best_fit(const std::vector<Measured>& all, const Measured* left_out) {
  std::map<double, RouterFit> by_error;
  for (std::size_t repeats = 0; repeats < kRepeats.size(); ++repeats) {
    std::array<std::array<double, kSkews>, 2> sums{};
    for (const Measured& each : all) {
      for (std::size_t skew = 0; skew < kSkews && &each != left_out; ++skew)
        sums[each.trace.is_specialised ? 1 : 0][skew] += each.errors[repeats][skew];
    }
    const auto best = [&](int kind) { return std::ranges::min_element(sums[kind]) - sums[kind].begin(); };
    by_error[sums[0][best(0)] + sums[1][best(1)]] = grid_point(repeats, best(0), best(1));
  }
  return by_error.begin()->second;
}

std::string spelt(const RouterFit& fit) {
  return fmt::format("skews {:.2f} and {:.1f}, repeats {}", fit.balanced_skew, fit.specialised_skew,
                     fit.repeats);
}

std::string row_of(const Traits& traits) {
  std::vector<double> percent = traits.hit_rates;
  percent.insert(percent.end(), {traits.shared_with_last, traits.used_by_64_tokens});
  for (double& each : percent) each *= 100;
  return fmt::format("{:6.1f}", fmt::join(percent, ""));
}

void report(const std::string& folder) {
  std::vector<Measured> all;
  for (const Trace& trace : kTraces) all.push_back(measure(folder, trace));
  fmt::print("LRU's hit rate with {} of the experts; shared with the last token; used by 64 tokens\n",
             kCachedShares);
  const RouterFit whole = best_fit(all, nullptr);
  for (const Measured& each : all) {
    const RouterFit fit = best_fit(all, &each);
    fmt::print("{}\n  real    {}\n  left out{}   {}\n  fitted  {}\n", each.trace.file, row_of(each.real),
               row_of(each.drawn(fit)), spelt(fit), row_of(each.drawn(whole)));
  }
  fmt::print("From all: {}\n", spelt(whole));
}

}  // namespace
}  // namespace offsim

int main(int count, char** words) {
  try {
    offsim::report(count > 1 ? words[1] : "../shared/routing");
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 2;
  }
}
