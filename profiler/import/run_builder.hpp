#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "offsim/core/timeline_builder.hpp"

namespace offsim::recorded {

inline constexpr std::int64_t kAnyProcess = -1;
inline constexpr std::int64_t kNoCorrelation = -1;

// Names the call that caused something. PyTorch's traces do not say in which process.
struct Correlation {
  std::int64_t id = kNoCorrelation;
  std::int64_t process = kAnyProcess;
};

// Collects a trace's records in any order, and joins them into a Timeline.
class RunBuilder {
 public:
  NameId name(std::string_view text) { return names_.add(run_, text); }
  ThreadId thread(std::int64_t process, std::int64_t number);
  StreamId stream(std::int64_t process, std::int64_t device, std::int64_t number);
  // The first name given holds.
  void name_thread(ThreadId id, std::string_view text);
  void name_stream(StreamId id, std::string_view text);

  // Finds the role from the name and the domain, and otherwise gives it `role`.
  void add_range(Range range, std::string_view text, std::string_view domain, RangeRole role);
  void add_call(Call call, std::string_view function, std::int64_t correlation);
  void add_kernel(const Kernel& kernel, Correlation cause);
  void add_copy(const Copy& copy, Correlation cause, std::optional<std::int64_t> feeds = {});
  void add_fill(const Fill& fill, Correlation cause);
  EventId add_event(StreamId stream, Correlation cause);
  void add_sync(const Sync& sync, Correlation cause);

  // For what needs no joining: GPUs, levels and notes.
  Timeline& run() { return run_; }

  // `kind` is such as "a PyTorch profiler trace". Refuses a trace without GPU work.
  Timeline finish(std::string_view origin, std::string_view kind);

 private:
  struct IndexedCall {
    std::int64_t correlation, process;
    Nanoseconds start;
    CallId id;
  };

  void refuse_without_gpu_work(std::string_view origin, std::string_view kind) const;
  void index_calls();
  CallId find_call(Correlation cause, Nanoseconds time);
  void join_work();
  void join_syncs();
  void describe(std::string_view kind);

  Timeline run_;
  NameIndex names_;
  std::map<std::pair<std::int64_t, std::int64_t>, ThreadId> threads_;
  std::map<std::tuple<std::int64_t, std::int64_t, std::int64_t>, StreamId> streams_;
  std::vector<IndexedCall> index_;
  std::vector<Correlation> kernel_causes_, copy_causes_, fill_causes_, event_causes_, sync_causes_;
  std::vector<std::pair<std::size_t, std::int64_t>> feeds_;  // a copy, and the correlation of its reader
  std::int64_t ambiguous_ = 0;
};

}  // namespace offsim::recorded
