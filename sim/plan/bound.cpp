#include "offsim/sim/plan/bound.hpp"

#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <span>
#include <tuple>
#include <unordered_map>

#include "offsim/sim/plan/generation_bound.hpp"
#include "offsim/sim/plan/placed/expert_reads.hpp"
#include "offsim/sim/plan/profile.hpp"
#include "offsim/sim/plan/supply.hpp"
#include "offsim/workloads/kernel_cost.hpp"

namespace offsim {
namespace planning {
namespace {

// More than any model's weights take, and small enough that nanoseconds stay exact beside it.
constexpr double kEndlessRoom = 1e15;

// One kernel. Bytes are counted as the nanoseconds that they take at one bottleneck.
struct Link {
  double time = 0;
  double fresh = 0;  // the weights that no earlier kernel of the chain reads
  double room = 0;   // for weights, while it runs
};

struct Chain {
  std::vector<Link> links;
  Stretch whole;
  double fresh = 0;
  double room = 0;  // before the first kernel
  double least_room = 0;
  double widest = 0;  // the most that one kernel reads
  Bytes beyond;       // the weights that `least_room` cannot hold
};

Chain chain_of(const Workload& workload, std::span<const PassId> passes, const Machine& machine,
               BoundScope scope, const Bottleneck& bottleneck) {
  const auto time_of = [&](double bytes) { return 1e9 * bottleneck.seconds_per_byte * bytes; };
  // The simulator rounds each copy to a nanosecond, so weights are rounded down and room is rounded up.
  constexpr double kDust = 1e-4;
  const auto usable = [&](Bytes activations) {
    const Bytes taken =
        machine.context + activations + (machine.caching_allocators ? machine.workspace : Bytes());
    return std::max(machine.device_memory.value() - taken, Bytes());
  };
  const auto room_beside = [&](Bytes activations) {
    if (!machine.device_memory) return kEndlessRoom;
    return std::min(std::ceil(time_of(usable(activations).real() + bottleneck.spared) - kDust), kEndlessRoom);
  };
  Chain chain{.room = room_beside(Bytes())};
  Table<TensorId, bool> counted(workload.tensors.size(), false);
  std::unordered_map<std::int32_t, Bytes> slots;
  Bytes live;
  Bytes peak;
  Bytes weights;
  const ExpertReads experts(workload);
  const auto add_kernel = [&](const step::Run& run) {
    const Kernel& kernel = workload.kernels[run.kernel];
    const Bytes activations = live + kernel_workspace(kernel, machine);
    peak = std::max(peak, activations);
    Link link{.time = kernel_time(kernel, machine).real(), .room = room_beside(activations)};
    double reads = 0;
    for (const TensorId id : run.reads) {
      const Tensor& tensor = workload.tensors[id];
      const Bytes bytes = experts.is_fused(id) ? experts.bytes_read(kernel, id) : tensor.bytes;
      reads += time_of(bytes.real());
      if (counted[id] || tensor.shares.valid()) continue;
      counted[id] = true;
      weights += bytes;
      link.fresh += std::floor(time_of(bytes.real()) + kDust);
    }
    chain.widest = std::max(chain.widest, reads);
    chain.fresh += link.fresh;
    chain.links.push_back(link);
  };
  const Overloaded apply{
      add_kernel, [&](const step::Allocate& allocate) { live += slots[allocate.slot] = allocate.bytes; },
      [&](const step::Free& free) { live -= slots[free.slot]; }, [](const auto&) {}};
  for (const PassId pass : passes) {
    for (const Step& each : workload.passes[pass].steps) {
      std::visit(apply, each);
      chain.whole = chain.whole.then(stretch_of(each, workload, machine));
    }
  }
  chain.least_room = room_beside(scope == BoundScope::Any ? Bytes() : peak);
  if (scope == BoundScope::Reserved) {
    chain.room = chain.least_room;
    for (Link& link : chain.links) link.room = chain.room;
  }
  if (machine.device_memory) chain.beyond = weights - usable(scope == BoundScope::Any ? Bytes() : peak);
  return chain;
}

// The earliest end of each kernel when the chain runs `laps` times, and the kernel that decides it.
// A kernel starts after the one before it, and after any earlier one by the time to upload what they and
// those between them read, less what the device holds.
struct KernelEnds {
  std::vector<double> times;
  std::vector<std::ptrdiff_t> causes;
};

KernelEnds earliest_ends(const Chain& chain, std::ptrdiff_t laps) {
  const std::ptrdiff_t count = std::ssize(chain.links);
  KernelEnds ends;
  std::deque<std::pair<std::ptrdiff_t, double>> cuts{{-1, -chain.room}};  // the best first
  double uploaded = 0;
  double end = 0;
  for (std::ptrdiff_t index = 0; index < laps * count; ++index) {
    const Link& link = chain.links[index % count];
    // A longer window would count a weight twice.
    while (!cuts.empty() && std::max<std::ptrdiff_t>(cuts.front().first, 0) + count <= index)
      cuts.pop_front();
    const double before = std::exchange(uploaded, uploaded + link.fresh);
    const bool waits = !cuts.empty() && cuts.front().second + uploaded > end;
    end = (waits ? cuts.front().second + uploaded : end) + link.time;
    ends.times.push_back(end);
    ends.causes.push_back(waits ? cuts.front().first : index - 1);
    const double cut = end - before - link.room;
    while (!cuts.empty() && cuts.back().second <= cut) cuts.pop_back();
    cuts.emplace_back(index, cut);
  }
  return ends;
}

// Any path of constraints from a kernel to itself in a later lap bounds the mean lap.
double cycle_bound(const Chain& chain) {
  constexpr std::ptrdiff_t kLaps = 12;
  const std::ptrdiff_t count = std::ssize(chain.links);
  double bound = chain.whole.period();
  // One window from each kernel round to an earlier one. `rest` is the time from there back to the kernel,
  // less the uploads that the window misses.
  double rest = 0;
  for (std::ptrdiff_t index = 0, last = 0; index < 2 * count; ++index) {
    const Link& link = chain.links[index % count];
    if (index > 0 && count > 1) bound = std::max(bound, chain.fresh - link.room + rest + link.time);
    rest -= link.fresh;
    if (rest <= 0 || index + 1 - last >= count) std::tie(rest, last) = std::pair(0.0, index);
    rest += link.time;
  }
  const KernelEnds ends = earliest_ends(chain, kLaps);
  std::vector<std::ptrdiff_t> next_visit(chain.links.size(), -1);
  for (std::ptrdiff_t index = kLaps * count - 1; index >= 0; index = ends.causes[index]) {
    const std::ptrdiff_t later = std::exchange(next_visit[index % count], index);
    const std::ptrdiff_t laps = (later - index) / count;
    if (later >= 0)
      bound = std::max(bound, (ends.times[later] - ends.times[index]) / static_cast<double>(laps));
  }
  return bound;
}

struct BoundParts {
  double step = 0;
  double compute = 0;
  double link = 0;
  double disk = 0;
  double host = 0;

  void add(const BoundParts& other) {
    *this = {step + other.step, compute + other.compute, link + other.link, disk + other.disk,
             host + other.host};
  }
  [[nodiscard]] BoundParts over(double count) const {
    return {step / count, compute / count, link / count, disk / count, host / count};
  }
};

double longest_path(const Chain& chain, BoundScope scope) {
  if (scope == BoundScope::Steady) return cycle_bound(chain);
  return chain.links.empty() ? 0 : earliest_ends(chain, 1).times.back();
}

// None where no schedule leaves the activations' peak free.
std::optional<BoundParts> parts_of_bound(const Workload& workload, std::span<const PassId> passes,
                                         const Machine& machine, BoundScope scope) {
  const HostRoom room = host_room(machine);
  const Supply supply = supply_of(machine, room, room.pinned != Bytes(0));
  const Chain chain = chain_of(workload, passes, machine, scope, supply.link);
  if (scope == BoundScope::Reserved && chain.widest > chain.room) return std::nullopt;
  BoundParts parts{.step = longest_path(chain, scope),
                   .compute = chain.whole.compute,
                   .link = std::max(chain.fresh - chain.least_room, 0.0),
                   .disk = supply.disk.nanoseconds_for(chain.beyond.real()),
                   .host = supply.host_nanoseconds_for(chain.beyond.real())};
  for (const Bottleneck& copies : supply.host) {
    if (copies.spared >= chain.beyond.real()) continue;
    parts.step =
        std::max(parts.step, longest_path(chain_of(workload, passes, machine, scope, copies), scope));
  }
  return parts;
}

// `steady_step` is the mean of the last passes, over more than half of `later`, or over all of it.
BoundParts least_mean(const Workload& workload, std::span<const PassId> later, const Machine& machine,
                      BoundScope& scope) {
  std::map<PassId, BoundParts> known;
  std::optional<BoundParts> least;
  BoundParts sum;
  for (std::size_t length = 1; length <= later.size(); ++length) {
    const std::span<const PassId> pass = later.last(length).first(1);
    if (!known.contains(pass.front())) {
      const std::optional<BoundParts> parts = parts_of_bound(workload, pass, machine, scope);
      if (!parts) return least_mean(workload, later, machine, scope = BoundScope::Any);
      known[pass.front()] = *parts;
    }
    sum.add(known[pass.front()]);
    if (length < later.size() && (2 * length <= later.size() || length % workload.period != 0)) continue;
    const BoundParts mean = sum.over(static_cast<double>(length));
    if (!least || mean.step < least->step) least = mean;
  }
  return least.value();
}

}  // namespace
}  // namespace planning

std::string_view name_of(BoundScope scope) {
  constexpr std::array<std::string_view, 4> kNames{"steady", "reserved", "any", "any-processor"};
  return kNames[static_cast<std::size_t>(scope)];
}

std::string_view what_bound_covers(BoundScope scope) {
  constexpr std::array<std::string_view, 4> kSentences{
      "It holds for every schedule that computes on the GPU, makes one host copy at a time and has settled "
      "into a cycle.",
      "It holds for every schedule that computes on the GPU, makes one host copy at a time and leaves the "
      "activations' peak free throughout.",
      "It holds for every schedule that computes on the GPU and makes one host copy at a time.",
      "It holds for every schedule that runs one layer at a time on the GPU and the CPU, even one that knows "
      "the routers' choices beforehand."};
  return kSentences[static_cast<std::size_t>(scope)];
}

StepBound step_bound(const Workload& workload, const Machine& machine, std::optional<BoundScope> scope) {
  constexpr std::size_t kPeriodsToSettle = 8;
  // The passes that `steady_step` looks at.
  const std::size_t period = workload.period;
  std::span<const PassId> passes = workload.stages[workload.repeated_stage].passes;
  if (workload.decoder && planning::is_placeable(workload))  // its step is the mean of all decoding
    return bound_on_any_processor(workload, machine, workload.repeated_stage, 0, passes.size());
  const bool is_long = passes.size() >= kPeriodsToSettle * period;
  if (passes.size() >= period + 3) passes = passes.first(passes.size() - 1);
  passes = passes.last(std::min(passes.size(), std::max(period, passes.size() / 2 / period * period)));
  if (planning::is_placeable(workload)) {
    const auto first = passes.data() - workload.stages[workload.repeated_stage].passes.data();
    return bound_on_any_processor(workload, machine, workload.repeated_stage, first, passes.size());
  }

  const bool steady =
      is_long && std::ranges::equal(passes.subspan(period), passes.first(passes.size() - period));
  BoundScope chosen = scope.value_or(BoundScope::Steady);
  if (chosen == BoundScope::Steady && !steady) chosen = BoundScope::Reserved;
  planning::BoundParts parts;
  if (chosen == BoundScope::Steady) {
    parts = planning::parts_of_bound(workload, passes.last(period), machine, chosen)
                .value()
                .over(static_cast<double>(period));
    // A cycle of unlike passes counts each weight once, though every pass may have to upload it.
    BoundScope narrower = BoundScope::Reserved;
    const planning::BoundParts singly =
        period > 1 ? planning::least_mean(workload, passes, machine, narrower) : planning::BoundParts();
    if (singly.step > parts.step) std::tie(parts, chosen) = std::pair(singly, narrower);
  } else {
    parts = planning::least_mean(workload, passes, machine, chosen);
  }
  const auto whole = [](double time) { return Nanoseconds::rounded(std::floor(time)); };
  return {whole(parts.step), whole(parts.compute), whole(parts.link), whole(parts.disk), chosen,
          whole(parts.host)};
}

}  // namespace offsim
