#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "offsim/schedules/hazards.hpp"

namespace offsim {

// What a hazard is about: a tensor, else state or a handover, else an activation.
struct Subject {
  TensorId tensor;
  BufferId buffer;
};

// Puts the checker's findings into words, once for each kind and subject.
class HazardLog {
 public:
  static constexpr StreamId kHost{};  // in place of a stream

  HazardLog(const Workload& workload, const Program& program);

  // Where the host is.
  void begin_pass(ComponentId component, std::int64_t pass);
  void enter(ModuleId module) { running_.push_back(module); }
  void exit() { running_.pop_back(); }

  void unwaited(Subject subject, StreamId writer, StreamId reader);
  void absent(Subject subject, std::string_view how);
  // By a "copy" or a "kernel" on the stream `writer`.
  void overwritten(Subject subject, StreamId user, std::string_view work, StreamId writer, bool was_freed);
  void overwritten_by_host(Subject subject, StreamId user);
  void freed_by_host(Subject subject, StreamId user);
  void placed_over(Subject subject, Subject newcomer);
  void deadlock(StreamId waiter, EventId event);

  std::vector<Hazard> take_hazards() { return std::move(hazards_); }

 private:
  bool is_new(HazardKind kind, Subject subject);
  void add(HazardKind kind, Subject subject, std::string message);
  [[nodiscard]] std::string name(Subject subject) const;
  [[nodiscard]] std::string name(StreamId stream) const;

  const Workload& workload_;
  const Program& program_;
  Table<TensorId, ComponentId> component_of_;
  ComponentId component_;
  std::int64_t pass_ = 0;
  std::vector<ModuleId> running_;
  std::set<std::pair<HazardKind, std::int32_t>> reported_;
  std::vector<Hazard> hazards_;
};

}  // namespace offsim
