#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/core/timeline.hpp"

namespace offsim::recorded {

using OperationId = Id<struct OperationTag>;

// Work that waited in its stream starts this soon after the work before it. Public traces show up to 15 us.
inline constexpr Nanoseconds kLongestQueuedGap{20'000};
// A longer delay between host and GPU is a wait for something else. Public traces show up to 50 us.
inline constexpr Nanoseconds kLongestLatency{100'000};
// A thread that makes no call for this long may be asleep. Eager PyTorch calls every 10 to 100 us.
inline constexpr Nanoseconds kShortestSleep{200'000};
// From this size a copy's time is that of its bytes, and up to kTinyCopy it is all latency.
inline constexpr Bytes kLargeCopy = kMiB;
inline constexpr Bytes kTinyCopy = kKiB * 4;

// A kernel, copy or fill. Its call is the runtime's, where that made a driver call.
struct Operation : Work {
  SpanKind kind = SpanKind::Kernel;
  NameId name;  // of a kernel
  Bytes bytes;
  Memory host_memory = Memory::Unknown;  // of an upload or download
  CallId feeds;                          // see Copy
  bool in_graph = false;
  CallId place;          // its call or, without one, that of the work before it in its stream
  OperationId previous;  // in its stream

  [[nodiscard]] Nanoseconds duration() const { return end - start; }
  [[nodiscard]] bool crosses_link() const { return kind == SpanKind::Upload || kind == SpanKind::Download; }
};

// A run's GPU work as one list, in order of issue. The run must outlive it.
class Activity {
 public:
  // Refuses a run without GPU work.
  explicit Activity(const Timeline& run);

  [[nodiscard]] const Timeline& run() const { return run_; }
  [[nodiscard]] const Table<OperationId, Operation>& operations() const { return operations_; }
  [[nodiscard]] const Operation& operator[](OperationId id) const { return operations_[id]; }
  [[nodiscard]] Nanoseconds first_start() const { return first_start_; }
  [[nodiscard]] Nanoseconds last_end() const { return last_end_; }
  [[nodiscard]] Nanoseconds span() const { return last_end_ - first_start_; }

  // The runtime call around a driver call, and otherwise the call itself.
  [[nodiscard]] CallId outermost(CallId call) const { return call.valid() ? outermost_[call] : call; }
  [[nodiscard]] std::string_view name_of(CallId call) const { return run_.names[run_.calls[call].name]; }
  [[nodiscard]] std::string describe(const Operation& operation) const;

  // What each outermost call waited for, or made a stream wait for. A Query is no wait.
  [[nodiscard]] const std::map<CallId, Sync>& syncs() const { return syncs_; }
  [[nodiscard]] bool names_event(const Sync& sync) const;
  // Nsight may give a sync's stream another device than its work. This is the stream with the work.
  [[nodiscard]] StreamId working_stream(StreamId id) const { return id.valid() ? working_streams_[id] : id; }

  // Whether the call of a copy returns only once the copy has run, or nearly so.
  [[nodiscard]] bool may_block(const Operation& operation) const;
  // Earlier work of the same process, in another stream, that ended last in [from, to].
  [[nodiscard]] OperationId last_to_end(OperationId before, Nanoseconds from, Nanoseconds to) const;

 private:
  void find_outermost_calls();
  void collect_operations();
  void order_by_issue();
  void collect_syncs();

  const Timeline& run_;
  Table<CallId, CallId> outermost_;
  Table<OperationId, Operation> operations_;
  Table<StreamId, StreamId> working_streams_;
  std::map<CallId, Sync> syncs_;
  std::vector<OperationId> by_end_;
  Nanoseconds first_start_, last_end_;
};

inline bool mentions(std::string_view name, std::string_view part) {
  return name.find(part) != std::string_view::npos;
}

// The value that `share` of the samples lie below; none without samples.
std::optional<double> quantile(std::vector<double> samples, double share);

}  // namespace offsim::recorded
