#include "offsim/workloads/machines/ram_budget.hpp"

#include <algorithm>
#include <cmath>

namespace offsim {

RamBudget ram_budget(const Machine& machine) {
  RamBudget budget{.pinned = machine.pinned_limit};
  if (!machine.ram) return budget;
  budget.process = std::max(*machine.ram - machine.system_ram, Bytes());
  budget.weights = std::max(*budget.process - machine.process_ram, Bytes());
  if (!budget.pinned && machine.pinnable_share < 1)
    budget.pinned = Bytes::rounded(machine.ram->real() * machine.pinnable_share);
  return budget;
}

Bytes ram_needed(const Machine& machine, Bytes peak_host, Bytes peak_pinned) {
  const Bytes held = machine.system_ram + peak_host;
  if (machine.pinned_limit || machine.pinnable_share == 0) return held;
  return std::max(held, Bytes::rounded(std::ceil(peak_pinned.real() / machine.pinnable_share)));
}

}  // namespace offsim
