#include "offsim/core/error.hpp"
#include "offsim/core/spans.hpp"
#include "offsim/sim/engine/engine.hpp"
#include "support/catch.hpp"

using namespace offsim;

namespace {

// A program of one pass, on three streams. A byte takes a nanosecond to upload or to pin.
struct HandRecording {
  Program program{.streams = {"first", "second", "third"}, .event_count = 1};
  Machine machine;
  bool stayed_direct = false;

  HandRecording() { machine.pinned_upload_rate.value = machine.pin_rate.value = 1e9; }

  Op work(int stream, SpanKind kind, int duration, int latency = 0, int gap = 0, int not_before = 0) {
    return op::Issue{program.timed.add({.kind = kind,
                                        .name = program.labels.add("work"),
                                        .duration = Nanoseconds(duration),
                                        .latency = Nanoseconds(latency),
                                        .gap = Nanoseconds(gap),
                                        .not_before = Nanoseconds(not_before)}),
                     StreamId(stream)};
  }
  static Op delay(int duration) { return op::Delay{Nanoseconds(duration)}; }
  Op upload(int stream, int bytes) {
    const BufferId from = program.buffers.add({.place = Place::Pinned, .bytes = Bytes(bytes)});
    return op::Copy{from, program.buffers.add({.name = "work", .bytes = Bytes(bytes)}), StreamId(stream),
                    false};
  }
  Op allocate(Place place, int bytes) {
    return op::Allocate{program.buffers.add({.place = place, .bytes = Bytes(bytes)})};
  }

  // The test that calls this runs once with each device.
  Timing run(std::vector<Op> ops, Timeline* timeline = nullptr) {
    program.stages = {{{program.bodies.add({std::move(ops)})}}};
    const bool direct = GENERATE(true, false);
    return run_engine({.stages = {{"run"}}}, program, machine,
                      {.direct_device = direct, .stayed_direct = &stayed_direct}, timeline);
  }
};

// In the order of issue.
std::vector<std::int64_t> recorded_starts(const Timeline& timeline) {
  std::vector<std::int64_t> starts;
  for (const Span& span : spans_of(timeline)) {
    if (span.is_work()) starts.push_back(span.start.count());
  }
  return starts;
}

}  // namespace

TEST_CASE("recorded work starts after its latency, its gap and its earliest time") {
  HandRecording run;
  Timeline timeline;
  const Timing timing = run.run({run.delay(5), run.work(0, SpanKind::Kernel, 10, 3, 50),  // 8 to 18
                                 run.work(0, SpanKind::Kernel, 10, 3, 2),                 // 20 to 30
                                 run.work(0, SpanKind::Kernel, 10, 3, -4),                // 26 to 36
                                 run.work(0, SpanKind::Fill, 4, 3, 0, 40),                // 40 to 44
                                 op::HostWaitStream{StreamId(0)}, run.delay(6)},
                                &timeline);
  CHECK(recorded_starts(timeline) == std::vector<std::int64_t>{8, 20, 26, 40});
  CHECK(timing.first_device_start == Nanoseconds(8));
  CHECK(timing.last_device_end == Nanoseconds(44));
  CHECK(timing.total == Nanoseconds(50));
  CHECK(timing.split.compute == Nanoseconds(10 + 16 + 4));
  CHECK(timing.split.host_overhead == Nanoseconds(20));
}

TEST_CASE("recorded streams run side by side, and time that they share counts once") {
  HandRecording run;
  Timeline timeline;
  const Timing timing =
      run.run({run.work(1, SpanKind::Upload, 30), op::RecordEvent{EventId(0), StreamId(1)},
               run.work(2, SpanKind::Upload, 20), run.work(2, SpanKind::Download, 30),  // 20 to 50
               run.work(0, SpanKind::Kernel, 10), op::StreamWait{StreamId(0), EventId(0)},
               run.work(0, SpanKind::Kernel, 10, 0, 1)},  // 31 to 41
              &timeline);
  CHECK(timing.total == Nanoseconds(50));
  CHECK(timing.split.compute == Nanoseconds(20));
  CHECK(timing.split.exposed_upload == Nanoseconds(20));
  CHECK(timing.split.copy_back == Nanoseconds(10));
  CHECK(timing.copy_time == Nanoseconds(50));
  CHECK(timing.hidden_copy_time == Nanoseconds(20));
  CHECK(timeline.copies[0].end == Nanoseconds(30));
  CHECK(timeline.copies[0].feeds == timeline.kernels[1].call);
  CHECK(timeline.kernels[1].start == Nanoseconds(31));
  CHECK_FALSE(timeline.copies[1].feeds.valid());
  CHECK_FALSE(timeline.copies[2].feeds.valid());
}

TEST_CASE("host threads issue in time order and wait for each other's signals") {
  HandRecording run;
  run.program.signal_count = 2;
  run.program.threads = {{{run.delay(5), run.work(0, SpanKind::Kernel, 10), op::HostWaitSignal{SignalId(0)},
                           run.delay(3), op::Signal{SignalId(1)}, run.delay(40)}}};
  Timeline timeline;
  const Timing timing =
      run.run({run.delay(7), run.work(0, SpanKind::Kernel, 2), op::HostWaitStream{StreamId(0)},
               op::Signal{SignalId(0)}, op::HostWaitSignal{SignalId(1)}, run.work(1, SpanKind::Kernel, 1)},
              &timeline);
  CHECK(recorded_starts(timeline) == std::vector<std::int64_t>{5, 15, 20});
  CHECK(timing.total == Nanoseconds(60));
}

TEST_CASE("threads that wait for each other are an error, not a hang") {
  HandRecording run;
  run.program.signal_count = 2;
  run.program.threads = {{{op::HostWaitSignal{SignalId(0)}, op::Signal{SignalId(1)}}}};
  const bool main_waits = GENERATE(false, true);
  CHECK_THROWS_AS(run.run({main_waits ? op::HostWaitSignal{SignalId(1)} : run.delay(1)}), InputError);
}

TEST_CASE("one thread's copy overtakes another's, and each thread wakes when its own has ended") {
  HandRecording run;
  run.program.signal_count = 1;
  run.program.threads = {{{run.delay(4), run.upload(2, 12),                                    // 4 to 16
                           op::HostWaitStream{StreamId(2)}, run.work(2, SpanKind::Kernel, 1),  // 16 to 17
                           op::HostWaitSignal{SignalId(0)}, run.delay(9)}}};                   // 21 to 30
  Timeline timeline;
  const Timing timing =
      run.run({run.work(0, SpanKind::Kernel, 10), op::RecordEvent{EventId(0), StreamId(0)},
               op::StreamWait{StreamId(1), EventId(0)}, run.upload(1, 5),  // ready at 10; 16 to 21
               op::HostWaitStream{StreamId(1)}, op::Signal{SignalId(0)}},
              &timeline);
  CHECK_FALSE(run.stayed_direct);
  CHECK(recorded_starts(timeline) == std::vector<std::int64_t>{0, 16, 4, 16});
  CHECK(timing.total == Nanoseconds(30));
  CHECK(timing.split == TimeSplit{.compute = Nanoseconds(10 + 1),
                                  .exposed_upload = Nanoseconds(6 + 4),
                                  .host_overhead = Nanoseconds(9)});
  CHECK(timing.copy_time == Nanoseconds(12 + 5));
}

TEST_CASE("timed work and copies keep the order of the stream that they share") {
  HandRecording run;
  Timeline timeline;
  run.run({run.upload(1, 10), run.work(1, SpanKind::Kernel, 5, 0, 2),   // 12 to 17
           run.upload(1, 3), run.work(1, SpanKind::Kernel, 5, 0, -9)},  // 17 to 20, and 20 to 25
          &timeline);
  CHECK(recorded_starts(timeline) == std::vector<std::int64_t>{0, 12, 17, 20});
}

TEST_CASE("threads take turns to make their calls") {
  HandRecording run;
  run.machine.copy_call_cost.value = 10e-9;
  run.program.threads = {{{run.upload(2, 2), run.upload(2, 2)}}};
  Timeline timeline;
  const Timing timing = run.run({run.upload(1, 1), run.upload(1, 1)}, &timeline);
  CHECK(recorded_starts(timeline) == std::vector<std::int64_t>{10, 20, 30, 40});
  CHECK(timing.total == Nanoseconds(40 + 2));
}

TEST_CASE("threads pin side by side, which counts once and only while the device is idle") {
  HandRecording run;
  run.program.threads = {{{run.delay(10), run.allocate(Place::Pinned, 30)}},  // 10 to 40
                         {{run.delay(15), run.work(0, SpanKind::Kernel, 8)}}};
  const Timing timing = run.run({run.allocate(Place::Pinned, 20)});
  CHECK(timing.total == Nanoseconds(40));
  CHECK(timing.split == TimeSplit{.compute = Nanoseconds(8), .pinning = Nanoseconds(40 - 8)});
}

TEST_CASE("what a thread allocates after the main one has ended counts towards the peak") {
  HandRecording run;
  run.program.signal_count = 1;
  run.program.threads = {{{run.delay(10), run.allocate(Place::Device, 70), op::Signal{SignalId(0)}}},
                         {{op::HostWaitSignal{SignalId(0)}}}};
  const bool fits = GENERATE(true, false);
  run.machine.device_memory = Bytes(fits ? 100 : 99);
  const Timing timing = run.run({run.allocate(Place::Device, 30)});
  CHECK(timing.peak_device == Bytes(100));
  CHECK(timing.fits_device == fits);
}
