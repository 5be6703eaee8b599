#include "offsim/sim/plan/anneal.hpp"

#include <random>

namespace offsim::planning {
namespace {

class RandomChanges {
 public:
  RandomChanges(const Profile& profile, const Allowance& allowance, std::size_t seed)
      : profile_(profile), random_(seed) {
    if (std::ranges::any_of(profile.items, &Item::repeats)) moves_.push_back(Move::KeepForPass);
    if (allowance.spills()) moves_.insert(moves_.end(), {Move::Rehouse, Move::SwapHomes, Move::Pace});
  }

  void apply(Layout& layout) {
    do change(layout);
    while (below(3) == 0);
  }

 private:
  enum class Move : std::uint8_t {
    Toggle,
    SwapNear,
    SwapAny,
    Regroup,
    KeepForPass,
    Rehouse,
    SwapHomes,
    Pace
  };

  static bool is_resident(const Choice& choice) { return choice.keep == Keep::Run; }

  static void toggle(Choice& choice) {
    choice.keep = is_resident(choice) ? Keep::Use : Keep::Run;
    choice.stays = 0;
  }

  std::size_t below(std::size_t count) { return random_() % count; }

  // Starts near `index` or anywhere, and gives the first that passes the test; `index` if none does.
  template <class Test>
  Choice& partner(Layout& layout, std::size_t index, bool near, const Test& test) {
    constexpr std::size_t kNear = 6;  // items to either side
    const std::size_t count = layout.items.size();
    const std::size_t first = near ? index + count * kNear + below(2 * kNear) - kNear : below(count);
    for (std::size_t other = first; other < first + count; ++other) {
      if (test(layout.items[other % count])) return layout.items[other % count];
    }
    return layout.items[index];
  }

  void change(Layout& layout) {
    // Most changes that help start from an item that streams.
    std::size_t index = below(layout.items.size());
    if (is_resident(layout.items[index])) index = below(layout.items.size());
    if (layout.period > 1 && below(2) == 0) return change_turns(layout, index);
    Choice& choice = layout.items[index];
    switch (const Move move = moves_[below(moves_.size())]) {
      case Move::Toggle:
        return toggle(choice);
      case Move::SwapNear:
      case Move::SwapAny: {
        Choice& other = partner(layout, index, move == Move::SwapNear,
                                [&](const Choice& each) { return is_resident(each) != is_resident(choice); });
        std::swap(choice.home, other.home);
        if (&other != &choice) toggle(other);
        return toggle(choice);
      }
      case Move::Regroup:
        choice.joins = !choice.joins;
        return;
      case Move::KeepForPass:
        if (profile_.items[index].repeats) choice.keep = choice.keep == Keep::Pass ? Keep::Use : Keep::Pass;
        return;
      case Move::Rehouse:
        choice.home = static_cast<Home>(below(3));
        return;
      case Move::SwapHomes:
        return std::swap(choice.home, partner(layout, index, below(2) == 0, [&](const Choice& each) {
                                        return !is_resident(each) && each.home != choice.home;
                                      }).home);
      case Move::Pace:
        return change_pace(layout);
    }
  }

  // Uploads without a ring hold the host, which then must not issue many at once.
  void change_pace(Layout& layout) {
    constexpr std::size_t kDepths = 6;
    const auto any_size = [&] { return profile_.items[below(profile_.items.size())].bytes; };
    const Bytes ring = layout.ring.value_or(profile_.largest * 2);
    if (const std::size_t way = below(4); way == 0) {
      const auto depth = static_cast<std::int64_t>(below(2 * kDepths));
      layout.depth = depth < std::int64_t{kDepths} ? std::optional(depth) : std::nullopt;
    } else if (way == 1) {
      layout.ring = Bytes();
      for (std::size_t count = below(4); count > 0; --count) *layout.ring += any_size();
    } else {
      layout.ring = way == 2 ? ring + any_size() : std::max(ring - any_size(), Bytes());
    }
  }

  void change_turns(Layout& layout, std::size_t index) {
    const auto every_pass = static_cast<std::uint32_t>((std::uint64_t{1} << layout.period) - 1);
    const auto passes_of = [&](const Choice& choice) {
      return is_resident(choice) ? every_pass : choice.stays;
    };
    const auto flip = [&](Choice& choice, std::uint32_t passes) {
      passes ^= passes_of(choice);
      choice.keep = passes == every_pass ? Keep::Run : Keep::Use;
      choice.stays = passes == every_pass ? 0 : passes;
    };
    Choice& choice = layout.items[index];
    std::uint32_t passes = below(2) == 0 ? 1U << below(layout.period) : random_() & every_pass;
    if (below(4) != 0) {  // another item takes over those turns
      Choice& other = partner(layout, index, below(2) == 0, [&](const Choice& each) {
        return ((passes_of(each) ^ passes_of(choice)) & passes) != 0;
      });
      passes &= passes_of(other) ^ passes_of(choice);
      flip(other, passes);
    }
    flip(choice, passes);
  }

  const Profile& profile_;
  std::vector<Move> moves_{Move::Toggle, Move::SwapNear, Move::SwapAny, Move::Regroup};
  std::minstd_rand random_;
};

// Places on the device that pass on to the next of the large items, or to the one before, with every pass.
// They start evenly spaced. None if the cycle is too long.
std::optional<Layout> rotating_layout(const Profile& profile, Layout layout, std::int64_t places,
                                      std::int64_t shift) {
  std::vector<std::size_t> large;
  for (std::size_t item = 0; item < profile.items.size(); ++item) {
    if (profile.items[item].footprint * 2 > profile.largest) large.push_back(item);
  }
  const std::int64_t count = std::ssize(large);
  const std::int64_t stride = count + shift;  // in uses of large items, from one stay's start to the next's
  if (places >= count || stride < 2 || stride > kLongestTurns) return std::nullopt;
  layout.period = static_cast<std::int32_t>(stride);
  for (const std::size_t item : large) layout.items[item] = {};
  for (std::int64_t place = 0; place < places; ++place) {
    for (std::int64_t use = place * stride / places; use < count * stride; use += stride)
      layout.items[large[use % count]].stays |= 1U << use / count;
  }
  return layout;
}

}  // namespace

void anneal(Candidates& candidates, Layout start, std::size_t steps) {
  // Of the time for one item. A large model has too many ways to get worse for more.
  const double tolerance = start.items.size() <= kFewItems ? 0.3 : 0.03;
  RandomChanges changes(candidates.profile(), candidates.allowance(), steps);
  const std::optional<Estimate> first = candidates.consider(start);
  if (!first) return;
  double time = first->time;
  const double heat = tolerance * time / static_cast<double>(start.items.size());
  for (std::size_t step = 0; step < steps; ++step) {
    Layout layout = start;
    changes.apply(layout);
    const std::optional<Estimate> found = candidates.consider(layout);
    const double cooling = 1 - static_cast<double>(step) / static_cast<double>(steps);
    if (!found || found->time > time + heat * cooling * cooling) continue;
    start = std::move(layout);
    time = found->time;
  }
}

void let_items_take_turns(Candidates& candidates, std::size_t steps) {
  const Profile& profile = candidates.profile();
  Layout fixed = candidates.best_layout();
  fixed.buffer.reset();
  for (const std::int32_t period : {2, 3}) {
    fixed.period = period;
    anneal(candidates, fixed, steps);
  }
  for (const std::int64_t shift : {-1, 1}) {
    for (std::int64_t places = 1; const auto layout = rotating_layout(profile, fixed, places, shift);
         ++places) {
      if (!candidates.consider(*layout)) break;
    }
  }
}

}  // namespace offsim::planning
