#include "offsim/profiler/measured_run.hpp"

#include <utility>

#include "offsim/profiler/complete.hpp"

namespace offsim::recorded {

Timeline measured_run(Timeline run) {
  constexpr std::string_view kBothRuns = "predicted, and ",
                             kPredictedTracks = "predicted ";  // as a replay names them
  if (!run.source.starts_with(kBothRuns)) return run;
  run.source.erase(0, kBothRuns.size());
  const auto is_predicted = [&](NameId name) {
    return name.valid() && run.names[name].starts_with(kPredictedTracks);
  };

  Table<CallId, CallId> kept;
  Table<CallId, Call> calls;
  for (const Call& call : run.calls)
    kept.add(is_predicted(run.threads[call.thread].name) ? CallId() : calls.add(call));
  run.calls = std::move(calls);
  const auto renumber = [&](CallId& call) { call = call.valid() ? kept[call] : call; };
  const auto keep_measured = [&](auto& all_work) {
    std::erase_if(all_work, [&](const Work& work) { return is_predicted(run.streams[work.stream].name); });
    for (Work& work : all_work) renumber(work.call);
  };
  keep_measured(run.kernels);
  keep_measured(run.copies);
  keep_measured(run.fills);
  for (Copy& copy : run.copies) renumber(copy.feeds);
  for (Event& event : run.events) renumber(event.call);
  std::erase_if(run.syncs, [&](const Sync& sync) { return sync.call.valid() && !kept[sync.call].valid(); });
  for (Sync& sync : run.syncs) renumber(sync.call);
  std::erase_if(run.ranges, [&](const Range& range) { return is_predicted(run.threads[range.thread].name); });
  std::erase_if(run.levels, [&](const Level& level) { return is_predicted(level.name); });
  attribute_to_layers(run);
  return run;
}

}  // namespace offsim::recorded
