#include "offsim/profiler/analysis/layer_calls.hpp"

#include <algorithm>
#include <map>

namespace offsim::recorded {
namespace {

// FSDP marks its hooks, as "FSDP::pre_forward (blocks.3)", and not the module's forward between them.
constexpr std::string_view kFsdpEntry = "FSDP::pre_forward (";
constexpr std::string_view kFsdpExit = "FSDP::post_forward (";

struct LayerCandidates {
  std::vector<LayerCall> modules, sharded, annotations;
  std::map<std::string, Nanoseconds> entered;
};

std::string sharded_module(std::string_view range, std::string_view hook) {
  range.remove_prefix(hook.size());
  return std::string(range.substr(0, range.rfind(')')));
}

void add_candidate(const Timeline& run, const Range& range, LayerCandidates& found) {
  const std::string& name = run.names[range.name];
  if (name.starts_with(kFsdpEntry)) {
    found.entered[sharded_module(name, kFsdpEntry)] = range.start;
  } else if (name.starts_with(kFsdpExit)) {
    if (const auto entry = found.entered.extract(sharded_module(name, kFsdpExit))) {
      found.sharded.push_back({entry.key(), entry.mapped(), range.end});
    }
  } else if (range.role == RangeRole::Module) {
    found.modules.push_back({name, range.start, range.end});
  } else if (range.role == RangeRole::Annotation && !range.domain.valid()) {
    found.annotations.push_back({name, range.start, range.end});
  }
}

Table<LayerCallId, LayerCall> nest(std::vector<LayerCall> flat) {
  std::ranges::stable_sort(
      flat, {}, [](const LayerCall& call) { return std::pair(call.start, call.start - call.end); });
  Table<LayerCallId, LayerCall> calls;
  LayerCallId open;
  for (LayerCall& call : flat) {
    while (open.valid() && calls[open].end <= call.start) open = calls[open].parent;
    if (open.valid()) {
      call.parent = open;
      call.depth = calls[open].depth + 1;
      call.end = std::min(call.end, calls[open].end);
    }
    open = calls.add(std::move(call));
  }
  return calls;
}

// Returns the GPU time that the calls hold.
Nanoseconds find_owners(const Activity& activity, LayerCalls& layers) {
  Nanoseconds held;
  layers.owner.resize(activity.operations().size());
  for (const OperationId id : activity.operations().ids()) {
    if (!activity[id].call.valid()) continue;
    const Call& call = activity.run().calls[activity[id].call];
    if (call.thread != layers.thread) continue;
    LayerCallId owner(std::ranges::upper_bound(layers.calls, call.start, {}, &LayerCall::start) -
                      layers.calls.begin() - 1);
    while (owner.valid() && layers.calls[owner].end <= call.start) owner = layers.calls[owner].parent;
    layers.owner[id] = owner;
    if (owner.valid()) held += activity[id].duration() + Nanoseconds(1);  // work of no duration counts too
  }
  return held;
}

}  // namespace

LayerCalls find_layer_calls(const Activity& activity) {
  const Timeline& run = activity.run();
  Table<ThreadId, LayerCandidates> candidates(run.threads.size());
  for (const Range& range : run.ranges) {
    if (range.kind == RangeKind::Nested) add_candidate(run, range, candidates[range.thread]);
  }
  LayerCalls best{.owner = Table<OperationId, LayerCallId>(activity.operations().size())};
  for (const auto source :
       {&LayerCandidates::modules, &LayerCandidates::sharded, &LayerCandidates::annotations}) {
    Nanoseconds most;
    for (const ThreadId thread : candidates.ids()) {
      if ((candidates[thread].*source).empty()) continue;
      LayerCalls layers{thread, source != &LayerCandidates::annotations,
                        nest(std::move(candidates[thread].*source))};
      if (const Nanoseconds held = find_owners(activity, layers); held > most) {
        most = held;
        best = std::move(layers);
      }
    }
    if (best.thread.valid()) break;
  }
  return best;
}

}  // namespace offsim::recorded
