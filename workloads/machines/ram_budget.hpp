#pragma once

#include <optional>

#include "offsim/workloads/machine.hpp"

// How a machine's RAM is shared out. The simulator, the planner and the policies all count this way.
namespace offsim {

// None stands for unlimited.
struct RamBudget {
  std::optional<Bytes> process;  // the most that a run's peak host memory may be
  std::optional<Bytes> weights;  // what the process's own share leaves of that, for copies and cached files
  std::optional<Bytes> pinned;   // the most that may be page-locked
};

RamBudget ram_budget(const Machine& machine);

// The installed RAM that a run with these peaks needs.
Bytes ram_needed(const Machine& machine, Bytes peak_host, Bytes peak_pinned);

}  // namespace offsim
