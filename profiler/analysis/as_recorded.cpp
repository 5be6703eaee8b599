#include "offsim/profiler/analysis/as_recorded.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

namespace offsim::recorded {
namespace {

// The most that an upload of a few bytes takes in public traces.
constexpr Nanoseconds kLongestCopyLatency{12'000};

Nanoseconds retimed(const Operation& operation, const WhatIf& what_if, Nanoseconds copy_latency) {
  if (!operation.crosses_link())
    return Nanoseconds::rounded(operation.duration().real() * what_if.compute_scale);
  if (!what_if.link_rate || operation.bytes == Bytes(0)) return operation.duration();
  const bool is_host_bound = operation.host_memory == Memory::Pageable && !what_if.link_sets_pageable_rate;
  return std::max(from_seconds(operation.bytes.real() / *what_if.link_rate),
                  is_host_bound ? operation.duration() : std::min(operation.duration(), copy_latency));
}

Nanoseconds copy_latency_of(const Activity& activity) {
  std::vector<double> samples;
  for (const Operation& operation : activity.operations()) {
    if (operation.crosses_link() && operation.bytes <= kTinyCopy &&
        operation.duration() <= kLongestCopyLatency) {
      samples.push_back(operation.duration().real());
    }
  }
  return Nanoseconds::rounded(quantile(samples, 0.5).value_or(0));
}

// Writes each thread's steps as operations. Every wait is for an event that directly follows the awaited
// work, so it means the same however the threads drift against each other.
class RunLowering {
 public:
  RunLowering(const Activity& activity, const Dependencies& dependencies, const WhatIf& what_if)
      : activity_(activity),
        run_(activity.run()),
        dependencies_(dependencies),
        what_if_(what_if),
        copy_latency_(copy_latency_of(activity)),
        streams_(run_.streams.size()),
        thread_numbers_(run_.threads.size(), -1),
        marks_(activity.operations().size()),
        step_signals_(dependencies.steps.size()) {}

  Reconstruction lower() && {
    host_threads_.emplace_back();
    plan_marks();
    for (OperationId id(0); id.index < std::ssize(marks_) && !activity_[id].place.valid(); ++id.index)
      issue(id);
    for (const HostStepId id : dependencies_.steps.ids()) add_step(id);
    release_held(OperationId(marks_.size()));

    program_.schedule = kAsRecorded;
    program_.stages = {{{program_.bodies.add(std::move(host_threads_.front().body))}}};
    for (std::size_t thread = 1; thread < host_threads_.size(); ++thread)
      program_.threads.push_back(std::move(host_threads_[thread].body));
    std::vector<std::int64_t> devices(program_.streams.size(),
                                      run_.streams[activity_[OperationId(0)].stream].device);
    for (const StreamId id : streams_.ids()) {
      if (streams_[id].valid()) devices[streams_[id].index] = run_.streams[id].device;
    }
    return {.program = std::move(program_), .devices = std::move(devices)};
  }

 private:
  struct HostThread {
    Body body;
    Nanoseconds owed;  // by which the thread is late, and which later delays make up
  };
  struct Mark {
    int thread = 0;  // that issues the operation
    offsim::EventId event;
    SignalId signal;  // raised once it is issued
    bool is_issued = false;
  };

  int thread_of(CallId call) {
    if (!call.valid()) return 0;
    int& thread = thread_numbers_[run_.calls[call].thread];
    if (thread < 0) {
      thread = thread_count_++;
      host_threads_.resize(thread_count_);
    }
    return thread;
  }

  void plan_marks() {
    for (const HostStep& step : dependencies_.steps) thread_of(step.call);
    for (const OperationId id : marks_.ids()) marks_[id].thread = thread_of(activity_[id].place);
    const auto need_order = [&](int thread, OperationId id) {
      Mark& mark = marks_[id];
      if (mark.thread != thread && !mark.signal.valid()) mark.signal = SignalId(program_.signal_count++);
    };
    const auto need_event = [&](int thread, OperationId id) {
      need_order(thread, id);
      if (!marks_[id].event.valid()) marks_[id].event = offsim::EventId(program_.event_count++);
    };
    for (const OperationId id : marks_.ids()) {
      if (activity_[id].previous.valid()) need_order(marks_[id].thread, activity_[id].previous);
      for (const OperationId other : dependencies_.constraints[id].after)
        need_event(marks_[id].thread, other);
    }
    for (const HostStep& step : dependencies_.steps) {
      const int thread = thread_of(step.call);
      for (const OperationId id : step.awaited) need_event(thread, id);
      if (step.poll.awaited.valid()) need_event(thread, step.poll.awaited);
      if (step.blocks_on.valid()) need_event(thread, step.blocks_on);
      if (is_handed_over(step) && !step_signals_[step.follows].valid()) {
        step_signals_[step.follows] = SignalId(program_.signal_count++);
      }
    }
  }

  bool is_handed_over(const HostStep& step) {
    return step.follows.valid() && thread_of(dependencies_.steps[step.follows].call) != thread_of(step.call);
  }

  void add_step(HostStepId id) {
    const HostStep& step = dependencies_.steps[id];
    const int thread = thread_of(step.call);
    if (is_handed_over(step)) emit(thread, op::HostWaitSignal{step_signals_[step.follows]});
    if (step.poll.awaited.valid()) wait_for(thread, step.poll.awaited);
    delay(thread, step.gap, {});
    for (const OperationId other : step.awaited) wait_for(thread, other);
    delay(thread, step.lead, label(std::string(activity_.name_of(step.call))));
    for (OperationId work = step.first; work != step.end; ++work.index) issue(work);
    if (step.blocks_on.valid()) wait_for(thread, step.blocks_on);
    delay(thread, step.tail, {});
    if (step_signals_[id].valid()) emit(thread, op::Signal{step_signals_[id]});
  }

  // A stream can wait only for work that has been issued. So a copy whose turn comes after a later one's is
  // held until that is issued, with all that follows it. None of it could have started sooner.
  void issue(OperationId id) {
    held_.insert(id);
    for (std::vector<OperationId> to_try{id}; !to_try.empty();) {
      const OperationId next = to_try.back();
      to_try.pop_back();
      if (marks_[next].is_issued) continue;
      if (const OperationId cause = unissued_cause(next); cause.valid()) {
        held_behind_[cause].push_back(next);
        continue;
      }
      emit_work(next);
      if (const auto freed = held_behind_.extract(next))
        to_try.insert(to_try.end(), freed.mapped().begin(), freed.mapped().end());
    }
  }

  [[nodiscard]] OperationId unissued_cause(OperationId id) const {
    const OperationId previous = activity_[id].previous;
    if (previous.valid() && !marks_[previous].is_issued) return previous;
    const std::vector<OperationId>& after = dependencies_.constraints[id].after;
    const auto cause =
        std::ranges::find_if(after, [&](OperationId other) { return !marks_[other].is_issued; });
    return cause == after.end() ? OperationId() : *cause;
  }

  // Where a guessed wait contradicts the turns, held work up to `last` goes ahead without its turn.
  void release_held(OperationId last) {
    while (!held_.empty() && *held_.begin() <= last) {
      const OperationId id = *held_.begin();
      emit_work(id);
      if (const auto freed = held_behind_.extract(id)) {
        for (const OperationId other : freed.mapped()) {
          if (!marks_[other].is_issued) issue(other);
        }
      }
    }
  }

  void emit_work(OperationId id) {
    const int thread = marks_[id].thread;
    const Operation& operation = activity_[id];
    const Constraints& constraints = dependencies_.constraints[id];
    const offsim::StreamId stream = stream_of(operation.stream);
    if (operation.previous.valid()) wait_until_issued(thread, operation.previous);
    for (const OperationId other : constraints.after) {
      if (!marks_[other].is_issued) continue;
      wait_until_issued(thread, other);
      emit(thread, op::StreamWait{stream, marks_[other].event});
    }
    const TimedId work = program_.timed.add(
        {.kind = operation.kind,
         .name = label(activity_.describe(operation)),
         .bytes = operation.bytes,
         .pageable = operation.host_memory == Memory::Pageable,
         .duration = retimed(operation, what_if_, copy_latency_),
         .latency = constraints.latency,
         .gap = constraints.gap,
         .not_before = constraints.not_before.value_or(dependencies_.origin) - dependencies_.origin});
    emit(thread, op::Issue{work, stream});
    if (marks_[id].event.valid()) emit(thread, op::RecordEvent{marks_[id].event, stream});
    if (marks_[id].signal.valid()) emit(thread, op::Signal{marks_[id].signal});
    marks_[id].is_issued = true;
    held_.erase(id);
  }

  void wait_until_issued(int thread, OperationId id) {
    if (marks_[id].thread != thread) emit(thread, op::HostWaitSignal{marks_[id].signal});
  }

  void wait_for(int thread, OperationId id) {
    if (held_.contains(id)) release_held(id);
    wait_until_issued(thread, id);
    emit(thread, op::HostWaitEvent{marks_[id].event});
    host_threads_[thread].owed = {};
  }

  void delay(int thread, Nanoseconds duration, LabelId name) {
    Nanoseconds& owed = host_threads_[thread].owed;
    const Nanoseconds due = duration - owed;
    owed = std::max(Nanoseconds(), Nanoseconds() - due);
    if (due > Nanoseconds()) emit(thread, op::Delay{due, name});
  }

  void emit(int thread, const Op& op) { host_threads_[thread].body.ops.push_back(op); }

  LabelId label(const std::string& text) {
    const auto [entry, is_new] = labels_.try_emplace(text);
    if (is_new) entry->second = program_.labels.add(text);
    return entry->second;
  }

  offsim::StreamId stream_of(StreamId id) {
    const Stream& stream = run_.streams[id];
    if (!streams_[id].valid()) {
      streams_[id] = program_.streams.add(
          fmt::format("stream {} of GPU {}, process {}", stream.number, stream.device, stream.process));
    }
    return streams_[id];
  }

  const Activity& activity_;
  const Timeline& run_;
  const Dependencies& dependencies_;
  const WhatIf& what_if_;
  Nanoseconds copy_latency_;
  Program program_;
  Table<StreamId, offsim::StreamId> streams_;
  Table<ThreadId, int> thread_numbers_;
  int thread_count_ = 0;
  std::vector<HostThread> host_threads_;
  Table<OperationId, Mark> marks_;
  std::set<OperationId> held_;
  std::map<OperationId, std::vector<OperationId>> held_behind_;
  Table<HostStepId, SignalId> step_signals_;
  std::unordered_map<std::string, LabelId> labels_;
};

Counts count_recorded(const Activity& activity, const Dependencies& dependencies) {
  Counts counts;
  for (const Operation& operation : activity.operations()) {
    if (!operation.crosses_link()) continue;
    if (operation.kind == SpanKind::Upload) {
      counts.h2d_bytes += operation.bytes;
      ++counts.h2d_copies;
    } else {
      counts.d2h_bytes += operation.bytes;
      ++counts.d2h_copies;
    }
  }
  Table<StreamId, char> computes(activity.run().streams.size());
  for (const Kernel& kernel : activity.run().kernels) computes[kernel.stream] = 1;
  for (const HostStep& step : dependencies.steps) {
    if (step.poll.awaited.valid())
      ++(computes[activity[step.poll.awaited].stream] != 0 ? counts.compute_waits : counts.copy_waits);
    if (step.wait == WaitKind::Copy) ++counts.blocking_copies;
    if (step.wait != WaitKind::Stream && step.wait != WaitKind::Event && step.wait != WaitKind::Device)
      continue;
    const bool is_for_copies =
        !step.awaited.empty() && std::ranges::none_of(step.awaited, [&](OperationId id) {
          return computes[activity[id].stream] != 0;
        });
    ++(is_for_copies ? counts.copy_waits : counts.compute_waits);
  }
  return counts;
}

void note_link_limits(const Activity& activity, const WhatIf& what_if, std::vector<std::string>& notes) {
  std::int64_t sizeless = 0;
  std::int64_t host_bound = 0;
  for (const Operation& operation : activity.operations()) {
    if (!operation.crosses_link()) continue;
    sizeless += operation.bytes == Bytes(0);
    host_bound += operation.host_memory == Memory::Pageable && operation.bytes >= kLargeCopy &&
                  retimed(operation, what_if, {}) == operation.duration();
  }
  if (sizeless > 0)
    notes.push_back(fmt::format("--link leaves {} copies of unknown size as recorded", sizeless));
  if (host_bound > 0 && !what_if.link_sets_pageable_rate) {
    notes.push_back(fmt::format(
        "--link leaves {} pageable copies as recorded, since the host bounds them; with --gpu ideal it sets "
        "their rate too",
        host_bound));
  }
}

}  // namespace

Reconstruction reconstruct(const Activity& activity, const Dependencies& dependencies,
                           const WhatIf& what_if) {
  Reconstruction result = RunLowering(activity, dependencies, what_if).lower();
  result.counts = count_recorded(activity, dependencies);
  result.program.notes = describe_unknowns(activity, dependencies.unknowns);
  if (what_if.link_rate) note_link_limits(activity, what_if, result.program.notes);

  Workload& workload = result.workload;
  const ModuleId root = workload.modules.add({.class_name = "Run"});
  const ComponentId component = workload.components.add({.name = "run", .root = root, .modules = {root}});
  workload.stages = {{.name = "run", .component = component, .passes = {workload.passes.add({})}}};
  return result;
}

}  // namespace offsim::recorded
