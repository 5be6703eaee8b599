#include "offsim/profiler/analysis/host_waits.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "offsim/core/progress.hpp"
#include "offsim/profiler/analysis/stream_estimate.hpp"

namespace offsim::recorded {
namespace {

// A stream holds about 1,000 launches, and fewer with large arguments (tests/data/h200/torch_costs.json).
constexpr std::int64_t kDeepQueue = 400;
// The host's own time in a launch: 3 to 18 us in public traces.
constexpr Nanoseconds kLongestOwnLaunch{20'000};
// How far estimated ends may drift during a wait, as a share of it.
constexpr double kDriftShare = 0.03;
constexpr int kCallsBetweenChecks = 1 << 14;

class WaitFinder {
 public:
  WaitFinder(const Activity& activity, const Latencies& latencies, const UnnamedWaits& unnamed,
             Dependencies& result)
      : activity_(activity),
        run_(activity.run()),
        latencies_(latencies),
        result_(result),
        estimate_(activity, result.constraints),
        threads_(run_.threads.size()),
        event_marks_(run_.events.size()),
        lack_dependencies_(unnamed.silent_processes) {
    for (const StreamId id : run_.streams.ids()) streams_of_[run_.streams[id].process].push_back(id);
    for (const EventId id : run_.events.ids())
      events_of_.emplace(activity.outermost(run_.events[id].call), id);
    for (const auto& wait : unnamed.calls) lack_dependencies_.insert(process_of(run_.calls[wait.first]));
    find_own_launch_times();
  }

  Misfit read_calls() {
    auto step = result_.steps.begin();
    for (const CallId id : run_.calls.ids()) {
      if (id.index % kCallsBetweenChecks == 0) check_interrupt();
      const auto sync = activity_.syncs().find(id);
      const bool is_sync = sync != activity_.syncs().end();
      const bool is_stream_wait = is_sync && sync->second.kind == SyncKind::StreamWaitsForEvent;
      note_events(id);
      if (is_stream_wait && sync->second.stream.valid() && sync->second.event.valid()) {
        estimate_.wait_for(sync->second.stream, event_marks_[sync->second.event]);
      }
      if (step == result_.steps.end() || step->call != id) continue;
      if (step->first != step->end) {
        read_issue(*step);
      } else if (is_sync && !is_stream_wait) {
        read_sync(*step, sync->second);
      } else if (const auto name = activity_.name_of(id);
                 mentions(name, "Free") && !mentions(name, "Async")) {
        read_free(*step);
      }
      ++step;
    }
    total_misfit_.at_end = misfit_at_end();
    return total_misfit_;
  }

 private:
  struct ThreadState {
    StreamId stream;  // that it last issued to
    Marks event;      // what its last recorded event follows, if that was recorded in the same stream
  };

  [[nodiscard]] std::int64_t process_of(const Call& call) const { return run_.threads[call.thread].process; }
  [[nodiscard]] static Nanoseconds tolerance(const Call& call) {
    return kLongestLatency + Nanoseconds::rounded(kDriftShare * (call.end - call.start).real());
  }

  [[nodiscard]] Nanoseconds misfit_at_end() const {
    Nanoseconds estimated, recorded;
    for (const OperationId id : activity_.operations().ids()) {
      if (!activity_[id].call.valid()) continue;
      estimated = std::max(estimated, estimate_.end_of({id}));
      recorded = std::max(recorded, activity_[id].end);
    }
    return std::max(estimated, recorded) - std::min(estimated, recorded);
  }

  void find_own_launch_times() {
    std::map<NameId, std::vector<double>> durations;
    for (const HostStep& step : result_.steps) {
      if (step.first != step.end) durations[run_.calls[step.call].name].push_back(step.lead.real());
    }
    for (auto& [name, samples] : durations) own_time_[name] = Nanoseconds::rounded(*quantile(samples, 0.5));
  }

  void note_events(CallId id) {
    const Call& call = run_.calls[id];
    for (auto [entry, end] = events_of_.equal_range(id); entry != end; ++entry) {
      const StreamId stream = activity_.working_stream(run_.events[entry->second].stream);
      if (stream.valid()) event_marks_[entry->second] = estimate_.marks_of(stream, call.start);
    }
    ThreadState& thread = threads_[call.thread];
    if (thread.stream.valid() && mentions(activity_.name_of(id), "EventRecord")) {
      thread.event = estimate_.marks_of(thread.stream, call.start);
    }
  }

  void read_issue(HostStep& step) {
    const Call& call = run_.calls[step.call];
    const Operation& first = activity_[step.first];
    const Nanoseconds ready = estimate_.ready_for(step.first);
    // A pageable upload that fits the driver's staging memory returns while its stream is still busy.
    const bool was_staged = first.kind == SpanKind::Upload && first.host_memory == Memory::Pageable &&
                            first.bytes <= kLargeCopy * 2 && ready > call.end + tolerance(call);
    const bool blocks = activity_.may_block(first) && !was_staged;
    const Nanoseconds issued = blocks ? read_blocking_copy(step, ready) : read_launch(step);
    for (OperationId id = step.first; id != step.end; ++id.index) {
      if (!activity_[id].call.valid()) continue;
      if (!blocks) result_.constraints[id].latency = std::max(Nanoseconds(), latencies_.after_call(first));
      estimate_.enqueue(id, issued);
      if (blocks) step.blocks_on = id;
    }
    threads_[call.thread].stream = first.stream;
  }

  // Each returns when the work was issued.
  Nanoseconds read_launch(HostStep& step) {
    const Call& call = run_.calls[step.call];
    const Operation& first = activity_[step.first];
    const Nanoseconds own =
        first.in_graph ? own_time_[call.name] : std::min(own_time_[call.name], kLongestOwnLaunch);
    if (step.lead > own * 2 && estimate_.depth(first.stream, call.start) >= kDeepQueue) {
      const OperationId room = estimate_.ending_nearest({first.stream}, call.start, call.end - own);
      if (estimate_.end_of({room}) <= call.end + tolerance(call)) {
        step.wait = WaitKind::Queue;
        step.awaited = {room};
        step.lead = own;
      }
    }
    step.tail = std::clamp(Nanoseconds() - latencies_.after_call(first), Nanoseconds(), step.lead);
    step.lead -= step.tail;
    return call.end - step.tail;
  }

  Nanoseconds read_blocking_copy(HostStep& step, Nanoseconds ready) {
    const Call& call = run_.calls[step.call];
    const Operation& copy = activity_[step.first];
    step.wait = WaitKind::Copy;
    step.tail = latencies_.after_copy(copy);
    const Nanoseconds start = std::max(call.start, call.end - step.tail - copy.duration());
    const Nanoseconds staging = std::min(latencies_.staging(copy), start - call.start);
    step.lead = ready > call.start ? staging : start - call.start;

    Nanoseconds explained = std::max(call.start + staging, ready);
    total_misfit_.add(explained - start);
    if (lack_dependencies_.contains(process_of(call)) && start - explained > kLongestLatency) {
      // Its stream may have waited for another one.
      const OperationId other = estimate_.ending_nearest(streams_of_[process_of(call)], explained, start);
      if (other.valid() && estimate_.end_of({other}) <= start + kLongestQueuedGap) {
        step.awaited = {other};
        explained = estimate_.end_of({other});
        ++result_.unknowns.matched_host_waits;
      } else if (ready > call.start) {
        step.awaited = estimate_.marks_of(copy.stream, call.end);
      }
      step.lead = step.awaited.empty() ? start - call.start : std::max(Nanoseconds(), start - explained);
      result_.unknowns.unexplained_waiting += std::max(Nanoseconds(), start - explained);
      return start;
    }
    return call.start + step.lead;
  }

  void read_sync(HostStep& step, const Sync& sync) {
    const Call& call = run_.calls[step.call];
    if (sync.kind == SyncKind::HostWaitsForDevice) {
      step.wait = WaitKind::Device;
      step.awaited = device_marks(call, sync.device);
    } else if (sync.kind == SyncKind::HostWaitsForStream) {
      step.wait = WaitKind::Stream;
      step.awaited = sync.stream.valid() ? estimate_.marks_of(sync.stream, call.end) : match_stream(call);
    } else {
      step.wait = WaitKind::Event;
      step.awaited = activity_.names_event(sync) ? event_marks_[sync.event] : match_event(call);
    }
    const Nanoseconds done = estimate_.end_of(step.awaited);
    for (const OperationId id : step.awaited) {
      if (estimate_.end_of({id}) == done) step.last_awaited = id;
    }
    total_misfit_.add(std::max(done, call.start) - call.end);
    const Nanoseconds rest = call.end - std::max(done, call.start);
    const bool is_unexplained =
        rest > kLongestLatency && (done <= call.start || lack_dependencies_.contains(process_of(call)));
    if (is_unexplained && call.start >= activity_.first_start()) result_.unknowns.unexplained_waiting += rest;
    step.lead = done <= call.start || is_unexplained ? rest : latencies_.wake();
  }

  // Freeing memory waits for the device, and then takes time of its own.
  void read_free(HostStep& step) {
    const Call& call = run_.calls[step.call];
    const Marks marks = device_marks(call, kUnknownDevice);
    const Nanoseconds done = estimate_.end_of(marks);
    if (done > call.end + tolerance(call)) return;  // it freed nothing
    step.wait = WaitKind::Free;
    step.awaited = marks;
    step.lead = std::max(Nanoseconds(), call.end - std::max(done, call.start));
  }

  Marks device_marks(const Call& call, std::int64_t device) {
    const StreamId current = threads_[call.thread].stream;
    if (device == kUnknownDevice && current.valid()) device = run_.streams[current].device;
    Marks marks;
    for (const StreamId stream : streams_of_[process_of(call)]) {
      if (device != kUnknownDevice && run_.streams[stream].device != device) continue;
      for (const OperationId id : estimate_.marks_of(stream, call.end)) marks.push_back(id);
    }
    return marks;
  }

  [[nodiscard]] double misfit(const Call& call, const Marks& marks) const {
    const Nanoseconds done = estimate_.end_of(marks);
    return std::abs((call.end - (done > call.start ? done + latencies_.wake() : call.start)).real());
  }

  // The thread's own stream, unless another one explains clearly better when the call returned.
  Marks match_stream(const Call& call) {
    const std::vector<StreamId>& streams = streams_of_[process_of(call)];
    if (streams.size() == 1) return estimate_.marks_of(streams.front(), call.end);
    ++result_.unknowns.matched_host_waits;
    const StreamId current = threads_[call.thread].stream;
    Marks best = current.valid() ? estimate_.marks_of(current, call.end) : Marks();
    for (const StreamId stream : streams) {
      Marks marks = estimate_.marks_of(stream, call.end);
      if (misfit(call, marks) + kLongestQueuedGap.real() < misfit(call, best)) best = std::move(marks);
    }
    return best;
  }

  // The thread's last event, unless other work, or none, explains clearly better when the call returned.
  Marks match_event(const Call& call) {
    ++result_.unknowns.matched_host_waits;
    const std::vector<StreamId>& streams = streams_of_[process_of(call)];
    for (const StreamId stream : streams) estimate_.marks_of(stream, call.end);
    Marks best = threads_[call.thread].event;
    const OperationId nearest = estimate_.ending_nearest(streams, call.start, call.end - latencies_.wake());
    for (const Marks& marks : {nearest.valid() ? Marks{nearest} : Marks(), Marks()}) {
      if (misfit(call, marks) + kLongestQueuedGap.real() < misfit(call, best)) best = marks;
    }
    return best;
  }

  const Activity& activity_;
  const Timeline& run_;
  const Latencies& latencies_;
  Dependencies& result_;
  StreamEstimate estimate_;
  Table<ThreadId, ThreadState> threads_;
  Table<EventId, Marks> event_marks_;
  std::map<std::int64_t, std::vector<StreamId>> streams_of_;  // each process
  std::set<std::int64_t> lack_dependencies_;                  // processes
  Misfit total_misfit_;
  std::multimap<CallId, EventId> events_of_;
  std::map<NameId, Nanoseconds> own_time_;  // of a call that issues work and does not wait
};

}  // namespace

Misfit find_host_waits(const Activity& activity, const Latencies& latencies, const UnnamedWaits& unnamed,
                       Dependencies& dependencies) {
  return WaitFinder(activity, latencies, unnamed, dependencies).read_calls();
}

}  // namespace offsim::recorded
