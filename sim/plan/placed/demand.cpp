#include "offsim/sim/plan/placed/demand.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim::planning {
namespace {

// What a memory of this size misses even if it may exceed the size at times, so long as its mean does not.
// Keeping what is read again soonest is then best (PFOO-L, in Berger, Beckmann and Harchol-Balter, 2018).
double least_missed(const Demand& demand, double size) {
  double room = size * demand.passes;
  double missed = 0;
  for (const auto& [passes, bytes] : demand.reads) {
    const double kept = std::min(bytes, room / passes);
    room = std::max(room - kept * passes, 0.0);
    missed += bytes - kept;
  }
  return missed;
}

// `offers` are cheapest first.
double cost_on_cpu(const std::vector<Demand::CpuOffer>& offers, double bytes) {
  double cost = 0;
  for (const Demand::CpuOffer& offer : offers) {
    if (bytes <= 0) return cost;
    cost += offer.cost * std::min(bytes, offer.bytes);
    bytes -= offer.bytes;
  }
  return bytes <= 0 ? cost : std::numeric_limits<double>::infinity();
}

// The link is busy throughout, and the CPU reads the rest.
double least_with_cpu(const Demand& demand, double missed, double link_time) {
  constexpr int kHalvings = 50;
  double fails = demand.compute;
  double works = link_time;
  for (int halving = 0; halving < kHalvings && fails < works; ++halving) {
    const double time = (fails + works) / 2;
    if (demand.compute + cost_on_cpu(demand.offers, missed * (1 - time / link_time)) <= time) {
      works = time;
    } else {
      fails = time;
    }
  }
  return fails;
}

// Bytes a nanosecond that the RAM has to spare while the link runs at its full rate.
double spare_ram_rate(const Machine& machine) {
  if (machine.ram_rate.value == 0) return std::numeric_limits<double>::infinity();
  const double link = std::max(machine.pinned_upload_rate.value, machine.pageable_upload_rate.value);
  return std::max(machine.ram_rate.value - link, 0.0) / 1e9;
}

// Each way at its own pace, which may slow the link, and slowed itself so that it does not.
std::vector<WorkSplit> beside_full_link(const std::vector<WorkSplit>& ways, double spare) {
  std::vector<WorkSplit> gains;
  for (const WorkSplit& way : ways) {
    if (std::isinf(spare) || way.on_cpu <= spare * way.time) {
      gains.push_back(way);
      continue;
    }
    gains.push_back({spare * way.time, way.time});
    if (spare > 0) gains.push_back({way.on_cpu, way.on_cpu / spare});
  }
  return gains;
}

}  // namespace

// The offers are the edges of the ways' lower convex hull.
void add_work(Demand& demand, const std::vector<WorkSplit>& ways, double times, const Machine& machine) {
  std::vector<WorkSplit> left = beside_full_link(ways, spare_ram_rate(machine));
  WorkSplit at{0, std::ranges::min(left, {}, &WorkSplit::time).time};
  demand.compute += times * at.time;
  const auto cost = [&](const WorkSplit& way) { return (way.time - at.time) / (way.on_cpu - at.on_cpu); };
  while (true) {
    std::erase_if(left, [&](const WorkSplit& way) { return way.on_cpu <= at.on_cpu; });
    if (left.empty()) return;
    const WorkSplit next = std::ranges::min(left, {}, cost);
    demand.offers.push_back({cost(next), times * (next.on_cpu - at.on_cpu)});
    at = next;
  }
}

StepBound least_pass(Demand demand, const Machine& machine) {
  std::ranges::sort(demand.offers, {}, &Demand::CpuOffer::cost);
  const auto time_at = [](const Figure& rate, double bytes) { return 1e9 * seconds_at(rate, bytes); };
  double missed = 0;
  double disk = 0;
  if (machine.device_memory) {
    const Machine native = as_native(machine);
    const double room =
        std::max((*machine.device_memory - std::min(machine.context, native.context)).real(), 0.0);
    missed = least_missed(demand, room);
    if (const std::optional<Bytes> ram = std::max(ram_budget(machine).weights, ram_budget(native).weights))
      disk = time_at(machine.disk_read_rate, least_missed(demand, room + ram->real()));
  }
  const double link =
      std::min(time_at(machine.pinned_upload_rate, missed), time_at(machine.pageable_upload_rate, missed));
  const double from_ram = std::min(link, time_at(machine.ram_rate, missed));
  const auto each = [&](double time) { return Nanoseconds::rounded(std::floor(time / demand.passes)); };
  return {each(std::max({least_with_cpu(demand, missed, link), from_ram, disk})), each(demand.compute),
          each(from_ram), each(disk), BoundScope::AnyProcessor};
}

}  // namespace offsim::planning
