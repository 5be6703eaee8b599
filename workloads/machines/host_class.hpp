#pragma once

#include <cstdint>
#include <string_view>

#include "offsim/workloads/machine.hpp"

namespace offsim {

enum class HostClass : std::uint8_t {
  Server,
  Desktop,
  ProbablyDesktop,  // a desktop's figures, with a longer slow end, since such cards are rented out too
};

// `desktop` or `server`. The error starts with `what`.
HostClass parse_host_class(std::string_view text, std::string_view what);

// Sets the figures that the host decides: the costs of calls and hooks, the rates and shares of host
// memory, and the pageable copy rates, which also follow the machine's link.
void set_host(Machine& machine, HostClass host);

// For a system that backs malloc with transparent huge pages. A measured or given rate stays.
void use_huge_pages(Machine& machine);

}  // namespace offsim
