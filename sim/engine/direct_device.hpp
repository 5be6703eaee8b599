#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "offsim/sim/engine/ram_bandwidth.hpp"
#include "offsim/sim/engine/time_accounts.hpp"
#include "offsim/sim/engine/tracer.hpp"

namespace offsim {

// The fast model of the GPU, with no queue of events: it works out when a piece of work starts and
// ends as it is issued, and a Mark is a time. That gives what EventDevice gives as long as no copy
// overtakes an earlier one of another stream on their engine, and nothing overtakes work that it competes
// with for the RAM, which `overtaken` reports.
class DirectDevice {
 public:
  DirectDevice(const Program& program, const Machine& machine, Tracer& tracer);

  [[nodiscard]] bool overtaken() const { return overtaken_; }
  // Whether a stream that `progress` took to be idle has since got work in the time that it closed.
  [[nodiscard]] bool settled_too_soon() const { return accounts_.counted_too_soon(); }

  TimeAccounts& accounts() { return accounts_; }
  [[nodiscard]] Nanoseconds now() const { return now_; }
  [[nodiscard]] Mark end_of(StreamId stream) const { return {streams_[stream].end.count()}; }
  [[nodiscard]] bool has_room(StreamId stream) const { return room_in(stream).code <= now_.count(); }
  [[nodiscard]] Mark room_in(StreamId id) const {
    const Stream& stream = streams_[id];
    return stream.item_ends.size() < launch_queue_ ? Mark() : Mark{stream.item_ends[stream.oldest].count()};
  }
  [[nodiscard]] bool reached(Mark mark) {
    ++looks_;
    return mark.code <= now_.count();
  }
  static std::optional<Nanoseconds> time_of(Mark mark) { return Nanoseconds(mark.code); }

  [[gnu::always_inline]] void run(StreamId id, Work work, Nanoseconds duration, SpanId span) {
    Stream& stream = streams_[id];
    Nanoseconds start = std::max(stream.end, now_);
    if (work != Work::Kernel) start = take_engine(id, work, start, duration);
    const Nanoseconds end = start + duration;
    append(stream, end);
    stream.timed.held_until = end;
    accounts_.add(work, {start, end});
    if (span.valid()) tracer_.place(span, start, end);
  }
  void run(StreamId id, const TimedWork& work, SpanId span);
  void run(StreamId id, const RamWork& work);
  void hold(StreamId id, Mark awaited) {
    Stream& stream = streams_[id];
    stream.timed.held_until = std::max(stream.timed.held_until, Nanoseconds(awaited.code));
    append(stream, std::max(stream.end, stream.timed.held_until));
  }
  void end_pass();

  void advance(Nanoseconds duration) { now_ += duration; }
  void advance_until(Mark mark) {
    if (!reached(mark)) now_ = Nanoseconds(mark.code);
  }
  void drain() { advance_until({accounts_.last_end().count()}); }
  static bool step(Nanoseconds /*limit*/) { return false; }  // there are no events

  // For skipping steady passes; call between two passes. With `host_may_lead`, a host that never
  // looks at the device may gain on it from pass to pass, and the passes still count as steady.
  RunProgress progress(bool host_may_lead);
  void walk(StateWalk& walk);
  static void walk(StateWalk& walk, Mark& mark) {
    Nanoseconds time(mark.code);
    walk.time(time);
    mark.code = time.count();
  }
  // Moves the host's clock. A StateWalk moves the rest.
  void skip(Nanoseconds span) { now_ += span; }

 private:
  struct Stream {
    Nanoseconds end;
    std::vector<Nanoseconds> item_ends;  // of the latest items, in a ring as long as the launch queue
    std::size_t oldest = 0;
    std::int64_t items = 0;
    std::int64_t items_at_checkpoint = 0;
    TimedPlacement timed;
  };
  // The copy that was issued to it last.
  struct CopyEngine {
    StreamId stream;
    Nanoseconds ready;
    Nanoseconds start;
    Nanoseconds end;
  };

  [[gnu::always_inline]] void append(Stream& stream, Nanoseconds end) {
    stream.end = end;
    ++stream.items;
    if (stream.item_ends.size() == launch_queue_) {
      stream.item_ends[stream.oldest] = end;
      if (++stream.oldest == launch_queue_) stream.oldest = 0;
    } else if (launch_queue_ != kUnlimited) {
      stream.item_ends.push_back(end);
    }
  }
  Nanoseconds take_engine(StreamId stream, Work work, Nanoseconds ready, Nanoseconds duration) {
    CopyEngine& last = engines_[work == Work::Download && !one_copy_engine_];
    if (last.stream != stream && ready <= last.ready && now_ < last.start) overtaken_ = true;
    const Nanoseconds start = std::max(ready, last.end);
    last = {stream, ready, start, start + duration};
    return start;
  }

  static constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();

  Table<StreamId, Stream> streams_;
  std::array<CopyEngine, 2> engines_;
  RamBandwidth ram_;
  bool one_copy_engine_;
  std::size_t launch_queue_;
  Tracer& tracer_;
  Nanoseconds now_;
  std::int64_t looks_ = 0;  // how often the host's course has depended on the device
  std::int64_t looks_at_checkpoint_ = 0;
  bool host_leads_ = false;
  bool overtaken_ = false;
  TimeAccounts accounts_;
};

}  // namespace offsim
