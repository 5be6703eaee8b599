#include "offsim/profiler/analysis/wait_guess.hpp"

#include <algorithm>
#include <deque>
#include <utility>
#include <vector>

namespace offsim::recorded {
namespace {

bool is_collective(const Timeline& run, const Operation& operation) {
  return operation.name.valid() &&
         (mentions(run.names[operation.name], "nccl") || mentions(run.names[operation.name], "rccl"));
}

class WaitGuesser {
 public:
  WaitGuesser(const Activity& activity, WaitGuess guess, Dependencies& dependencies)
      : activity_(activity),
        run_(activity.run()),
        guess_(guess),
        dependencies_(dependencies),
        threads_(run_.threads.size()),
        streams_(run_.streams.size()) {}

  void read(const UnnamedWaits& waits) {
    const auto records = [&](const HostStep& step) {
      return mentions(activity_.name_of(step.call), "EventRecord");
    };
    // Older profilers leave out the records, and then any change of stream may hide one.
    const bool shows_records = std::ranges::any_of(dependencies_.steps, records);
    for (const HostStep& step : dependencies_.steps) {
      Issuer& thread = threads_[run_.calls[step.call].thread];
      if (const auto wait = waits.calls.find(step.call); wait != waits.calls.end()) {
        if (!shows_records) mark(thread.last);
        if (wait->second.valid()) {
          wait_in(wait->second, false);
        } else if (!std::exchange(thread.skips_wait, false)) {
          ++thread.waits;
        }
      } else if (records(step)) {
        mark(thread.last);
      } else if (step.first != step.end && activity_[step.first].call.valid()) {
        const StreamId stream = activity_[step.first].stream;
        const bool switches = thread.last.valid() && activity_[thread.last].stream != stream;
        const bool is_silent = waits.silent_processes.contains(run_.streams[stream].process);
        const bool communicates = is_collective(run_, activity_[step.first]);
        if (switches && (!shows_records || is_silent)) mark(thread.last);
        if (switches && is_silent) {
          thread.waits =
              communicates || (is_collective(run_, activity_[thread.last]) && !thread.skips_wait) ? 1 : 0;
        }
        for (; thread.waits > 0; --thread.waits) wait_in(stream, communicates);
        thread.skips_wait = communicates && guess_.skips_wait_after_collective;
        for (const OperationId other : std::exchange(streams_[stream].awaited, {})) {
          dependencies_.constraints[step.first].after.push_back(other);
          ++dependencies_.unknowns.guessed_stream_waits;
        }
        thread.last = OperationId(step.end.index - 1);
      }
    }
  }

 private:
  struct Issuer {
    OperationId last;
    int waits = 0;  // since then
    bool skips_wait = false;
  };
  struct Events {
    std::deque<OperationId> open;  // the work that each follows
    OperationId newest;
    std::vector<OperationId> awaited;  // by the stream's next work
  };

  void mark(OperationId id) {
    if (!id.valid()) return;
    Events& events = streams_[activity_[id].stream];
    if (id > events.newest) events.open.push_back(events.newest = id);
  }

  void wait_in(StreamId waiter, bool for_collective) {
    if (guess_.takes == WaitGuess::Takes::None && !for_collective) return;
    // The event comes from whichever other stream recorded last.
    Events* source = nullptr;
    for (const StreamId id : streams_.ids()) {
      Events& events = streams_[id];
      if (id == waiter || events.open.empty() || run_.streams[id].process != run_.streams[waiter].process)
        continue;
      if (!source || events.newest > source->newest) source = &events;
    }
    if (!source) return;
    if (guess_.takes == WaitGuess::Takes::Latest || for_collective) source->open = {source->newest};
    streams_[waiter].awaited.push_back(source->open.front());
    source->open.pop_front();
  }

  const Activity& activity_;
  const Timeline& run_;
  WaitGuess guess_;
  Dependencies& dependencies_;
  Table<ThreadId, Issuer> threads_;
  Table<StreamId, Events> streams_;
};

}  // namespace

UnnamedWaits find_unnamed_waits(const Activity& activity) {
  const Timeline& run = activity.run();
  UnnamedWaits waits;
  std::map<std::int64_t, int> working_streams;  // of each process
  for (const Operation& operation : activity.operations()) {
    if (operation.previous.valid()) continue;
    ++working_streams[run.streams[operation.stream].process];
  }
  for (const Operation& operation : activity.operations()) {
    const std::int64_t process = run.streams[operation.stream].process;
    if (working_streams[process] > 1 && operation.call.valid() && is_collective(run, operation))
      waits.silent_processes.insert(process);
  }
  for (const auto& [call, sync] : activity.syncs()) {
    if (sync.kind != SyncKind::StreamWaitsForEvent) continue;
    const std::int64_t process = run.threads[run.calls[call].thread].process;
    waits.silent_processes.erase(process);
    if (working_streams[process] > 1 && !(sync.stream.valid() && activity.names_event(sync)))
      waits.calls[call] = sync.stream;
  }
  return waits;
}

void guess_stream_waits(const Activity& activity, const UnnamedWaits& waits, WaitGuess guess,
                        Dependencies& dependencies) {
  WaitGuesser(activity, guess, dependencies).read(waits);
}

}  // namespace offsim::recorded
