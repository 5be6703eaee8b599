#include <cmath>
#include <random>
#include <set>

#include "offsim/core/progress.hpp"
#include "offsim/sim/plan/spacing.hpp"

namespace offsim::planning {
namespace {

class LayoutSearch {
 public:
  LayoutSearch(const Profile& profile, const Allowance& allowance, const Machine& machine)
      : profile_(profile),
        allowance_(allowance),
        machine_(machine),
        spills_(allowance.ram || allowance.pinned) {
    for (const Sample& sample : profile.samples) {
      for (const std::size_t pass : sample.passes) work_ += profile.passes[pass].stretches.size();
    }
  }

  std::optional<Grouping> run(Effort effort) {
    const std::size_t count = profile_.items.size();
    consider({.items = std::vector<Choice>(count, {.keep = Keep::Run})});
    if (!best_ || allowance_.lasting < profile_.footprint) {
      consider({.items = std::vector<Choice>(count)});
      space(effort);
      if (count <= (effort == Effort::Thorough ? kMostEnumerated : kMostEnumerated / 2)) enumerate();
      if (best_ && count > 0 && !is_hidden() && (effort == Effort::Thorough || count <= kFewItems))
        anneal(effort);
    }
    if (!best_) return std::nullopt;
    shrink_buffer();
    return group_items(profile_, best_layout_, allowance_);
  }

 private:
  static constexpr std::size_t kMostEnumerated = 12;  // items

  std::optional<Estimate> consider(const Layout& layout) {
    const std::optional<Grouping> grouping = group_items(profile_, layout, allowance_);
    const std::optional<Estimate> found = grouping ? estimate(profile_, *grouping, machine_) : std::nullopt;
    if (found && (!best_ || found->beats(*best_))) {
      if (!runs_other_passes(profile_, *grouping)) return std::nullopt;
      best_ = found;
      best_layout_ = layout;
    }
    return found;
  }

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
  std::optional<std::pair<Estimate, Spacing>> try_buffers(Spacing spacing, Bytes least, double growth,
                                                          bool only_lasting) {
    constexpr double kPatience = 3;  // times the best buffer
    constexpr std::int64_t kMostItemsAhead = 64;
    const Bytes most =
        std::min(allowance_.device, std::max(profile_.largest, spacing.group) * kMostItemsAhead);
    std::optional<std::pair<Estimate, Spacing>> best;
    for (double size = std::max({spacing.smallest, spacing.group, least, Bytes(1)}).real();; size *= growth) {
      check_interrupt();
      spacing.buffer = std::min(most, Bytes::rounded(size));
      spacing.staying = allowance_.device - spacing.buffer;
      if (only_lasting) spacing.staying = std::min(spacing.staying, allowance_.lasting);
      Layout layout = space_evenly(profile_, spacing);
      if (only_lasting) layout.buffer = spacing.buffer;
      const std::optional<Estimate> found = consider(layout);
      if (found && (!best || found->beats(best->first))) best = {*found, spacing};
      if (spacing.buffer == most || is_hidden()) return best;
      if (best && size > kPatience * std::max(best->second.buffer, profile_.largest).real()) return best;
    }
  }

  // Varies one part of the recipe at a time, and keeps what helps.
  void space(Effort effort) {
    const double growth = effort == Effort::Thorough ? 1.1 : 1.5;
    const std::vector<Bytes> classes = size_classes();
    if (classes.empty()) return;
    Spacing recipe{.smallest = classes.front(), .largest = profile_.largest};
    std::optional<Estimate> record;
    const auto attempt = [&](const auto& change) {
      if (is_hidden()) return false;
      Spacing spacing = recipe;
      // Another recipe needs about as large a buffer.
      const Bytes least = record ? Bytes(recipe.buffer.count() / 3) : Bytes();
      change(spacing);
      const auto found = try_buffers(spacing, least, growth, false);
      if (!found || (record && !found->first.beats(*record))) return false;
      std::tie(record, recipe) = *found;
      return true;
    };
    attempt([](Spacing&) {});
    if (std::ranges::any_of(profile_.items, &Item::repeats))
      attempt([](Spacing& one) { one.keep_for_pass = true; });
    if (profile_.passes.size() > 1) attempt([](Spacing& one) { one.by_frequency = false; });
    // Small items need a small buffer, and large ones need few hooks.
    for (std::size_t index = classes.size(); index-- > 1;)
      attempt([&](Spacing& one) { one.largest = classes[index]; });
    for (std::size_t index = 1; index < classes.size(); ++index) {
      attempt([&](Spacing& one) {
        one.smallest = classes[index];
        one.largest = std::max(one.largest, classes[index] * 2);
      });
    }
    constexpr int kGroupPatience = 3;  // doublings that gain nothing
    Bytes group = Bytes(profile_.footprint.count() / std::ssize(profile_.items));
    for (int misses = 0; misses < kGroupPatience && group < allowance_.device && group < profile_.footprint;
         group = group * 2)
      misses = attempt([&](Spacing& one) { one.group = group; }) ? 0 : misses + 1;
    if (spills_) {  // such uploads hold the host, so it must not issue many at once
      for (const std::int64_t depth : {1, 2, 4, 8}) attempt([&](Spacing& one) { one.depth = depth; });
    }
    if (allowance_.lasting < allowance_.device) try_buffers(recipe, Bytes(), growth, true);
    if (effort == Effort::Thorough && record && !is_hidden()) scan_closely(recipe, classes);
  }

  // How well the groups pack into an arena changes with every few bytes, so near recipes are worth a try.
  void scan_closely(const Spacing& recipe, const std::vector<Bytes>& classes) {
    constexpr double kFineGrowth = 1.03;
    constexpr int kStepsEachWay = 20;
    Spacing spacing = recipe;
    for (const Bytes smallest : classes) {
      for (const Bytes size : classes) {
        if (size < smallest) continue;
        spacing.smallest = smallest;
        spacing.largest = size * 2;
        for (int step = -kStepsEachWay; step <= kStepsEachWay; ++step) {
          spacing.buffer = Bytes::rounded(recipe.buffer.real() * std::pow(kFineGrowth, step));
          spacing.staying = allowance_.device - spacing.buffer;
          if (spacing.buffer >= size && spacing.staying >= Bytes(0))
            consider(space_evenly(profile_, spacing));
        }
      }
    }
  }

  // Whether a large model's copies cost so little that more search is not worth its time.
  [[nodiscard]] bool is_hidden() const {
    constexpr double kNegligible = 3e-4;
    return best_ && profile_.items.size() > kFewItems &&
           best_->time <= (1 + kNegligible) * profile_.pass_time * static_cast<double>(profile_.calls);
  }

  // Whether a large model is still well short of both its compute time and the link's.
  [[nodiscard]] bool has_much_to_gain() const {
    constexpr double kMuch = 0.02;
    const double absent = 1 - allowance_.device.real() / profile_.footprint.real();
    const double link = 1e9 * seconds_at(machine_.pinned_upload_rate, absent * profile_.pass_bytes);
    return profile_.items.size() > kFewItems && !spills_ && profile_.calls > profile_.stages &&
           best_->time >
               (1 + kMuch) * std::max(profile_.pass_time, link) * static_cast<double>(profile_.calls);
  }

  void enumerate() {
    Layout layout{.items = std::vector<Choice>(profile_.items.size())};
    for (std::uint32_t staying = 0; staying < 1U << layout.items.size(); ++staying) {
      for (std::size_t index = 0; index < layout.items.size(); ++index)
        layout.items[index].keep = (staying >> index & 1U) != 0 ? Keep::Run : Keep::Use;
      consider(layout);
    }
  }

  std::size_t below(std::size_t count) { return random_() % count; }

  static void toggle(Choice& choice) { choice.keep = choice.keep == Keep::Run ? Keep::Use : Keep::Run; }

  void change_at_random(Layout& layout) {
    constexpr std::size_t kNear = 6;  // items to either side
    constexpr std::size_t kDepths = 6;
    enum Move : std::uint8_t { Toggle, SwapNear, SwapAny, Regroup, Other, Moves };
    const std::size_t count = layout.items.size();
    // Most changes that help start from an item that streams.
    std::size_t index = below(count);
    if (layout.items[index].keep == Keep::Run) index = below(count);
    Choice& choice = layout.items[index];
    const std::size_t move = below(Moves);
    if (move == Regroup) {
      choice.joins = !choice.joins;
    } else if (move == Other && profile_.items[index].repeats) {
      choice.keep = choice.keep == Keep::Pass ? Keep::Use : Keep::Pass;
    } else if (move == Other && spills_) {
      const auto depth = static_cast<std::int64_t>(below(kDepths + 1));
      layout.depth = depth == kDepths ? std::nullopt : std::optional(depth);
    } else {
      std::size_t other =
          move == SwapAny ? below(count) : (index + count * kNear + below(2 * kNear) - kNear) % count;
      for (std::size_t tried = 0; move != Toggle && tried < count; ++tried, other = (other + 1) % count) {
        if ((layout.items[other].keep == Keep::Run) == (choice.keep == Keep::Run)) continue;
        toggle(layout.items[other]);
        break;
      }
      toggle(choice);
    }
  }

  // Random changes, which may at first make things a little worse. The number of steps depends on the size
  // of the model alone, so the result does not depend on this computer's speed.
  void anneal(Effort effort) {
    constexpr std::size_t kWork = 12'000'000;  // markers
    constexpr std::size_t kLeastSteps = 600;
    constexpr std::size_t kMostSteps = 12'000;
    constexpr std::size_t kQuickFraction = 24;
    constexpr double kTolerance = 0.3;  // of the time for one item
    constexpr std::size_t kExtraEffort = 6;
    const std::size_t count = profile_.items.size();
    std::size_t steps =
        std::min(std::clamp(kWork / (work_ + 1), kLeastSteps, kMostSteps), 100 * count * count);
    if (effort == Effort::Quick) {
      steps /= kQuickFraction;
    } else if (has_much_to_gain()) {
      steps *= kExtraEffort;
    }
    Layout current = best_layout_;
    double time = best_->time;
    const double heat = kTolerance * time / static_cast<double>(count);
    for (std::size_t step = 0; step < steps; ++step) {
      check_interrupt();
      Layout layout = current;
      do change_at_random(layout);
      while (below(3) == 0);
      const std::optional<Estimate> found = consider(layout);
      const double cooling = 1 - static_cast<double>(step) / static_cast<double>(steps);
      if (!found || found->time > time + heat * cooling * cooling) continue;
      current = std::move(layout);
      time = found->time;
    }
  }

  // Memory that gains nothing is left free, but a few items of buffer stay to absorb uneven timing.
  void shrink_buffer() {
    constexpr std::int64_t kSpareItems = 4;
    Layout layout = best_layout_;
    for (Bytes buffer = group_items(profile_, layout, allowance_).value().buffer;;) {
      layout.buffer = buffer = Bytes(buffer.count() / 2);
      if (buffer <= profile_.largest * kSpareItems) return;
      const Estimate before = *best_;
      const std::optional<Estimate> found = consider(layout);
      if (!found || found->time > before.time + 1) return;
      if (!runs_other_passes(profile_, group_items(profile_, layout, allowance_).value())) return;
      best_layout_ = layout;
    }
  }

  const Profile& profile_;
  const Allowance& allowance_;
  const Machine& machine_;
  const bool spills_;
  std::size_t work_ = 0;  // markers in one estimate
  std::optional<Estimate> best_;
  Layout best_layout_;
  std::minstd_rand random_;  // NOLINT(cert-msc32-c,cert-msc51-cpp): a plan must be the same every time
};

}  // namespace

std::optional<Grouping> search(const Profile& profile, const Allowance& allowance, const Machine& machine,
                               Effort effort) {
  return LayoutSearch(profile, allowance, machine).run(effort);
}

}  // namespace offsim::planning
