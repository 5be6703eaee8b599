// Plans whose reader thread stages weights, against times worked out by hand.
#include <algorithm>

#include "by_hand.hpp"
#include "offsim/core/spans.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/sim/engine/engine.hpp"
#include "support/catch.hpp"

namespace offsim::by_hand {
namespace {

// The device's buffer holds three blocks of 10 MB.
std::string plan_reading(const std::string& home, int ring_mb) {
  return fmt::format(
      R"({{"format": "offsim-plan", "version": 1, "resident": "embed", "{}": "blocks", "buffer": "30MB", "read_ahead": "{}MB"}})",
      home, ring_mb);
}

// A block of 10 MB takes 20 ms from the disk, 5 ms within RAM, and 10 ms over the link.
Machine machine_with_slow_disk(int ram_mb) {
  Machine machine = ideal();
  machine.disk_read_rate = given(5e8);
  machine.host_copy_rate = given(2e9);
  machine.page_cache = PageCache::Cold;
  machine.ram = kMB * ram_mb;
  return machine;
}

}  // namespace

TEST_CASE("with room for two groups the disk never rests, and reading takes no RAM but the ring") {
  const Prediction run = predict(blocks(6, 10, 15, 4), plan_reading("disk", 20), machine_with_slow_disk(20));
  CHECK(run.hazards.empty());
  CHECK(run.timing.total == kMs * (24 * 20 + 10 + 15));
  CHECK(run.timing.peak_pinned == kMB * 20);
  CHECK(run.timing.peak_host == kMB * 20);
  CHECK(run.counts.disk_read_bytes == kMB * 240);
  // The first read has nothing beside it. After each kernel come 5 ms of the next upload.
  CHECK(run.timing.split.disk == kMs * 20);
  CHECK(run.timing.split.exposed_upload == kMs * (10 + 23 * 5));
}

TEST_CASE("with room for one group, each read waits for the upload before it") {
  const int ring_mb = GENERATE(10, 19);
  CHECK(
      predict(blocks(6, 10, 15, 4), plan_reading("disk", ring_mb), machine_with_slow_disk(20)).timing.total ==
      kMs * (24 * (20 + 10) + 15));
}

TEST_CASE("only a page cache that holds the whole cycle spares the reader the disk") {
  const auto total = [](int ram_mb) {
    return predict(blocks(6, 10, 1, 4), plan_reading("disk", 20), machine_with_slow_disk(ram_mb))
        .timing.total;
  };
  CHECK(total(20 + 59) == kMs * (24 * 20 + 10 + 1));
  CHECK(total(20 + 60) == kMs * (6 * 20 + 19 * 10 + 1));  // then the link sets the pace
}

TEST_CASE("a host that is slow to launch loses no time to the reader, as it does when it stages") {
  const Workload workload = blocks(6, 10, 1, 8);
  Machine machine = machine_with_slow_disk(1000);
  machine.launch_cost = given(0.012);
  const auto steady_pass = [&](int ring_mb) {
    return predict(workload, plan_reading("pageable", ring_mb), machine).timing.passes[4];
  };
  CHECK(steady_pass(20) == kMs * 7 * 12);
  CHECK(steady_pass(0) == kMs * (7 * 12 + 6 * 5));
}

TEST_CASE("the reader has a track of its own, and is named as the cause of a stall") {
  const Workload workload = blocks(3, 10, 15, 1);
  Timeline timeline;
  run_engine(workload, lower(workload, plan_reading("disk", 20)), machine_with_slow_disk(20), &timeline);
  const Table<TrackId, Track> tracks = tracks_of(timeline);
  const std::vector<Span> spans = spans_of(timeline);
  std::vector<Nanoseconds> ends;
  for (const Span& span : spans) {
    if (tracks[span.track].name == "reader" && span.kind == SpanKind::Disk) ends.push_back(span.end);
  }
  CHECK(ends == std::vector{kMs * 20, kMs * 40, kMs * 60});
  CHECK(std::ranges::find(spans, SpanKind::Stall, &Span::kind)->name == "disk: read file");
}

TEST_CASE("a long run with a reader simulates only its first passes") {
  constexpr int kSteps = 100'000;
  const Workload workload = blocks(6, 10, 15, kSteps);
  std::size_t skipped = 0;
  CHECK(run_engine(workload, lower(workload, plan_reading("disk", 25)), machine_with_slow_disk(25),
                   {.skipped_passes = &skipped})
            .total == kMs * (6 * kSteps * 20 + 10 + 15));
  CHECK(skipped > kSteps - 50);
}

TEST_CASE("reads for blocks that a step cache then skips are dropped safely") {
  Workload workload = blocks(6, 10, 1, 12);
  add_step_cache(workload, {.front = 1, .back = 1, .hit_rate = 0.5}, GENERATE(1U, 2U));
  Plan plan = parse_plan(workload, plan_reading("disk", GENERATE(10, 35, 200)), "plan.json");
  ComponentPlan& own = plan.components.front();
  own.groups[own.groups.size() / 2].keep = GENERATE(Keep::Use, Keep::Stage);
  const Program program = lower_plan(workload, plan);
  CHECK(find_hazards(workload, program).empty());
  plan.read_ahead = {};
  CHECK(count_all_passes(program).h2d_bytes == count_all_passes(lower_plan(workload, plan)).h2d_bytes);
}

TEST_CASE("a tensor that is larger than the ring goes straight from its file, and takes no RAM beside it") {
  const Prediction run = predict(blocks(6, 10, 1, 2), plan_reading("disk", 9), machine_with_slow_disk(10));
  CHECK(run.hazards.empty());
  CHECK(run.timing.peak_host == kMB * 10);
  CHECK(run.timing.total >= kMs * 12 * (20 + 10));
}

TEST_CASE("the checker finds any wait that is left out between the reader and the uploads") {
  const Workload workload = blocks(4, 10, 1, 3);
  Program program = lower(workload, plan_reading("pageable", 20));
  const auto drop_waits = [&](const auto& is_dropped) {
    for (Body& body : program.bodies) {
      std::erase_if(body.ops, [&](const Op& each) {
        const auto* wait = std::get_if<op::StreamWait>(&each);
        return wait != nullptr && is_dropped(wait->stream);
      });
    }
    const std::vector<Hazard> hazards = find_hazards(workload, program);
    REQUIRE(!hazards.empty());
    return hazards.front().message;
  };
  SECTION("for room in the ring") {
    CHECK_THAT(drop_waits([&](StreamId stream) { return stream == program.reader_stream; }),
               Says("a copy on the reader stream may overwrite blocks.0"));
  }
  SECTION("for the read") {
    CHECK_THAT(drop_waits([&](StreamId stream) { return program.streams[stream] == "copy"; }),
               Says("the copy stream reads blocks.0") && Says("wait for the reader stream"));
  }
}

}  // namespace offsim::by_hand
