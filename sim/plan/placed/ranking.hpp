#pragma once

#include <vector>

#include "offsim/workloads/workload.hpp"

namespace offsim::planning {

using TensorBlock = std::vector<TensorId>;

// A model's weights in the order in which they get device memory. A byte that every token reads saves most.
struct Ranking {
  std::vector<TensorBlock> dense;    // the output's first, and then each layer's
  std::vector<TensorBlock> kernels;  // the same, as each kernel reads them, in running order
  std::vector<TensorBlock> experts;  // of each layer of the Mixture
  TensorBlock single_experts;        // all of those, with a list's most chosen members first
  TensorBlock idle;                  // only looked up, or never read
  Table<TensorId, bool> is_looked_up;
  Table<TensorId, Bytes> read_together;  // the most that a kernel which reads the tensor needs at once
  Bytes one_choice;                      // the most that one token takes of a layer's experts
};

// `knows_popularity`: the passes are not those that will be timed, so how often they call an expert may
// count.
Ranking rank_weights(const Workload& workload, bool knows_popularity);

// 0 to count - 1, so that every start of the order is spread about evenly.
std::vector<std::size_t> spread_order(std::size_t count);

}  // namespace offsim::planning
