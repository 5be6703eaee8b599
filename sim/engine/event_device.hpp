#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <optional>
#include <queue>
#include <utility>
#include <vector>

#include "offsim/sim/engine/ram_bandwidth.hpp"
#include "offsim/sim/engine/time_accounts.hpp"
#include "offsim/sim/engine/tracer.hpp"

namespace offsim {

// The general model of the GPU, which moves from event to event. Streams run their items in order.
// Kernels take the one compute engine or the CPU, and copies the engine of their direction, which serves the
// stream that has waited longest. Timed work takes no engine, and gets its times once it heads its stream.
class EventDevice {
 public:
  EventDevice(const Program& program, const Machine& machine, Tracer& tracer);

  TimeAccounts& accounts() { return accounts_; }
  [[nodiscard]] Nanoseconds now() const { return now_; }
  [[nodiscard]] Mark end_of(StreamId stream) const { return mark_at(stream, streams_[stream].issued); }
  [[nodiscard]] bool has_room(StreamId stream) const { return reached(room_in(stream)); }
  // Once it is reached, the stream's launch queue has room for another item.
  [[nodiscard]] Mark room_in(StreamId stream) const;
  [[nodiscard]] bool reached(Mark mark) const {
    return has_left_queue(mark) && (!keeps_ends_ || end_at(mark) <= now_);
  }
  // None while that is not known. Only for programs with threads or timed work.
  [[nodiscard]] std::optional<Nanoseconds> time_of(Mark mark) const {
    return has_left_queue(mark) ? std::optional(end_at(mark)) : std::nullopt;
  }

  void run(StreamId stream, Work work, Nanoseconds duration, SpanId span);
  void run(StreamId stream, const TimedWork& work, SpanId span);
  void run(StreamId stream, const RamWork& work);
  void hold(StreamId stream, Mark awaited);
  void end_pass();

  void advance(Nanoseconds duration) {
    const Nanoseconds end = now_ + duration;
    if (next_event_ <= end) finish_until(end);
    now_ = end;
  }
  void advance_until(Mark mark);
  void drain();
  // Moves on to the next event, if there is one by `limit`.
  bool step(Nanoseconds limit);

  // For skipping steady passes, as in DirectDevice. Here the host's lead is work in the queues.
  RunProgress progress(bool /*host_may_lead*/) { return accounts_.progress(now_, now_); }
  void walk(StateWalk& walk);
  void walk(StateWalk& walk, Mark mark) const;
  void skip(Nanoseconds span);

 private:
  static constexpr std::int64_t kNoPosition = std::numeric_limits<std::int64_t>::max();

  enum class Step : std::uint8_t { Run, RunOnRam, RunTimed, Hold, EndPass };
  struct Item {
    Step step = Step::Run;
    Work work = Work::Kernel;
    SpanId span;
    Nanoseconds duration;
    Mark awaited;
  };
  struct Stream {
    std::deque<Item> queue;  // a running item stays at the front
    std::int64_t issued = 0;
    std::int64_t popped = 0;  // timed work leaves the queue before it ends
    Nanoseconds ready_since;
    std::vector<StreamId> held;                    // those whose first item waits for one in this queue
    std::int64_t first_awaited = kNoPosition;      // by them
    std::vector<Nanoseconds> ends{Nanoseconds()};  // by position, when the stream has run that far
    std::queue<std::pair<const TimedWork*, Nanoseconds>>
        timed_work;  // in the queue, and when each was issued
    TimedPlacement timed;
    std::deque<RamWork> ram_work;  // in the queue, and not started
  };
  struct Engine {
    StreamId serving;
    Nanoseconds until = kNever;
    std::vector<StreamId> waiting;
  };

  static constexpr int kPositionBits = 42;
  static Mark mark_at(StreamId stream, std::int64_t position) {
    return {std::int64_t{stream.index} << kPositionBits | position};
  }
  static StreamId stream_of(Mark mark) { return StreamId(mark.code >> kPositionBits); }
  static std::int64_t position_of(Mark mark) { return mark.code & ((std::int64_t{1} << kPositionBits) - 1); }

  [[nodiscard]] bool has_left_queue(Mark mark) const {
    return streams_[stream_of(mark)].popped >= position_of(mark);
  }
  [[nodiscard]] Nanoseconds end_at(Mark mark) const {
    return streams_[stream_of(mark)].ends[position_of(mark)];
  }

  void enqueue(StreamId id, const Item& item);
  Engine& engine_for(Work work);
  void find_next_event();
  void finish_until(Nanoseconds time);
  void pop(Stream& stream, Nanoseconds end);
  void release_held(Stream& stream);
  void line_up(StreamId id);
  bool pass_instant_item(Stream& stream);
  Nanoseconds place_timed(Stream& stream, SpanId span);
  void start_ready_work();
  bool start_longest_waiting();
  Nanoseconds start_first_item(Stream& stream);

  Table<StreamId, Stream> streams_;
  RamBandwidth ram_;
  std::array<Engine, 5> engines_;                                                          // by Work
  std::priority_queue<Nanoseconds, std::vector<Nanoseconds>, std::greater<>> timed_ends_;  // still to come
  // A stream with work that is not running is in one of these, in an Engine's `waiting` or in a Stream's
  // `held`.
  std::vector<StreamId> changed_;
  std::vector<StreamId> held_by_timed_work_;
  Nanoseconds next_event_ = kNever;
  bool keeps_ends_;  // which takes memory for every item
  bool one_copy_engine_;
  std::int64_t launch_queue_;
  Tracer& tracer_;
  Nanoseconds now_;
  TimeAccounts accounts_;
};

}  // namespace offsim
