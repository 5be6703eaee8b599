#include "offsim/sim/engine/event_device.hpp"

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
  changed_.push_back(id);
  start_ready_work();
  finish_until(now_);
}

void EventDevice::advance_until(Mark mark) {
  while (!reached(mark)) {
    if (!step(kNever)) throw std::logic_error("a stream waits for a mark that was never issued");
  }
}

bool EventDevice::step(Nanoseconds limit) {
  const Nanoseconds time = next_event_;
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
  find_next_event();
}

EventDevice::Engine& EventDevice::engine_for(Work work) {
  if (work == Work::Kernel) return engines_[0];
  if (work == Work::CpuKernel) return engines_[3];
  if (work == Work::RamRead || work == Work::DiskRead) return engines_[4];
  return engines_[work == Work::Upload || one_copy_engine_ ? 1 : 2];
}

void EventDevice::find_next_event() {
  next_event_ = timed_ends_.empty() ? kNever : timed_ends_.top();
  for (const Engine& engine : engines_) next_event_ = std::min(next_event_, engine.until);
}

// The host acts only after all that the device does in the same nanosecond.
void EventDevice::finish_until(Nanoseconds time) {
  while (next_event_ <= time) {
    now_ = next_event_;
    if (const auto engine = std::ranges::find(engines_, now_, &Engine::until); engine != engines_.end()) {
      engine->until = kNever;
      Stream& stream = streams_[changed_.emplace_back(std::exchange(engine->serving, {}))];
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
  stream.ready_since = now_;
  if (stream.popped >= stream.first_awaited) release_held(stream);
  if (!keeps_ends_) return;
  end = std::max(end, stream.ends.back());
  stream.ends.push_back(end);
  stream.ready_since = std::max(now_, end);
}

void EventDevice::release_held(Stream& stream) {
  stream.first_awaited = kNoPosition;
  std::erase_if(stream.held, [&](StreamId id) {
    const std::int64_t awaited = position_of(streams_[id].queue.front().awaited);
    if (awaited > stream.popped) {
      stream.first_awaited = std::min(stream.first_awaited, awaited);
      return false;
    }
    changed_.push_back(id);
    return true;
  });
}

// Passes what it can of the stream's queue, and notes what the rest waits for.
void EventDevice::line_up(StreamId id) {
  Stream& stream = streams_[id];
  while (pass_instant_item(stream)) {
  }
  if (stream.queue.empty()) return;
  const Item& item = stream.queue.front();
  if (item.step != Step::Hold) {
    engine_for(item.work).waiting.push_back(id);
  } else if (has_left_queue(item.awaited)) {
    held_by_timed_work_.push_back(id);
  } else {
    Stream& other = streams_[stream_of(item.awaited)];
    other.held.push_back(id);
    other.first_awaited = std::min(other.first_awaited, position_of(item.awaited));
  }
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
  for (; !held_by_timed_work_.empty(); held_by_timed_work_.pop_back())
    changed_.push_back(held_by_timed_work_.back());
  while (!changed_.empty()) {  // passing an item can release a hold in another stream
    const StreamId id = changed_.back();
    changed_.pop_back();
    line_up(id);
  }
  while (start_longest_waiting()) {
  }
  find_next_event();
}

// Of two that have waited as long, the first stream starts. False if none can.
bool EventDevice::start_longest_waiting() {
  Engine* chosen = nullptr;
  StreamId* longest = nullptr;
  const auto turn_of = [&](StreamId id) { return std::pair(streams_[id].ready_since, id); };
  for (Engine& engine : engines_) {
    if (engine.serving.valid()) continue;
    for (StreamId& id : engine.waiting) {
      if (streams_[id].ready_since > now_ || (longest != nullptr && turn_of(*longest) < turn_of(id)))
        continue;
      chosen = &engine;
      longest = &id;
    }
  }
  if (chosen == nullptr) return false;
  chosen->serving = std::exchange(*longest, chosen->waiting.back());
  chosen->waiting.pop_back();
  chosen->until = start_first_item(streams_[chosen->serving]);
  return true;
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
