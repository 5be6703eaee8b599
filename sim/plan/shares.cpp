#include "offsim/sim/plan/shares.hpp"

#include <cmath>
#include <numeric>

namespace offsim::planning {
namespace {

// The longer of compute and copy, with the corner rounded: overlap is never perfect where they are equal.
double rough_pass_time(const Profile& profile, double staying, const Supply& supply) {
  constexpr double kSharpness = 32;
  constexpr double kHookShare = 1e-3;  // of a hidden copy's time, so that spare memory is not left idle
  const double streamed = profile.pass_bytes * (1 - staying / std::max(profile.footprint.real(), 1.0));
  const double copy = supply.nanoseconds_for(streamed);
  const double longer = std::max({copy, profile.pass_time, 1.0});
  const double shorter = std::min(copy, profile.pass_time);
  return longer * std::pow(1 + std::pow(shorter / longer, kSharpness), 1 / kSharpness) + kHookShare * copy;
}

double rough_time(const std::vector<Profile>& profiles, const std::vector<MemoryDemand>& demands,
                  const std::vector<Bytes>& shares, const Machine& machine, HostRoom host) {
  const Bytes all = std::accumulate(shares.begin(), shares.end(), Bytes());
  const bool can_stage = host.pinned != Bytes(0);
  double time = 0;
  for (const std::size_t index : by_calls(profiles)) {
    const Profile& profile = profiles[index];
    const Bytes room = demands[index].room - (all - shares[index]);
    const Bytes staying = room >= profile.footprint ? profile.footprint : room - demands[index].buffer;
    if (staying < shares[index]) return std::numeric_limits<double>::infinity();
    const Supply supply = supply_of(machine, host, can_stage);
    host.take(profile.footprint - shares[index], profile.footprint - shares[index]);
    time += static_cast<double>(profile.stages) * rough_pass_time(profile, shares[index].real(), supply) +
            static_cast<double>(profile.calls - profile.stages) *
                rough_pass_time(profile, staying.real(), supply);
  }
  return time;
}

}  // namespace

std::vector<std::size_t> by_calls(const std::vector<Profile>& profiles) {
  std::vector<std::size_t> order(profiles.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t index) { return -profiles[index].calls; });
  return order;
}

std::vector<Bytes> lasting_shares(const std::vector<Profile>& profiles,
                                  const std::vector<MemoryDemand>& demands, const Machine& machine,
                                  const HostRoom& host) {
  constexpr int kHalvings = 16;
  std::vector<Bytes> shares(profiles.size());
  double time = rough_time(profiles, demands, shares, machine, host);
  // Moves up to `amount` from one component to another. The index past the last is the free memory.
  const auto helps_to_move = [&](std::size_t from, std::size_t to, Bytes amount) {
    std::vector<Bytes> moved = shares;
    if (from < shares.size()) amount = std::min(amount, shares[from]);
    if (to < shares.size()) amount = std::min(amount, profiles[to].footprint - shares[to]);
    if (from < shares.size()) moved[from] -= amount;
    if (to < shares.size()) moved[to] += amount;
    const double after = rough_time(profiles, demands, moved, machine, host);
    if (!(after < time)) return false;
    time = after;
    shares = std::move(moved);
    return true;
  };
  Bytes amount;
  for (const Profile& profile : profiles) amount = std::max(amount, profile.footprint);
  for (int halving = 0; halving < kHalvings; ++halving, amount = Bytes((amount.count() + 1) / 2)) {
    for (bool helped = true; std::exchange(helped, false);) {
      for (std::size_t from = 0; from <= shares.size(); ++from) {
        for (std::size_t to = 0; to <= shares.size(); ++to)
          helped |= from != to && helps_to_move(from, to, amount);
      }
    }
  }
  return shares;
}

}  // namespace offsim::planning
