#include "offsim/sim/plan/spacing.hpp"

#include <cmath>
#include <map>
#include <tuple>

namespace offsim::planning {
namespace {

// Items of a lower tier are all streamed before any of a higher one.
std::tuple<bool, int, int> tier_of(const Item& item, const Spacing& spacing) {
  constexpr double kTiersPerDoubling = 3;
  const auto level = [](double value) {
    return static_cast<int>(std::lround(kTiersPerDoubling * std::log2(value)));
  };
  const int frequency = spacing.by_frequency ? level(item.uploads + 1) : 0;
  if (item.footprint < spacing.smallest)
    return {true, frequency, level(spacing.smallest.real() / item.footprint.real())};
  return {false, frequency, item.footprint > spacing.largest ? 1 + level(item.footprint.real()) : 0};
}

// A leaky bucket: credit grows by `rate` in a pass, and streaming an item spends its bytes. Credit that the
// buffer could not hold is lost. Returns the bytes of the optional items that it streams.
double stream_at_rate(const Profile& profile, const std::vector<bool>& optional, double rate, double depth,
                      Layout& layout) {
  double credit = 0;
  double position = 0;
  double streamed = 0;
  for (std::size_t index = 0; index < optional.size(); ++index) {
    const Item& item = profile.items[index];
    const double bytes = item.footprint.real();
    credit = std::min(credit + rate * (item.position - position), std::max(depth, bytes));
    position = item.position;
    Keep& keep = layout.items[index].keep;
    if (optional[index]) keep = 2 * credit >= bytes ? Keep::Use : Keep::Run;
    if (keep == Keep::Run) continue;
    credit = std::max(credit - bytes, -depth);
    if (optional[index]) streamed += bytes;
  }
  return streamed;
}

// Streams at least `wanted` bytes of the tier, which has more.
void stream_part(const Profile& profile, const std::vector<std::size_t>& tier, Bytes wanted, Bytes buffer,
                 Layout& layout) {
  constexpr int kHalvings = 12;
  constexpr double kMostRate = 8;  // times the weights
  std::vector<bool> optional(profile.items.size(), false);
  for (const std::size_t index : tier) optional[index] = true;
  double low = wanted.real() / 2;
  double high = kMostRate * profile.footprint.real();
  for (int halving = 0; halving < kHalvings; ++halving) {
    const double rate = std::sqrt(low * high);
    if (stream_at_rate(profile, optional, rate, buffer.real(), layout) < wanted.real()) {
      low = rate;
    } else {
      high = rate;
    }
  }
  wanted -= Bytes::rounded(stream_at_rate(profile, optional, high, buffer.real(), layout));
  // Items that share one instant get no credit at any rate.
  for (auto index = tier.rbegin(); index != tier.rend() && wanted > Bytes(0); ++index) {
    if (std::exchange(layout.items[*index].keep, Keep::Use) == Keep::Run)
      wanted -= profile.items[*index].footprint;
  }
}

void join_neighbours(const Profile& profile, const Spacing& spacing, Layout& layout) {
  Bytes streamed;
  Bytes staying;
  for (std::size_t index = 0; index < layout.items.size(); ++index) {
    const Item& item = profile.items[index];
    Choice& choice = layout.items[index];
    if (choice.keep == Keep::Use && item.repeats && spacing.keep_for_pass) {
      choice.keep = Keep::Pass;
      continue;
    }
    Bytes& group = choice.keep == Keep::Run ? staying : streamed;
    choice.joins = group + item.footprint <= spacing.group;
    group = choice.joins ? group + item.footprint : item.footprint;
  }
}

}  // namespace

Layout space_evenly(const Profile& profile, const Spacing& spacing) {
  Layout layout{.items = std::vector<Choice>(profile.items.size(), {.keep = Keep::Run}),
                .depth = spacing.depth};
  std::map<std::tuple<bool, int, int>, std::vector<std::size_t>> tiers;
  for (std::size_t index = 0; index < profile.items.size(); ++index) {
    const Item& item = profile.items[index];
    if (item.footprint <= spacing.buffer) tiers[tier_of(item, spacing)].push_back(index);
  }
  Bytes wanted = profile.footprint - spacing.staying;
  for (const auto& entry : tiers) {
    if (wanted <= Bytes(0)) break;
    Bytes all;
    for (const std::size_t index : entry.second) {
      all += profile.items[index].footprint;
      layout.items[index].keep = Keep::Use;
    }
    if (all > wanted) stream_part(profile, entry.second, wanted, spacing.buffer, layout);
    wanted -= all;
  }
  join_neighbours(profile, spacing, layout);
  return layout;
}

}  // namespace offsim::planning
