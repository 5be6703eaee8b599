#include "offsim/sim/tune.hpp"

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/schedule.hpp"

namespace offsim {
namespace {

// A trial costs about as much as the workload's distinct passes have steps. A layer table has three to a row.
constexpr std::int64_t kStepsOfSmallWorkload = 1'000;
constexpr std::int64_t kStepsOfWholeDial = 4'000;  // up to which every setting is tried
// Of a run's time. A smaller loss is not worth another trial.
constexpr double kNotableShare = 0.005;

class Tuner {
 public:
  Tuner(const Workload& workload, const Machine& machine, Bytes margin)
      : workload_(workload),
        machine_(machine),
        limited_(machine),
        beside_weights_(machine.context + machine.workspace +
                        peak_activations(workload, main_component(workload))) {
    if (limited_.device_memory) *limited_.device_memory -= std::min(margin, *limited_.device_memory);
    for (const Pass& pass : workload.passes) steps_ += std::ssize(pass.steps);
  }

  std::optional<Prediction> run(const std::vector<Dial>& dials) {
    const bool small = is_small();
    for (const Dial& dial : dials) {
      if (dial.worth == Dial::Worth::Always ? small || !compute_bound_
                                            : dial.worth == Dial::Worth::IfCheap && small)
        turn(dial);
    }
    for (const Dial& dial : dials) {
      if (fitting_.empty() && dial.worth != Dial::Worth::Always) turn(dial);
    }
    back_off();
    int unsafe = 0;
    for (const auto& entry : fitting_) {
      const bool is_best = &entry == &*fitting_.begin();
      Prediction prediction = summarize(workload_, is_best ? *best_ : *program_of(entry.second), machine_);
      if (prediction.hazards.empty()) return prediction;
      if (++unsafe == kMostUnsafe) break;
    }
    const std::optional<Program> smallest = dials.empty() ? std::nullopt : program_of({&dials.front(), 0});
    if (!smallest) return std::nullopt;
    return summarize(workload_, *smallest, machine_);
  }

 private:
  using Point = std::pair<const Dial*, std::int64_t>;
  static constexpr int kMostUnsafe = 4;  // hazards seldom depend on the setting

  // Finds the fullest setting that the device holds: from an estimate, in growing steps, then by bisection.
  void turn(const Dial& dial) {
    std::int64_t holds = -1;
    std::int64_t fails = dial.last + 1;
    std::int64_t index =
        limited_.device_memory ? fullest_within(dial, *limited_.device_memory - beside_weights_) : dial.last;
    for (std::int64_t step = 1; fails - holds > 1; step *= 2) {
      if (try_setting({&dial, index})) {
        holds = index;
        fails = std::min(fails, first_too_large(dial, index));
        index += step;
      } else {
        fails = index;
        index = std::max<std::int64_t>(0, index - step);
      }
      if (index <= holds || index >= fails) index = (holds + fails + 1) / 2;
    }
    if (steps_ * holds > kStepsOfWholeDial) return;
    for (index = 0; index < holds; ++index) try_setting({&dial, index});
  }

  // On a device that is nearly full the allocator keeps emptying its cache, so less can be faster.
  void back_off() {
    while (best_stalls_on_host_ && machine_.caching_allocators && machine_.device_memory) {
      const Point best = fitting_.begin()->second;
      const Point smaller{best.first, best.second - 1};
      if (smaller.second < 0 || tried_.contains(smaller)) return;
      try_setting(smaller);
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
  [[nodiscard]] std::int64_t first_too_large(const Dial& dial, std::int64_t holds) const {
    if (is_small() || !limited_.device_memory) return dial.last + 1;
    const Bytes room = *limited_.device_memory - machine_.context - *tried_.at({&dial, holds});
    return std::max(holds, fullest_within(dial, dial.at(holds).weights + room)) + 1;
  }

  [[nodiscard]] bool is_small() const { return steps_ <= kStepsOfSmallWorkload; }

  [[nodiscard]] std::optional<Program> program_of(Point point) const {
    try {
      return lower(workload_, with_memory_limit(point.first->at(point.second).schedule, machine_));
    } catch (const RejectedOptions&) {
      return std::nullopt;
    }
  }

  // Whether the device holds it.
  bool try_setting(Point point) {
    const auto [entry, is_new] = tried_.try_emplace(point);
    if (!is_new) return entry->second.has_value();
    std::optional<Program> program = program_of(point);
    const std::optional<Timing> timing =
        program ? run_engine_within(workload_, *program, limited_) : std::nullopt;
    if (!timing || !timing->fits_device) return false;
    if (fits(*timing, limited_)) {
      const auto place = fitting_.emplace(std::pair(timing->total, timing->peak_device), point);
      if (place == fitting_.begin()) {
        best_ = std::move(program);
        best_stalls_on_host_ = timing->split.host_overhead.real() > kNotableShare * timing->total.real();
      }
      compute_bound_ |= timing->total.real() <= (1 + kNotableShare) * timing->split.compute.real();
    }
    entry->second = timing->stage_peak_allocated[workload_.repeated_stage];
    return true;
  }

  const Workload& workload_;
  const Machine& machine_;
  Machine limited_;
  const Bytes beside_weights_;
  std::int64_t steps_ = 0;

  std::map<Point, std::optional<Bytes>> tried_;  // the main stage's live bytes, if the device holds it
  std::multimap<std::pair<Nanoseconds, Bytes>, Point> fitting_;
  std::optional<Program> best_;
  bool best_stalls_on_host_ = false;
  bool compute_bound_ = false;
};

}  // namespace

std::optional<Prediction> tune(const Workload& workload, const Machine& machine, const Policy& policy,
                               Bytes margin) {
  return Tuner(workload, machine, margin).run(policy.dials(workload, machine));
}

}  // namespace offsim
