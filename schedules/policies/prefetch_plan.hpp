#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

#include "offsim/workloads/workload.hpp"

// Which of a component's weights `prefetch` streams, and in which groups.
namespace offsim::prefetch {

// Consecutive calls of streamed blocks. A pass's entries and exits are numbered together from 0.
struct Group {
  std::size_t first_entry = 0;
  std::size_t last_exit = 0;
  std::vector<TensorId> tensors;  // the streamed tensors that those calls read; never empty
  bool skipped = false;           // the pass turns out to call none of them
};

struct PassPlan {
  std::vector<Group> groups;
  std::vector<TensorId> resident;  // the other tensors that the pass reads
};

template <class Value>
void sort_distinct(std::vector<Value>& values) {
  if (!std::ranges::is_sorted(values)) std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

std::map<PassId, PassPlan> plan_passes(const Workload& workload, ComponentId component,
                                       std::size_t blocks_per_group, std::size_t resident_blocks);

}  // namespace offsim::prefetch
