#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "offsim/profiler/analysis/activity.hpp"

// What waited for what in a run, and for how long the host worked in between.
namespace offsim::recorded {

using HostStepId = Id<struct HostStepTag>;

enum class WaitKind : std::uint8_t { None, Stream, Event, Device, Copy, Queue, Free, Poll };

// A wait in the host's own code, which spins or sleeps until it sees that GPU work has ended.
struct Poll {
  OperationId awaited;  // none if there is no such wait
  Nanoseconds time;
  bool has_calls = false;  // otherwise the trace shows only a pause
};

// One call of a thread that issues GPU work. Its parts happen in the order of these fields.
struct HostStep {
  CallId call;
  WaitKind wait = WaitKind::None;
  HostStepId follows;  // the thread's previous step, or that of a thread which hands over to it
  Poll poll;
  Nanoseconds gap;  // after that step or the polled work; negative where the two overlap
  std::vector<OperationId> awaited;
  OperationId last_awaited;  // by estimate; only of an explicit sync
  Nanoseconds lead;
  OperationId first, end;  // the work that it issues
  OperationId blocks_on;   // its own copy
  Nanoseconds tail;        // negative if the call returns before its copy ends
};

// When an operation may start; see TimedWork.
struct Constraints {
  std::vector<OperationId> after;  // in other streams; a copy's turn may come after a later one's
  Nanoseconds latency;
  Nanoseconds gap;
  std::optional<Nanoseconds> not_before;  // its recorded start, where nothing else places it
};

// What the run does not say.
struct Unknowns {
  std::int64_t without_call = 0;  // operations
  std::int64_t fixed = 0;         // those, and the first ones behind work that is not in the run
  Nanoseconds fixed_time;         // their durations
  std::int64_t stream_waits = 0;  // whose stream or event is unknown
  bool omits_stream_waits = false;
  std::int64_t guessed_stream_waits = 0;   // dependencies from the order of the calls
  std::int64_t inferred_stream_waits = 0;  // and from recorded starts
  std::int64_t matched_host_waits = 0;     // whose stream or event was chosen by when the call returned
  std::int64_t polled_host_waits = 0;      // whose work was chosen by its recorded end
  Nanoseconds unexplained_waiting;         // kept as host time
};

struct Dependencies {
  Nanoseconds origin;  // the first call or operation
  Table<HostStepId, HostStep> steps;
  Table<OperationId, Constraints> constraints;
  Unknowns unknowns;
};

// How to treat a stream's wait whose event the trace does not name. Guesses that miss the run's end give way
// to the starts, if those explain it better.
enum class UnknownWaits : std::uint8_t { GuessFromCalls, InferFromStarts };

// To tell what a call waited for, this estimates when work ran from the host's times and the durations.
// Recorded GPU starts enter through Latencies, and otherwise only as counted in Unknowns.
Dependencies find_dependencies(const Activity& activity, UnknownWaits unknown_waits);

// As sentences for the user.
std::vector<std::string> describe_unknowns(const Activity& activity, const Unknowns& unknowns);

}  // namespace offsim::recorded
