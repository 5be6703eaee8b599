#include "offsim/profiler/complete.hpp"

#include <algorithm>

namespace offsim::recorded {
namespace {

// A module outranks what is marked inside it, such as a collective; a step counts only where nothing else
// does.
int rank_as_layer(const Range& range) {
  if (range.role == RangeRole::Step) return 0;
  if (range.domain.valid()) return 1;
  return range.role == RangeRole::Module ? 3 : 2;
}

RangeId innermost(const Timeline& run, const std::vector<RangeId>& open) {
  RangeId best;
  for (const RangeId id : open) {
    if (!best.valid() || rank_as_layer(run.ranges[id]) >= rank_as_layer(run.ranges[best])) best = id;
  }
  return best;
}

void attribute_calls(Timeline& run) {
  Table<ThreadId, std::vector<RangeId>> open_on(run.threads.size());
  std::size_t next = 0;
  for (Call& call : run.calls) {
    for (; next < run.ranges.size() && run.ranges[RangeId(next)].start <= call.start; ++next) {
      const Range& range = run.ranges[RangeId(next)];
      if (range.kind == RangeKind::Nested && range.role <= RangeRole::Step)
        open_on[range.thread].emplace_back(next);
    }
    std::vector<RangeId>& open = open_on[call.thread];
    std::erase_if(open, [&](RangeId id) { return run.ranges[id].end <= call.start; });
    call.layer = innermost(run, open);
  }
}

}  // namespace

void attribute_to_layers(Timeline& run) {
  attribute_calls(run);
  const auto inherit = [&](auto& all_work) {
    for (Work& work : all_work) work.layer = work.call.valid() ? run.calls[work.call].layer : RangeId();
  };
  inherit(run.kernels);
  inherit(run.copies);
  inherit(run.fills);
}

}  // namespace offsim::recorded
