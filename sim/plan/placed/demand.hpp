#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "offsim/sim/plan/bound.hpp"

namespace offsim::planning {

// What some passes ask of a machine, whatever the schedule. Amounts are those of all passes together, and
// times are nanoseconds.
struct Demand {
  // Bytes that the CPU can take from the RAM beyond what the link carries meanwhile, and what each adds to
  // `compute`.
  struct CpuOffer {
    double cost = 0;
    double bytes = 0;
  };

  double passes = 0;
  double compute = 0;  // with each kernel wherever it is fastest
  std::vector<CpuOffer> offers;
  // The bytes that are read, by the number of passes at whose start the device must hold them to have them
  // still.
  std::map<double, double> reads;
};

// One way to run a kernel, or a layer's experts.
struct WorkSplit {
  double on_cpu = 0;  // the bytes that the CPU reads
  double time = 0;
};

// Adds work that is done `times` over, each time in one of these ways or a mix of them.
void add_work(Demand& demand, const std::vector<WorkSplit>& ways, double times, const Machine& machine);

// The least time of one pass.
StepBound least_pass(Demand demand, const Machine& machine);

}  // namespace offsim::planning
