#pragma once

#include <span>
#include <vector>

#include "offsim/schedules/language/placement.hpp"

// Places the dense weights of a decoding step that do not all fit the device. A step is cut into rounds, each
// of the GPU's kernels and then the CPU's. Among the GPU's, every weight that the link can bring in time is
// streamed. The CPU's result comes back behind the uploads that are under way, so a round starts with a full
// buffer.
namespace offsim::planning {

struct Rounds {
  std::size_t count = 1;
  Bytes buffer;  // for streamed weights
  bool operator==(const Rounds&) const = default;
};

// A kernel that reads dense weights.
struct DenseKernel {
  Bytes size;
  double link_meanwhile = 0;  // the bytes that the link can carry from its start on the GPU to the next one's
};

struct DenseLimits {
  Bytes resident;
  Bytes streamed;
  Bytes handover;  // what the CPU reads in the time that a change of processor and back takes
};

// `kernels` are in running order.
std::vector<Placing> place_in_rounds(std::span<const DenseKernel> kernels, Rounds rounds, DenseLimits limits);

}  // namespace offsim::planning
