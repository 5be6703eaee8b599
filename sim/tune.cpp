#include "offsim/sim/tune.hpp"

#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/schedules/neighbours.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/spelling.hpp"

namespace offsim {
namespace {

// A trial costs about as much as the workload's distinct passes have steps. A layer table has three to a row.
// It costs more where few passes repeat, as under a policy that follows the routers.
constexpr std::int64_t kOperationsPerStep = 10;
constexpr std::int64_t kStepsOfSmallWorkload = 1'000;
constexpr std::int64_t kStepsOfWholeDial = 4'000;  // up to which every setting is tried
// For all trials beyond the dials that are always turned: about 25 of Flux, or 4 if nobody can run the row.
constexpr std::int64_t kStepsToSpend = 400'000;
constexpr std::int64_t kStepsToSpendOnAStudy = 80'000;
constexpr std::int64_t kMostExtraTrials = 400;
// Of a run's time. A smaller loss is not worth another trial.
constexpr double kNotableShare = 0.005;
constexpr double kPromising = 1.2;  // times the best, up to which a dial is turned back
constexpr Bytes kStepBack = kMiB * 256;
// A dial with more settings, such as one for each row of a long table, is not turned one setting at a time.
constexpr std::int64_t kSettingsOfFineDial = 2'048;
constexpr std::int64_t kFirstStepsOfFineDial = 64;  // from end to end
constexpr double kLeastGainOnFineDial = 0.001;      // of a run's time

// Many options make no difference to a given model.
bool have_same_operations(const Program& one, const Program& other) {
  const auto same_memory = [](const Buffer& a, const Buffer& b) {
    return std::tie(a.place, a.bytes, a.tensors, a.inside) == std::tie(b.place, b.bytes, b.tensors, b.inside);
  };
  const auto same_passes = [](const std::vector<Repeat>& a, const std::vector<Repeat>& b) {
    return std::ranges::equal(a, b,
                              [](Repeat x, Repeat y) { return x.body == y.body && x.times == y.times; });
  };
  // A program's own kernels are not compared, so it never counts as a repeat.
  return one.kernels.empty() && other.kernels.empty() && one.setup == other.setup &&
         one.bodies == other.bodies && one.mapped == other.mapped && one.slices == other.slices &&
         std::ranges::equal(one.stages, other.stages, same_passes) &&
         std::ranges::equal(one.buffers, other.buffers, same_memory);
}

enum class Safety : std::uint8_t { Assumed, Checked };

class Tuner {
 public:
  Tuner(const Workload& workload, const Machine& machine, const Policy& policy, Bytes margin, Safety safety)
      : workload_(workload), machine_(machine), policy_(policy), safety_(safety), limited_(machine) {
    if (limited_.device_memory) {
      *limited_.device_memory -= std::min(margin, *limited_.device_memory);
      room_ = *limited_.device_memory - machine.context - machine.workspace -
              peak_activations(workload, main_component(workload));
    }
    for (const Pass& pass : workload.passes) steps_ += std::ssize(pass.steps);
  }

  std::optional<Prediction> run() {
    const std::vector<Dial> dials = policy_.dials(workload_, policy_.solves_dials ? limited_ : machine_);
    if (policy_.solves_dials) {
      for (const Dial& dial : dials) try_setting(dial, 0, Use::OnlyIfBest);
      return best_or_smallest(dials);
    }
    using enum Dial::Worth;
    for (const Dial& dial : dials) {
      if (dial.worth == Always && (is_small() || !is_compute_bound())) turn(dial);
    }
    try_schedule(policy_.name, nullptr, 0, Use::Steering);
    const std::int64_t steps = best_ && !best_->is_runnable ? kStepsToSpendOnAStudy : kStepsToSpend;
    const std::int64_t extra = std::min(steps / cost_of_trial(), kMostExtraTrials);
    trials_left_ = extra / 2;
    for (const Dial& dial : dials) {
      if (dial.worth == IfCheap && (is_small() || !best_ || may_go_on())) turn(dial);
    }
    for (const Dial& dial : dials) {
      if (dial.worth == LastResort && (is_small() || !best_)) turn(dial);
    }
    trials_left_ = std::max<std::int64_t>(trials_left_, 0) + extra / 2;
    polish(dials);
    return best_or_smallest(dials);
  }

  [[nodiscard]] bool found_one_that_fits() const { return best_.has_value(); }

 private:
  std::optional<Prediction> best_or_smallest(const std::vector<Dial>& dials) {
    if (best_) return summarize(workload_, best_->program, machine_, best_->timing);
    for (std::int64_t index = 0; !dials.empty() && index <= dials.front().last; ++index) {
      const std::optional<ParsedSchedule> parsed = accepted(dials.front().at(index).schedule);
      if (!parsed) continue;
      const std::optional<Program> smallest = program_of(parsed->spelling);
      return smallest ? std::optional(summarize(workload_, *smallest, machine_)) : std::nullopt;
    }
    return std::nullopt;
  }

  // Whether a trial decides which comes next. If not, a slow one need not be run within the margin.
  enum class Use : std::uint8_t { Steering, OnlyIfBest };

  struct Trial {
    bool is_rejected = false;
    std::optional<Bytes> live;  // the main stage's bytes, if the device holds it
    Nanoseconds total;
    bool is_crowded = false;  // the allocator has taken nearly all the memory
  };

  struct Best {
    Program program;
    Timing timing;
    bool is_runnable = false;
    bool is_safe = true;
    const Dial* dial = nullptr;  // none once an option has been changed
    std::int64_t index = 0;
  };

  // Finds the fullest setting that the device holds: from an estimate, in growing steps, then by bisection.
  void turn(const Dial& dial) {
    const std::int64_t estimate = room_ ? fullest_within(dial, *room_) : dial.last;
    std::int64_t holds = -1;
    std::int64_t fails = dial.last + 1;
    std::int64_t index = estimate;
    const bool is_fine = dial.last > kSettingsOfFineDial;
    Nanoseconds total;  // at `holds`
    for (std::int64_t step = is_fine ? dial.last / kFirstStepsOfFineDial : 1; fails - holds > 1; step *= 2) {
      const Trial trial = try_setting(dial, index);
      if (trial.live || (trial.is_rejected && index < estimate)) {  // a runtime may reject too little, too
        holds = index;
        total = trial.total;
        if (trial.live) fails = std::min(fails, first_too_large(dial, index, *trial.live));
        index += step;
      } else {
        fails = index;
        index = std::max<std::int64_t>(0, index - step);
      }
      if (is_fine && !may_gain_between(dial, holds, fails, total)) break;
      if (index <= holds || index >= fails) index = (holds + fails + 1) / 2;
    }
    if (holds > 0 && holds < estimate && !is_small()) room_ = dial.at(holds).weights;
    const std::int64_t top = std::max(holds, estimate);
    if (steps_ * top > kStepsOfWholeDial) return turn_back(dial, holds);
    for (index = 0; index <= top; ++index) try_setting(dial, index);
  }

  // At best, the time falls in step with the weights that are still streamed.
  [[nodiscard]] bool may_gain_between(const Dial& dial, std::int64_t holds, std::int64_t fails,
                                      Nanoseconds total) const {
    if (!best_ || total == Nanoseconds(0) || holds == dial.last) return true;
    const double left = static_cast<double>(dial.last - (fails - 1)) / static_cast<double>(dial.last - holds);
    return total.real() * left < (1 - kLeastGainOnFineDial) * best_->timing.total.real();
  }

  // A nearly full allocator keeps emptying its cache, so less can be faster. The best is usually near the
  // fullest setting that leaves it room.
  void turn_back(const Dial& dial, std::int64_t index) {
    if (index <= 0 || !best_ || is_compute_bound()) return;
    const std::int64_t fullest = index;
    const auto goes_on = [&](const Trial& trial) {
      const bool is_promising = trial.total.real() <= kPromising * best_->timing.total.real();
      return trial.is_crowded && (is_promising || (index == fullest && dial.worth == Dial::Worth::Always));
    };
    std::int64_t crowded = index;
    for (Bytes step = kStepBack * 2; index > 0 && goes_on(try_setting(dial, index)); step = step * 2) {
      crowded = index;
      index = std::min(index - 1, fullest_within(dial, dial.at(index).weights - step));
    }
    if (try_setting(dial, index).is_crowded) return;
    for (int halving = 0; halving < 2 && crowded - index > 1; ++halving) {
      const std::int64_t middle = (index + crowded) / 2;
      if (try_setting(dial, middle).is_crowded) {
        crowded = middle;
      } else {
        index = middle;
      }
    }
  }

  // Some settings suit a model's shape better than their fuller neighbours, and the dials do not hold every
  // combination of options.
  void polish(const std::vector<Dial>& dials) {
    if (!best_) return;
    if (const Dial* dial = best_->dial) {
      const std::int64_t around = best_->index;
      for (const std::int64_t index : {around - 1, around + 1, around + 2}) {
        if (index >= 0 && index <= dial->last && may_go_on()) try_setting(*dial, index, Use::OnlyIfBest);
      }
    }
    for (std::optional<Nanoseconds> before; before != best_->timing.total;) {
      before = best_->timing.total;
      for (std::size_t option = 0; option < policy_.options.size(); ++option) {
        if (is_for_tuning(policy_.options[option], dials)) vary(option);
      }
    }
  }

  // A switch that no dial sets chooses a mode that is not to be recommended, such as a deprecated one.
  static bool is_for_tuning(const OptionSpec& option, const std::vector<Dial>& dials) {
    return option.kind != OptionKind::Switch || std::ranges::any_of(dials, [&](const Dial& dial) {
             return dial.at(dial.last).schedule.find(option.name) != std::string::npos;
           });
  }

  void vary(std::size_t option) {
    const Nanoseconds before = best_->timing.total;
    const std::vector<std::vector<std::string>> neighbours = neighbours_of(best_->program.schedule, policy_);
    if (neighbours.empty()) return;
    int ties = 0;  // two show that the option makes no difference
    for (const std::string& neighbour : neighbours[option]) {
      if (ties < 2 && may_go_on() && try_schedule(neighbour, nullptr, 0, Use::OnlyIfBest).total == before)
        ++ties;
    }
  }

  static std::int64_t fullest_within(const Dial& dial, Bytes weights) {
    std::int64_t low = 0;
    for (std::int64_t high = dial.last; low < high;) {
      const std::int64_t middle = (low + high + 1) / 2;
      if (dial.at(middle).weights <= weights) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // Where trials are dear, a setting is not tried if it adds more weights than a smaller one left room for.
  [[nodiscard]] std::int64_t first_too_large(const Dial& dial, std::int64_t holds, Bytes live) const {
    if (is_small() || !limited_.device_memory) return dial.last + 1;
    const Bytes room = *limited_.device_memory - machine_.context - live;
    return std::max(holds, fullest_within(dial, dial.at(holds).weights + room)) + 1;
  }

  [[nodiscard]] bool is_small() const { return steps_ <= kStepsOfSmallWorkload; }

  // In steps. What is left to try lies near the best, and costs about as much.
  [[nodiscard]] std::int64_t cost_of_trial() const {
    std::int64_t operations = 0;
    if (best_) {
      for (const Body& body : best_->program.bodies) operations += std::ssize(body.ops);
    }
    return std::max({steps_, operations / kOperationsPerStep, std::int64_t{1}});
  }

  [[nodiscard]] bool has_safe_best() const { return best_ && best_->is_safe; }

  [[nodiscard]] bool is_compute_bound() const {
    return has_safe_best() &&
           best_->timing.total.real() <= (1 + kNotableShare) * best_->timing.split.compute.real();
  }

  [[nodiscard]] bool may_go_on() const { return trials_left_ > 0 && (is_small() || !is_compute_bound()); }

  // None if the runtime rejects it.
  [[nodiscard]] std::optional<ParsedSchedule> accepted(const std::string& schedule) const {
    try {
      return parse_schedule(workload_, with_memory_limit(schedule, machine_));
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  [[nodiscard]] std::optional<Program> program_of(const std::string& spelling) const {
    try {
      return lower(workload_, spelling);
    } catch (const RejectedOptions&) {
      return std::nullopt;
    }
  }

  Trial try_setting(const Dial& dial, std::int64_t index, Use use = Use::Steering) {
    return try_schedule(dial.at(index).schedule, &dial, index, use);
  }

  Trial try_schedule(const std::string& schedule, const Dial* dial, std::int64_t index, Use use) {
    if (const auto known = tried_.find(schedule); known != tried_.end()) return known->second;
    const std::optional<ParsedSchedule> parsed = accepted(schedule);
    if (!parsed) return tried_[schedule] = {.is_rejected = true};
    const auto [entry, is_new] = tried_.try_emplace(parsed->spelling);
    if (is_new) entry->second = run_trial(*parsed, dial, index, use);
    return tried_[schedule] = entry->second;
  }

  Trial run_trial(const ParsedSchedule& parsed, const Dial* dial, std::int64_t index, Use use) {
    const bool is_runnable = !why_not_runnable(workload_, parsed);
    if (!is_runnable && has_safe_best() && best_->is_runnable) return {};
    --trials_left_;
    std::optional<Program> program = program_of(parsed.spelling);
    if (!program) return {};
    if (best_ && have_same_operations(*program, best_->program) && is_runnable == best_->is_runnable)
      return trial_of(best_->timing);
    std::optional<Timing> timing = run_engine_within(workload_, *program, machine_);
    if (!timing) return {};
    const Trial trial = trial_of(*timing);
    Best found{std::move(*program), std::move(*timing), is_runnable, true, dial, index};
    const bool may_win = fits(found.timing, machine_) && is_better(found);
    if ((may_win || use == Use::Steering) && !leaves_margin(found)) return {};
    if (!may_win) return trial;
    found.is_safe = safety_ == Safety::Assumed || find_hazards(workload_, found.program).empty();
    if (is_better(found)) best_ = std::move(found);
    return trial;
  }

  [[nodiscard]] Trial trial_of(const Timing& timing) const {
    return {.live = timing.stage_peak_allocated[workload_.repeated_stage],
            .total = timing.total,
            .is_crowded = machine_.caching_allocators && machine_.device_memory &&
                          timing.peak_device + kStepBack > *machine_.device_memory};
  }

  // An allocator with less room caches other blocks, so a run whose peak is too high may still fit.
  [[nodiscard]] bool leaves_margin(const Best& found) const {
    return !limited_.device_memory || found.timing.peak_device <= *limited_.device_memory ||
           run_engine_within(workload_, found.program, limited_);
  }

  [[nodiscard]] bool is_better(const Best& found) const {
    const auto rank = [](const Best& each) {
      return std::tuple(!each.is_safe, !each.is_runnable, each.timing.total, each.timing.peak_device);
    };
    return !best_ || rank(found) < rank(*best_);
  }

  const Workload& workload_;
  const Machine& machine_;
  const Policy& policy_;
  Safety safety_;
  Machine limited_;
  std::optional<Bytes> room_;  // for weights: an estimate, and then what the last dial found
  std::int64_t steps_ = 0;

  std::map<std::string, Trial> tried_;  // by spelling, both as given and canonical
  std::int64_t trials_left_ = 0;
  std::optional<Best> best_;
};

}  // namespace

std::optional<Prediction> tune(const Workload& workload, const Machine& machine, const Policy& policy,
                               Bytes margin) {
  // Unsafe settings are rare, so only the winner is checked, unless it turns out to be one.
  Tuner trusting(workload, machine, policy, margin, Safety::Assumed);
  std::optional<Prediction> best = trusting.run();
  if (!trusting.found_one_that_fits() || best->hazards.empty()) return best;
  return Tuner(workload, machine, policy, margin, Safety::Checked).run();
}

}  // namespace offsim
