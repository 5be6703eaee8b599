#pragma once

#include <optional>
#include <vector>

#include "offsim/workloads/machine.hpp"

// How fast weights that are not on the device can get there. The bound and the search share this.
namespace offsim::planning {

// What the host has for weights. None stands for unlimited.
struct HostRoom {
  std::optional<Bytes> ram;  // pinned or not
  std::optional<Bytes> pinned;

  void take(Bytes of_ram, Bytes of_pinned);  // or what is left
};

HostRoom host_room(const Machine& machine);

// A resource that takes time for each byte beyond those that it is spared.
struct Bottleneck {
  double seconds_per_byte = 0;
  double spared = 0;

  [[nodiscard]] double nanoseconds_for(double bytes) const;
};

struct Supply {
  Bottleneck link;
  Bottleneck disk;  // alone
  // The host makes one copy at a time: of what cannot be pinned, and then of what the RAM cannot hold either.
  std::vector<Bottleneck> host;

  [[nodiscard]] double host_nanoseconds_for(double bytes) const;
  [[nodiscard]] double nanoseconds_for(double bytes) const;
};

// Without any pinned memory to stage in, every upload is a pageable one.
Supply supply_of(const Machine& machine, const HostRoom& room, bool can_stage);

}  // namespace offsim::planning
