#pragma once

#include <optional>
#include <string_view>

#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/workload.hpp"

// docs/planner.md derives the bound.
namespace offsim {

// Which safe schedules a bound holds for.
enum class BoundScope : std::uint8_t {
  Steady,        // those whose passes have settled into a cycle
  Reserved,      // those that leave the activations' peak free throughout
  Any,           // all that compute on the GPU alone
  AnyProcessor,  // those that also compute on the CPU, or fetch only the chosen experts
};
std::string_view name_of(BoundScope scope);
std::string_view what_bound_covers(BoundScope scope);  // a sentence

// The bound, and the simpler ones that it is at least.
struct StepBound {
  Nanoseconds step;
  Nanoseconds compute;
  Nanoseconds link;  // the bytes that cannot be resident, over the link rate; for AnyProcessor, the RAM's
  Nanoseconds disk;  // the bytes that neither the device nor the RAM can hold, over the disk rate
  BoundScope scope = BoundScope::Any;
  Nanoseconds host;  // the host's copies of the bytes that cannot be pinned either, disk reads included
};

// A lower bound on `Prediction::step` for schedules that fit the machine. Without a scope, a long run gets
// Steady and a short one Reserved. A language model or a sparse mixture of experts always gets AnyProcessor.
StepBound step_bound(const Workload& workload, const Machine& machine,
                     std::optional<BoundScope> scope = std::nullopt);

}  // namespace offsim
