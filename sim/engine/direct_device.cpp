#include "offsim/sim/engine/direct_device.hpp"

#include <utility>

namespace offsim {

DirectDevice::DirectDevice(const Program& program, const Machine& machine, Tracer& tracer)
    : streams_(program.streams.size()),
      one_copy_engine_(machine.copy_engines < 2),
      launch_queue_(machine.launch_queue > 0 ? static_cast<std::size_t>(machine.launch_queue) : kUnlimited),
      tracer_(tracer),
      accounts_(program) {}

void DirectDevice::run(StreamId id, const TimedWork& work, SpanId span) {
  Stream& stream = streams_[id];
  const TimeRange range = stream.timed.place(work, now_, accounts_.origin());
  append(stream, std::max(stream.end, range.end));
  accounts_.add(work.kind, range);
  if (span.valid()) tracer_.place(span, range.start, range.end);
}

void DirectDevice::run(StreamId id, const RamWork& work) {
  Stream& stream = streams_[id];
  Nanoseconds start = std::max(stream.end, now_);
  if (work.work == Work::Upload) start = take_engine(id, work.work, start, {});
  if (ram_.overtakes(work, start, now_)) overtaken_ = true;
  const Nanoseconds end = start_ram_work(work, start, ram_, accounts_, tracer_);
  if (work.work == Work::Upload) engines_[0].end = end;
  append(stream, end);
  stream.timed.held_until = end;
}

void DirectDevice::end_pass() {
  Stream& compute = streams_[kComputeStream];
  append(compute, compute.end);
  accounts_.end_pass(std::max(compute.end, now_));
}

RunProgress DirectDevice::progress(bool host_may_lead) {
  Nanoseconds first_free = kNever;  // of the streams in use
  for (Stream& stream : streams_) {
    if (std::exchange(stream.items_at_checkpoint, stream.items) != stream.items) {
      first_free = std::min(first_free, stream.end);
    }
  }
  const bool unchecked = std::exchange(looks_at_checkpoint_, looks_) == looks_ && launch_queue_ == kUnlimited;
  host_leads_ = host_may_lead && unchecked && now_ < first_free;
  return accounts_.progress(now_, host_leads_ ? first_free : now_);
}

void DirectDevice::walk(StateWalk& walk) {
  // Under a host that leads, two states are equal only if between them it never looked at the
  // device, nor used a stream that is free before the floor.
  walk.value(host_leads_ ? looks_ : -1);
  for (Stream& stream : streams_) {
    walk.value(host_leads_ && walk.is_past(stream.end) ? stream.items : -1);
    walk.time(stream.end);
    walk.time(stream.timed.held_until);
    std::vector<Nanoseconds>& ends = stream.item_ends;
    std::rotate(ends.begin(), ends.begin() + static_cast<std::ptrdiff_t>(std::exchange(stream.oldest, 0)),
                ends.end());
    for (auto end = ends.rbegin(); end != ends.rend() && !walk.is_past(*end); ++end) walk.time(*end);
    walk.end_list();
  }
  for (CopyEngine& engine : engines_) {
    walk.value(engine.stream.index);
    for (Nanoseconds* time : {&engine.ready, &engine.start, &engine.end}) walk.time(*time);
  }
  ram_.walk(walk);
}

}  // namespace offsim
