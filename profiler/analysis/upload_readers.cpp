#include "offsim/profiler/analysis/upload_readers.hpp"

#include <algorithm>
#include <deque>

#include "offsim/profiler/analysis/dependencies.hpp"

namespace offsim::recorded {

UploadReaders find_upload_readers(const Activity& activity, const std::vector<OperationId>& kernels) {
  UploadReaders found;
  if (kernels.empty()) return found;
  const Timeline& run = activity.run();
  const Stream& compute = run.streams[activity[kernels.front()].stream];
  const Dependencies dependencies = find_dependencies(activity, UnknownWaits::GuessFromCalls);

  struct Uploads {
    std::deque<OperationId> in_flight;
    bool is_awaited = false;  // ever, before a kernel
  };
  Table<StreamId, Uploads> streams(run.streams.size());
  std::vector<OperationId> arrived;
  const auto wait_for = [&](OperationId id) {
    std::deque<OperationId>& in_flight = streams[activity[id].stream].in_flight;
    for (; !in_flight.empty() && in_flight.front() <= id; in_flight.pop_front())
      arrived.push_back(in_flight.front());
  };
  for (const HostStep& step : dependencies.steps) {
    if (step.poll.awaited.valid()) wait_for(step.poll.awaited);
    std::ranges::for_each(step.awaited, wait_for);
    for (OperationId id = step.first; id != step.end; ++id.index) {
      const Operation& operation = activity[id];
      if (operation.kind == SpanKind::Upload) {
        if (operation.bytes > Bytes(0) && run.streams[operation.stream].process == compute.process) {
          streams[operation.stream].in_flight.push_back(id);
        }
        continue;
      }
      std::ranges::for_each(dependencies.constraints[id].after, wait_for);
      if (!std::ranges::binary_search(kernels, id)) continue;
      wait_for(id);
      for (const OperationId upload : arrived) {
        found.kernel_of[upload] = id;
        streams[activity[upload].stream].is_awaited = true;
      }
      arrived.clear();
    }
  }
  for (const Uploads& uploads : streams) {
    // Where others were awaited, the rest are prefetches for a pass that the trace does not hold.
    if (!uploads.is_awaited)
      arrived.insert(arrived.end(), uploads.in_flight.begin(), uploads.in_flight.end());
  }
  for (const OperationId upload : arrived) {
    const auto next = std::ranges::upper_bound(kernels, upload);
    if (next == kernels.end() || streams[activity[upload].stream].is_awaited) continue;
    found.kernel_of[upload] = *next;
    ++found.guessed;
  }
  return found;
}

}  // namespace offsim::recorded
