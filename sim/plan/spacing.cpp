#include "offsim/sim/plan/spacing.hpp"

#include <cmath>
#include <map>
#include <tuple>

#include "offsim/sim/plan/spread.hpp"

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

// Streams at least `wanted` bytes of the tier, which has more.
void stream_part(const Profile& profile, const std::vector<std::size_t>& tier, Bytes wanted, Bytes buffer,
                 Layout& layout) {
  std::vector<Piece> pieces;
  pieces.reserve(profile.items.size());
  for (const Item& item : profile.items)
    pieces.push_back({item.position, item.footprint, layout.items[pieces.size()].keep != Keep::Run});
  for (const std::size_t index : tier) pieces[index].is_optional = true;
  spread_over_time(pieces, wanted, buffer);
  for (const std::size_t index : tier) layout.items[index].keep = pieces[index].moves ? Keep::Use : Keep::Run;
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

Layout space_evenly(const Profile& profile, const Allowance& allowance, const Spacing& spacing) {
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
  if (allowance.spills()) spread_homes(profile, allowance, spacing.staging, layout);
  return layout;
}

}  // namespace offsim::planning
