#include "offsim/profiler/complete.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace offsim::recorded {
namespace {

void note_count(Timeline& run, std::int64_t count, std::string_view what) {
  if (count > 0) run.notes.push_back(fmt::format("{}: {}", what, count));
}

void note_work(Timeline& run) {
  std::int64_t without_call = 0, before_call = 0, instant = 0, overlapping = 0;
  Table<CallId, std::int32_t> issued(run.calls.size());
  Table<StreamId, std::vector<std::pair<Nanoseconds, Nanoseconds>>> times(run.streams.size());
  const auto count = [&](const Work& work) {
    times[work.stream].emplace_back(work.start, work.end);
    instant += work.end == work.start;
    without_call += !work.call.valid();
    if (!work.call.valid()) return;
    ++issued[work.call];
    before_call += work.start < run.calls[work.call].start;
  };
  std::ranges::for_each(run.kernels, count);
  std::ranges::for_each(run.copies, count);
  std::ranges::for_each(run.fills, count);
  for (auto& stream : times) {
    std::ranges::sort(stream);
    for (std::size_t at = 1; at < stream.size(); ++at)
      overlapping += stream[at].first < stream[at - 1].second;
  }
  note_count(run, without_call, "GPU operations without an API call, whose issue time and layer are unknown");
  note_count(run, before_call, "GPU operations that start before their call, since the clocks differ");
  note_count(run, instant, "GPU operations of zero duration");
  note_count(run, overlapping, "GPU operations that overlap the one before on their stream");
  note_count(run, std::ranges::count_if(issued, [](std::int32_t operations) { return operations > 1; }),
             "calls that issue several GPU operations, as a graph launch does");
}

void note_copies(Timeline& run) {
  std::int64_t sizeless = 0, aimless = 0, unknown_host = 0;
  for (const Copy& copy : run.copies) {
    sizeless += copy.bytes == Bytes(0);
    aimless += copy.direction == Direction::Unknown;
    unknown_host += (copy.direction == Direction::HostToDevice && copy.from == Memory::Unknown) ||
                    (copy.direction == Direction::DeviceToHost && copy.to == Memory::Unknown);
  }
  note_count(run, sizeless, "copies without a size, counted as 0 bytes");
  note_count(run, aimless, "copies without a direction, counted as neither upload nor download");
  note_count(run, unknown_host, "copies that do not say whether their host memory is pinned");
}

void note_syncs(Timeline& run) {
  const auto is_blind = [&](const Sync& sync) {
    if (sync.kind == SyncKind::HostWaitsForStream) return !sync.stream.valid();
    const bool is_for_event =
        sync.kind == SyncKind::StreamWaitsForEvent || sync.kind == SyncKind::HostWaitsForEvent;
    return is_for_event && !sync.event.valid();
  };
  note_count(run, std::ranges::count_if(run.syncs, is_blind),
             "waits that do not say for which stream or event");
}

}  // namespace

void add_notes_on_gaps(Timeline& run) {
  note_work(run);
  note_copies(run);
  note_syncs(run);
  if (std::ranges::all_of(run.gpus, &std::string::empty, &Gpu::name))
    run.notes.emplace_back("the trace does not name its GPU");
  if (std::ranges::none_of(run.ranges, [](const Range& range) { return range.role <= RangeRole::Module; })) {
    run.notes.emplace_back(
        "the trace has no module or NVTX ranges, so no layers are known; profile with with_stack=True, or "
        "use offsim.annotate(model) under nsys");
  }
}

}  // namespace offsim::recorded
