#include "offsim/schedules/hazard_log.hpp"

#include <fmt/format.h>

namespace offsim {

std::string_view name_of(HazardKind kind) {
  switch (kind) {
    case HazardKind::Unwaited:
      return "unwaited";
    case HazardKind::Reuse:
      return "reuse";
    case HazardKind::Absent:
      return "absent";
    case HazardKind::Deadlock:
      break;
  }
  return "deadlock";
}

HazardLog::HazardLog(const Workload& workload, const Program& program)
    : workload_(workload), program_(program), component_of_(workload.tensors.size()) {
  for (const ComponentId component : workload.components.ids()) {
    for (const TensorId tensor : workload.components[component].tensors) component_of_[tensor] = component;
  }
}

void HazardLog::begin_pass(ComponentId component, std::int64_t pass) {
  component_ = component;
  pass_ = pass;
}

void HazardLog::unwaited(Subject subject, StreamId writer, StreamId reader) {
  if (!is_new(HazardKind::Unwaited, subject)) return;
  add(HazardKind::Unwaited, subject,
      fmt::format("{} reads {} before its {} is known to be done; wait for {} before the read", name(reader),
                  name(subject), subject.tensor.valid() ? "copy" : "last write", name(writer)));
}

void HazardLog::absent(Subject subject, std::string_view how) {
  if (!is_new(HazardKind::Absent, subject)) return;
  add(HazardKind::Absent, subject, fmt::format("a kernel reads {} {}", name(subject), how));
}

void HazardLog::overwritten(Subject subject, StreamId user, std::string_view work, StreamId writer,
                            bool was_freed) {
  if (!is_new(HazardKind::Reuse, subject)) return;
  add(HazardKind::Reuse, subject,
      fmt::format("a {0} on {1} may overwrite {2} while {3} still uses it; wait for {3} before the {0}{4}",
                  work, name(writer), name(subject), name(user),
                  was_freed ? ", or call record_stream with it before the free" : ""));
}

void HazardLog::overwritten_by_host(Subject subject, StreamId user) {
  if (!is_new(HazardKind::Reuse, subject)) return;
  add(HazardKind::Reuse, subject,
      fmt::format(
          "the host overwrites {} while {} may still copy it; the host must wait for that stream first",
          name(subject), name(user)));
}

void HazardLog::freed_by_host(Subject subject, StreamId user) {
  if (!is_new(HazardKind::Reuse, subject)) return;
  add(HazardKind::Reuse, subject,
      fmt::format("the host frees {} while {} may still use it; the host must wait for that stream first",
                  name(subject), name(user)));
}

void HazardLog::placed_over(Subject subject, Subject newcomer) {
  if (!is_new(HazardKind::Reuse, subject)) return;
  add(HazardKind::Reuse, subject,
      fmt::format("{} is placed over {}, which is still in use", name(newcomer), name(subject)));
}

void HazardLog::deadlock(StreamId waiter, EventId event) {
  if (!reported_.emplace(HazardKind::Deadlock, event.index).second) return;
  add(HazardKind::Deadlock, {},
      fmt::format("{} waits for event {}, which nothing has recorded; record it before the wait",
                  name(waiter), event.index));
}

bool HazardLog::is_new(HazardKind kind, Subject subject) {
  return reported_.insert({kind, subject.tensor.valid() ? subject.tensor.index : -2 - subject.buffer.index})
      .second;
}

void HazardLog::add(HazardKind kind, Subject subject, std::string message) {
  const TensorId tensor = subject.tensor;
  const ComponentId component = tensor.valid() ? component_of_[tensor] : component_;
  hazards_.push_back({.kind = kind,
                      .component = component.valid() ? workload_.components[component].name : "",
                      .tensor = tensor.valid() || subject.buffer.valid() ? name(subject) : "",
                      .module = running_.empty() ? "" : workload_.modules[running_.back()].name,
                      .pass = pass_,
                      .message = std::move(message)});
}

std::string HazardLog::name(Subject subject) const {
  if (subject.tensor.valid()) return workload_.tensors[subject.tensor].name;
  return subject.buffer.valid() ? program_.buffers[subject.buffer].name : "an activation";
}

std::string HazardLog::name(StreamId stream) const {
  return stream == kHost ? "the host" : "the " + program_.streams[stream] + " stream";
}

}  // namespace offsim
