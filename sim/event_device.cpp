#include "offsim/sim/event_device.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace offsim {

EventDevice::EventDevice(const Program& program, const Machine& machine, Tracer& tracer)
    : streams_(program.streams.size()),
      keeps_ends_(!program.timed.empty() || has_threads(program)),
      one_copy_engine_(machine.copy_engines < 2),
      launch_queue_(machine.launch_queue),
      tracer_(tracer),
      accounts_(program) {}

Mark EventDevice::room_in(StreamId stream) const {
  const std::int64_t position = streams_[stream].issued + 1 - launch_queue_;
  return launch_queue_ > 0 && position > 0 ? mark_at(stream, position) : Mark();
}

void EventDevice::run(StreamId stream, Work work, Nanoseconds duration, SpanId span) {
  enqueue(stream, {.work = work, .span = span, .duration = duration});
}

void EventDevice::run(StreamId stream, const TimedWork& work, SpanId span) {
  streams_[stream].timed_work.emplace(&work, now_);
  enqueue(stream, {.step = Step::RunTimed, .span = span});
}

void EventDevice::run(StreamId stream, const RamWork& work) {
  streams_[stream].ram_work.push_back(work);
  enqueue(stream, {.step = Step::RunOnRam, .work = work.work});
}

void EventDevice::hold(StreamId stream, Mark awaited) {
  enqueue(stream, {.step = Step::Hold, .awaited = awaited});
}

void EventDevice::end_pass() { enqueue(kComputeStream, {.step = Step::EndPass}); }

void EventDevice::enqueue(StreamId id, const Item& item) {
  Stream& stream = streams_[id];
  stream.queue.push_back(item);
  ++stream.issued;
  if (stream.queue.size() > 1) return;
  stream.ready_since = std::max(now_, stream.ends.back());
  start_ready_work();
  finish_until(now_);
}

void EventDevice::advance(Nanoseconds duration) {
  const Nanoseconds end = now_ + duration;
  finish_until(end);
  now_ = end;
}

void EventDevice::advance_until(Mark mark) {
  while (!reached(mark)) {
    if (!step(kNever)) throw std::logic_error("a stream waits for a mark that was never issued");
  }
}

bool EventDevice::step(Nanoseconds limit) {
  const Nanoseconds time = next_event();
  if (time == kNever || time > limit) return false;
  finish_until(time);
  return true;
}

void EventDevice::drain() {
  for (const StreamId stream : streams_.ids()) advance_until(end_of(stream));
}

void EventDevice::walk(StateWalk& walk) {
  for (Stream& stream : streams_) {
    for (const Item& item : stream.queue) {
      walk.value(static_cast<std::int64_t>(item.step));
      if (item.step == Step::Hold) this->walk(walk, item.awaited);
      if (item.step != Step::Run) continue;
      walk.value(static_cast<std::int64_t>(item.work));
      walk.value(item.duration.count());
    }
    walk.end_list();
    for (const RamWork& work : stream.ram_work) {
      walk.value(static_cast<std::int64_t>(work.work));
      for (const Nanoseconds time : {work.duration, work.ram, work.kernel}) walk.value(time.count());
    }
    walk.end_list();
    if (!stream.queue.empty()) walk.value((now_ - stream.ready_since).count());
  }
  for (Engine& engine : engines_) {
    walk.value(engine.serving.index);
    if (engine.serving.valid()) walk.time(engine.until);
  }
  ram_.walk(walk);
}

// Skipped items are not counted, so a mark stays as it is.
void EventDevice::walk(StateWalk& walk, Mark mark) const {
  const StreamId stream = stream_of(mark);
  walk.value(reached(mark) ? -1 : mark_at(stream, position_of(mark) - streams_[stream].popped).code);
}

void EventDevice::skip(Nanoseconds span) {
  now_ += span;
  for (Stream& stream : streams_) stream.ready_since += span;
}

EventDevice::Engine& EventDevice::engine_for(Work work) {
  if (work == Work::Kernel) return engines_[0];
  if (work == Work::CpuKernel) return engines_[3];
  if (work == Work::RamRead || work == Work::DiskRead) return engines_[4];
  return engines_[work == Work::Upload || one_copy_engine_ ? 1 : 2];
}

Nanoseconds EventDevice::next_event() const {
  const Nanoseconds first = std::min(
      {engines_[0].until, engines_[1].until, engines_[2].until, engines_[3].until, engines_[4].until});
  return timed_ends_.empty() ? first : std::min(first, timed_ends_.top());
}

// The host acts only after all that the device does in the same nanosecond.
void EventDevice::finish_until(Nanoseconds time) {
  for (Nanoseconds next = next_event(); next <= time; next = next_event()) {
    now_ = next;
    if (const auto engine = std::ranges::find(engines_, now_, &Engine::until); engine != engines_.end()) {
      Stream& stream = streams_[std::exchange(*engine, {}).serving];
      stream.timed.held_until = now_;
      pop(stream, now_);
    } else {
      timed_ends_.pop();
    }
    start_ready_work();
  }
}

void EventDevice::pop(Stream& stream, Nanoseconds end) {
  stream.queue.pop_front();
  ++stream.popped;
  stream.running = false;
  stream.ready_since = now_;
  if (!keeps_ends_) return;
  end = std::max(end, stream.ends.back());
  stream.ends.push_back(end);
  stream.ready_since = std::max(now_, end);
}

// Takes the first item off the queue if it needs no engine, and nothing holds it.
bool EventDevice::pass_instant_item(Stream& stream) {
  if (stream.queue.empty()) return false;
  const Item& item = stream.queue.front();
  if (item.step == Step::Run || item.step == Step::RunOnRam) return false;
  if (item.step == Step::Hold && !reached(item.awaited)) return false;
  Nanoseconds end;
  if (item.step == Step::EndPass) {
    accounts_.end_pass(std::max(now_, stream.ends.back()));
  } else if (item.step == Step::RunTimed) {
    end = place_timed(stream, item.span);
  } else if (keeps_ends_) {
    end = stream.timed.held_until = std::max(stream.timed.held_until, end_at(item.awaited));
  }
  pop(stream, end);
  return true;
}

// Returns its end.
Nanoseconds EventDevice::place_timed(Stream& stream, SpanId span) {
  const auto [work, issued] = stream.timed_work.front();
  stream.timed_work.pop();
  const TimeRange range = stream.timed.place(*work, issued, accounts_.origin());
  if (range.end > now_) timed_ends_.push(range.end);
  accounts_.add(work->kind, range);
  if (span.valid()) tracer_.place(span, range.start, range.end);
  return range.end;
}

void EventDevice::start_ready_work() {
  // Passing an item can release a hold in another stream.
  for (bool progress = true; progress;) {
    progress = false;
    for (Stream& stream : streams_) {
      while (!stream.running && pass_instant_item(stream)) progress = true;
    }
  }
  for (;;) {
    Stream* longest = nullptr;
    for (Stream& stream : streams_) {
      if (stream.running || stream.queue.empty() || stream.ready_since > now_) continue;
      const Item& next = stream.queue.front();
      if (next.step == Step::Hold || engine_for(next.work).serving.valid()) continue;
      if (!longest || stream.ready_since < longest->ready_since) longest = &stream;
    }
    if (!longest) return;
    longest->running = true;
    engine_for(longest->queue.front().work) = {StreamId(longest - streams_.data()),
                                               start_first_item(*longest)};
  }
}

// Returns its end.
Nanoseconds EventDevice::start_first_item(Stream& stream) {
  const Item& item = stream.queue.front();
  if (item.step == Step::RunOnRam) {
    const RamWork work = stream.ram_work.front();
    stream.ram_work.pop_front();
    return start_ram_work(work, now_, ram_, accounts_, tracer_);
  }
  const Nanoseconds end = now_ + item.duration;
  accounts_.add(item.work, {now_, end});
  if (item.span.valid()) tracer_.place(item.span, now_, end);
  return end;
}

}  // namespace offsim
