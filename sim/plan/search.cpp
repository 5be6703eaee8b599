#include <cmath>
#include <set>

#include "offsim/sim/plan/anneal.hpp"
#include "offsim/sim/plan/spacing.hpp"

namespace offsim::planning {
namespace {

class LayoutSearch {
 public:
  LayoutSearch(const Profile& profile, const Allowance& allowance, const Machine& machine, Effort effort)
      : profile_(profile), allowance_(allowance), effort_(effort), candidates_(profile, allowance, machine) {}

  std::optional<Grouping> run() {
    const std::size_t count = profile_.items.size();
    candidates_.consider({.items = std::vector<Choice>(count, {.keep = Keep::Run})});
    if (!candidates_.best() || allowance_.lasting < profile_.footprint) {
      candidates_.consider({.items = std::vector<Choice>(count)});
      space();
      if (count <= (effort_ == Effort::Thorough ? kMostEnumerated : kMostEnumerated / 2)) enumerate();
      if (candidates_.best() && count > 0 && !candidates_.is_settled() &&
          (effort_ == Effort::Thorough || count <= kFewItems)) {
        const std::size_t steps = annealing_steps();
        anneal(candidates_, candidates_.best_layout(), steps);
        // A few large items fill the host's memory in many ways that are far apart.
        if (allowance_.spills() && count <= kFewItems)
          anneal(candidates_, candidates_.best_layout(), steps + 1);
        if (allowance_.turns) let_items_take_turns(candidates_, steps);
      }
    }
    if (!candidates_.best()) return std::nullopt;
    return group_items(profile_, with_smaller_buffer(), allowance_);
  }

 private:
  static constexpr std::size_t kMostEnumerated = 12;  // items

  // Powers of two that part the items' sizes.
  [[nodiscard]] std::vector<Bytes> size_classes() const {
    constexpr std::int64_t kSpan = 64;  // below the largest
    std::set<int> levels;
    for (const Item& item : profile_.items) {
      if (item.footprint * kSpan >= profile_.largest) levels.insert(std::ilogb(item.footprint.real()));
    }
    std::vector<Bytes> classes;
    classes.reserve(levels.size());
    for (const int level : levels) classes.push_back(Bytes::rounded(std::ldexp(1, level)));
    return classes;
  }

  // The best buffer for one recipe. Small buffers come first, so once larger ones only lose, it stops.
  std::optional<std::pair<Estimate, Spacing>> try_buffers(Spacing spacing, Bytes least, bool only_lasting) {
    const double growth = effort_ == Effort::Thorough ? 1.1 : 1.5;
    constexpr double kPatience = 3;  // times the best buffer
    constexpr std::int64_t kMostItemsAhead = 64;
    const Bytes most =
        std::min(allowance_.device, std::max(profile_.largest, spacing.group) * kMostItemsAhead);
    std::optional<std::pair<Estimate, Spacing>> best;
    for (double size = std::max({spacing.smallest, spacing.group, least, Bytes(1)}).real();; size *= growth) {
      spacing.buffer = std::min(most, Bytes::rounded(size));
      spacing.staying = allowance_.device - spacing.buffer;
      if (only_lasting) spacing.staying = std::min(spacing.staying, allowance_.lasting);
      Layout layout = space_evenly(profile_, allowance_, spacing);
      if (only_lasting) layout.buffer = spacing.buffer;
      const std::optional<Estimate> found = candidates_.consider(layout);
      if (found && (!best || found->beats(best->first))) best = {*found, spacing};
      if (spacing.buffer == most || candidates_.is_settled()) return best;
      if (best && size > kPatience * std::max(best->second.buffer, profile_.largest).real()) return best;
    }
  }

  // Tries the recipe with one part changed, and keeps the change if it helps.
  template <class Change>
  bool attempt(const Change& change) {
    if (candidates_.is_settled()) return false;
    Spacing spacing = recipe_;
    // Another recipe needs about as large a buffer.
    const Bytes least = record_ ? Bytes(recipe_.buffer.count() / 3) : Bytes();
    change(spacing);
    const auto found = try_buffers(spacing, least, false);
    if (!found || (record_ && !found->first.beats(*record_))) return false;
    std::tie(record_, recipe_) = *found;
    return true;
  }

  void vary_staging(const std::vector<Bytes>& classes) {
    if (!allowance_.spills() || allowance_.ring) return;
    for (const Bytes size : classes) attempt([&](Spacing& one) { one.staging.largest = size * 2; });
    for (const std::int64_t groups : {0, 1, 2, 3, 4, 6, 10, 16})
      attempt([&](Spacing& one) { one.staging.ring_groups = groups; });
  }

  // Small items need a small buffer, and large ones need few hooks.
  void vary_sizes(const std::vector<Bytes>& classes) {
    constexpr int kGroupPatience = 3;  // doublings that gain nothing
    for (std::size_t index = classes.size(); index-- > 1;)
      attempt([&](Spacing& one) { one.largest = classes[index]; });
    for (const Bytes size : classes) {
      attempt([&](Spacing& one) {
        one.smallest = size;
        one.largest = std::max(one.largest, size * 2);
      });
    }
    Bytes group = Bytes(profile_.footprint.count() / std::ssize(profile_.items));
    for (int misses = 0; misses < kGroupPatience && group < allowance_.device && group < profile_.footprint;
         group = group * 2)
      misses = attempt([&](Spacing& one) { one.group = group; }) ? 0 : misses + 1;
  }

  void space() {
    constexpr int kRounds = 3;
    const std::vector<Bytes> classes = size_classes();
    if (classes.empty()) return;
    recipe_ = {.smallest = classes.front(), .largest = profile_.largest};
    attempt([](Spacing&) {});
    vary_staging(classes);
    if (std::ranges::any_of(profile_.items, &Item::repeats))
      attempt([](Spacing& one) { one.keep_for_pass = true; });
    if (profile_.passes.size() > 1) attempt([](Spacing& one) { one.by_frequency = false; });
    for (int round = 0; round < kRounds; ++round) {
      const std::optional<Estimate> before = record_;
      vary_sizes(classes);
      vary_staging(classes);
      if (effort_ == Effort::Quick || !has_much_to_gain() || !before || !record_->beats(*before)) break;
    }
    if (allowance_.spills()) {  // uploads without a ring hold the host, so it must not issue many at once
      for (const std::int64_t depth : {1, 2, 4, 8}) attempt([&](Spacing& one) { one.depth = depth; });
    }
    if (allowance_.lasting < allowance_.device) try_buffers(recipe_, Bytes(), true);
    if (effort_ == Effort::Thorough && record_ && !candidates_.is_settled()) scan_closely(classes);
  }

  // How well the groups pack into an arena changes with every few bytes, so near recipes are worth a try.
  void scan_closely(const std::vector<Bytes>& classes) {
    constexpr double kFineGrowth = 1.03;
    constexpr int kStepsEachWay = 20;
    Spacing spacing = recipe_;
    for (const Bytes smallest : classes) {
      for (const Bytes size : classes) {
        if (size < smallest) continue;
        spacing.smallest = smallest;
        spacing.largest = size * 2;
        for (int step = -kStepsEachWay; step <= kStepsEachWay; ++step) {
          spacing.buffer = Bytes::rounded(recipe_.buffer.real() * std::pow(kFineGrowth, step));
          spacing.staying = allowance_.device - spacing.buffer;
          if (spacing.buffer >= size && spacing.staying >= Bytes(0))
            candidates_.consider(space_evenly(profile_, allowance_, spacing));
        }
      }
    }
  }

  void enumerate() {
    Layout layout{.items = std::vector<Choice>(profile_.items.size())};
    for (std::uint32_t staying = 0; staying < 1U << layout.items.size(); ++staying) {
      for (std::size_t index = 0; index < layout.items.size(); ++index)
        layout.items[index].keep = (staying >> index & 1U) != 0 ? Keep::Run : Keep::Use;
      if (!allowance_.spills()) {
        candidates_.consider(layout);
        continue;
      }
      for (const std::int64_t groups : {0, 1, 2}) {
        spread_homes(profile_, allowance_, {.ring_groups = groups}, layout);
        if (!candidates_.consider(layout)) break;
      }
    }
  }

  // They depend on the model alone, so that the result does not depend on this computer's speed.
  [[nodiscard]] std::size_t annealing_steps() const {
    constexpr std::size_t kWork = 12'000'000;  // markers
    constexpr std::size_t kLeastSteps = 600;
    constexpr std::size_t kMostSteps = 12'000;
    constexpr std::size_t kQuickFraction = 24;
    constexpr std::size_t kExtraEffort = 6;
    std::size_t markers = 1;  // in one estimate
    for (const Sample& sample : profile_.samples) {
      for (const std::size_t pass : sample.passes) markers += profile_.passes[pass].stretches.size();
    }
    const std::size_t count = profile_.items.size();
    const std::size_t steps =
        std::min(std::clamp(kWork / markers, kLeastSteps, kMostSteps), 100 * count * count);
    if (effort_ == Effort::Quick) return steps / kQuickFraction;
    return has_much_to_gain() ? steps * kExtraEffort : steps;
  }

  [[nodiscard]] bool has_much_to_gain() const {
    constexpr double kLittle = 0.02;
    return profile_.items.size() > kFewItems && profile_.calls > profile_.stages &&
           !candidates_.is_within(kLittle);
  }

  // Memory that gains nothing is left free, but a few items of buffer stay to absorb uneven timing.
  Layout with_smaller_buffer() {
    constexpr std::int64_t kSpareItems = 4;
    const double time = candidates_.best()->time;
    Layout best = candidates_.best_layout();
    for (Bytes buffer = group_items(profile_, best, allowance_).value().buffer;;) {
      Layout layout = best;
      layout.buffer = buffer = Bytes(buffer.count() / 2);
      if (buffer <= profile_.largest * kSpareItems) return best;
      const std::optional<Estimate> found = candidates_.consider(layout);
      if (!found || found->time > time + 1) return best;
      if (!runs_other_passes(profile_, group_items(profile_, layout, allowance_).value())) return best;
      best = std::move(layout);
    }
  }

  const Profile& profile_;
  const Allowance& allowance_;
  const Effort effort_;
  Candidates candidates_;
  Spacing recipe_;  // the best so far
  std::optional<Estimate> record_;
};

}  // namespace

std::optional<Grouping> search(const Profile& profile, const Allowance& allowance, const Machine& machine,
                               Effort effort) {
  return LayoutSearch(profile, allowance, machine, effort).run();
}

}  // namespace offsim::planning
