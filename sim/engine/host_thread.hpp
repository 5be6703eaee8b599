#pragma once

#include <algorithm>
#include <string_view>
#include <utility>

#include "offsim/sim/engine/threads.hpp"
#include "offsim/sim/engine/tracer.hpp"

namespace offsim {

// The host thread whose turn it is: every way in which it lets time pass. `Device` is EventDevice or
// DirectDevice. Threads make their calls one at a time, as under a lock, so that there is one clock.
template <class Device>
class HostThread {
 public:
  HostThread(const Machine& machine, Device& device, Threads& threads, Tracer& tracer)
      : machine_(machine), device_(device), threads_(threads), tracer_(tracer) {}

  [[nodiscard]] Device& device() const { return device_; }

  // A call too small and too frequent to show in a trace.
  void call(Nanoseconds cost) { device_.advance(cost); }

  void work(std::string_view name, double seconds, Bytes bytes = {}) {
    const Nanoseconds start = device_.now();
    device_.advance(from_seconds(seconds));
    tracer_.host_span(SpanKind::HostWork, name, start, device_.now(), bytes);
  }

  void work(SpanKind kind, std::string_view name, Nanoseconds duration, Bytes bytes) {
    show_work(kind, name, duration, bytes);
    device_.advance(duration);
  }

  // Queues work for the reader thread. `host_copy_rate` already holds what a copy loses to uploads beside it.
  void queue_read(StreamId reader, SpanKind kind, std::string_view name, double seconds, Bytes bytes) {
    const Nanoseconds duration = from_seconds(seconds);
    if (duration == Nanoseconds(0)) return;
    device_.run(reader, RamWork{kind == SpanKind::Disk ? Work::DiskRead : Work::RamRead,
                                duration,
                                {},
                                tracer_.active() ? tracer_.add_on_reader(kind, name, bytes) : SpanId()});
  }

  void wait(Mark mark, std::string_view reason) {
    const Nanoseconds start = device_.now();
    device_.advance_until(mark);
    tracer_.host_span(SpanKind::Wait, reason, start, device_.now(), {});
  }

  void wait_for_device(std::string_view reason) {
    const Nanoseconds start = device_.now();
    device_.drain();
    tracer_.host_span(SpanKind::Wait, reason, start, device_.now(), {});
  }

  // Other threads act during the next three, so an operation can only end with one of them.
  void sleep(Nanoseconds duration) {
    if (threads_.in_use()) {
      threads_.current().pause.duration = duration;
    } else {
      device_.advance(duration);
    }
  }

  void work_unlocked(SpanKind kind, std::string_view name, Nanoseconds duration, Bytes bytes = {}) {
    show_work(kind, name, duration, bytes);
    sleep(duration);
  }

  void wait_unlocked(const Pause& pause) {
    if (threads_.in_use()) {
      threads_.current().pause = pause;
    } else {
      const Nanoseconds start = device_.now();
      device_.advance_until(pause.mark);
      wake_up(pause, start);
    }
  }

  // Begins the current thread's turn.
  void resume() { wake_up(std::exchange(threads_.current().pause, {}), threads_.current().paused_at); }

 private:
  // A short wait cools the host less: 32 us after 0.2 ms and 75 us after 1 ms
  // (tests/data/h200/torch_costs.json).
  static constexpr double kWakeShareOfWait = 0.1;

  void show_work(SpanKind kind, std::string_view name, Nanoseconds duration, Bytes bytes) {
    const Nanoseconds start = device_.now();
    device_.accounts().add_host_work(kind, {start, start + duration});
    tracer_.host_span(kind, name, start, start + duration, bytes);
  }

  void wake_up(const Pause& pause, Nanoseconds start) {
    if (!pause.reason.empty()) tracer_.host_span(SpanKind::Wait, pause.reason, start, device_.now(), {});
    if (!pause.synchronizes) return;
    const double cooling = kWakeShareOfWait * to_seconds(device_.now() - start);
    call(from_seconds(machine_.sync_cost.value + std::min(cooling, machine_.wake_cost.value)));
  }

  const Machine& machine_;
  Device& device_;
  Threads& threads_;
  Tracer& tracer_;
};

}  // namespace offsim
