#include "offsim/sim/plan/supply.hpp"

#include <algorithm>

#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim::planning {

void HostRoom::take(Bytes of_ram, Bytes of_pinned) {
  if (ram) *ram -= std::min(*ram, of_ram);
  if (pinned) *pinned -= std::min(*pinned, of_pinned);
}

HostRoom host_room(const Machine& machine) {
  const RamBudget budget = ram_budget(machine);
  return {budget.weights, budget.pinned};
}

double Bottleneck::nanoseconds_for(double bytes) const {
  return 1e9 * seconds_per_byte * std::max(bytes - spared, 0.0);
}

double Supply::host_nanoseconds_for(double bytes) const {
  double time = 0;
  for (const Bottleneck& each : host) time = std::max(time, each.nanoseconds_for(bytes));
  return time;
}

double Supply::nanoseconds_for(double bytes) const {
  return std::max(link.nanoseconds_for(bytes), host_nanoseconds_for(bytes));
}

Supply supply_of(const Machine& machine, const HostRoom& room, bool can_stage) {
  const double pageable = seconds_at(machine.pageable_upload_rate, 1);
  const double disk = seconds_at(machine.disk_read_rate, 1);
  Supply supply{.link = {std::min(seconds_at(machine.pinned_upload_rate, 1), pageable)}};
  if (!room.ram && !room.pinned) return supply;

  // A pageable upload is a copy by the host too.
  const double from_disk = can_stage ? disk : disk + pageable;
  const double from_ram =
      can_stage ? std::min({seconds_at(machine.host_copy_rate, 1), pageable, disk}) : pageable;
  const double pinned = (room.ram && room.pinned ? std::min(*room.ram, *room.pinned)
                         : room.ram              ? *room.ram
                                                 : *room.pinned)
                            .real();
  if (from_ram > 0 && (!room.ram || pinned < room.ram->real())) supply.host.push_back({from_ram, pinned});
  if (room.ram && disk > 0) {
    const double ram = room.ram->real();
    supply.disk = {disk, ram};
    supply.host.push_back({from_disk, ram - (ram - pinned) * from_ram / from_disk});
  }
  return supply;
}

}  // namespace offsim::planning
