// The engine's short cuts against the event engine running every pass.
#include <algorithm>
#include <array>
#include <tuple>

#include "by_hand.hpp"
#include "offsim/core/spans.hpp"
#include "offsim/sim/engine/engine.hpp"
#include "random_program.hpp"
#include "support/catch.hpp"
#include "support/random_workload.hpp"

namespace offsim::by_hand {
namespace {

constexpr ShortCuts kNoShortCuts{.direct_device = false, .skip_steady = false};

// Returns whether the engine skipped any pass.
bool check_short_cuts(const Workload& workload, const Program& program, const Machine& machine) {
  const Timing plain = run_engine(workload, program, machine, kNoShortCuts);
  std::size_t skipped = 0;
  CHECK(run_engine(workload, program, machine, {.skip_steady = false}) == plain);
  CHECK(run_engine(workload, program, machine, {.direct_device = false}) == plain);
  CHECK(run_engine(workload, program, machine, {.skipped_passes = &skipped}) == plain);
  return skipped > 0;
}

auto span_tuples(const Timeline& timeline) {
  std::vector<std::tuple<TrackId, SpanKind, std::string, Nanoseconds, Nanoseconds>> spans;
  for (const Span& span : spans_of(timeline))
    spans.emplace_back(span.track, span.kind, span.name, span.start, span.end);
  return spans;
}

// Looks at each nanosecond of the timeline.
TimeSplit split_by_counting(const Timeline& timeline, Nanoseconds total) {
  constexpr std::array kKinds{SpanKind::Kernel,   SpanKind::CpuKernel, SpanKind::Upload,
                              SpanKind::Download, SpanKind::Pin,       SpanKind::Disk};
  std::vector<std::size_t> causes(total.count(), kKinds.size());
  for (const Span& span : spans_of(timeline)) {
    const std::size_t cause = std::ranges::find(kKinds, span.kind) - kKinds.begin();
    for (std::int64_t time = span.start.count(); time < span.end.count(); ++time)
      causes.at(time) = std::min(causes.at(time), cause);
  }
  const auto time_of = [&](std::size_t cause) { return Nanoseconds(std::ranges::count(causes, cause)); };
  return {time_of(0), time_of(1), time_of(2), time_of(3), time_of(4), time_of(5), time_of(6)};
}

bool engines_run_one_copy_at_a_time(const Timeline& timeline) {
  std::vector<Span> spans = spans_of(timeline);
  std::erase_if(spans,
                [&](const Span& span) { return timeline.track_order[span.track].kind != TrackKind::Engine; });
  std::ranges::sort(spans, {}, [](const Span& span) { return std::tuple(span.track, span.start, span.end); });
  return std::ranges::adjacent_find(spans, [](const Span& first, const Span& next) {
           return first.track == next.track && next.start < first.end;
         }) == spans.end();
}

}  // namespace

TEST_CASE("no short cut changes any result of a random program by a nanosecond or a byte") {
  constexpr std::uint32_t kPrograms = 3000;
  const bool with_cpu = GENERATE(false, true);
  std::uint32_t with_skips = 0;
  for (std::uint32_t seed = 0; seed < kPrograms; ++seed) {
    INFO("seed " << seed);
    const RandomProgram random(seed, RandomProgram::Shape::Repeating, with_cpu);
    with_skips += check_short_cuts(random.workload, random.program, random.machine);
  }
  CHECK(with_skips > kPrograms / 2);
}

TEST_CASE("both devices give one timeline for a random program with threads, signals and timed work") {
  constexpr std::uint32_t kPrograms = 3000;
  const bool with_cpu = GENERATE(false, true);
  std::uint32_t direct = 0;
  for (std::uint32_t seed = 0; seed < kPrograms; ++seed) {
    INFO("seed " << seed);
    const RandomProgram random(seed, RandomProgram::Shape::Threaded, with_cpu);
    Timeline by_events;
    const Timing timing =
        run_engine(random.workload, random.program, random.machine, kNoShortCuts, &by_events);
    CHECK(timing.split == split_by_counting(by_events, timing.total));
    CHECK(engines_run_one_copy_at_a_time(by_events));

    Timeline timeline;
    bool stayed_direct = false;
    CHECK(run_engine(random.workload, random.program, random.machine, {.stayed_direct = &stayed_direct},
                     &timeline) == timing);
    CHECK((span_tuples(timeline) == span_tuples(by_events)));
    direct += stayed_direct;
  }
  // In the others, work overtakes earlier work that it competes with.
  CHECK(direct > kPrograms / (with_cpu ? 10 : 2));
  CHECK(kPrograms - direct > kPrograms / 20);
}

TEST_CASE("no short cut changes any result of a random program with a reader") {
  constexpr std::uint32_t kPrograms = 600;
  std::uint32_t with_skips = 0;
  for (std::uint32_t seed = 0; seed < kPrograms; ++seed) {
    INFO("seed " << seed);
    RandomProgram random(seed, RandomProgram::Shape::Repeating, seed % 4 == 0);
    random.add_reader();
    with_skips += check_short_cuts(random.workload, random.program, random.machine);
    if (seed % 5 != 0) continue;
    Timeline timeline;
    const Timing timing = run_engine(random.workload, random.program, random.machine, &timeline);
    CHECK(timing.split == split_by_counting(timeline, timing.total));
  }
  CHECK(with_skips > kPrograms / 3);
}

TEST_CASE("no short cut changes any result of a policy on a random workload") {
  const std::uint32_t seed = GENERATE(range(0U, 12U));
  Workload workload = random_workload(seed);
  set_steps(workload, 40);
  Machine machine = preset(seed % 2 == 0 ? "ideal" : "t4");
  if (seed % 4 == 1) machine.launch_queue = 30;
  for (const std::string& schedule :
       {std::string("accelerate-sequential"), kStreamed + ",record_stream=true",
        kStreamed + ",low_cpu_mem_usage=true", std::string("prefetch:wrap=true"),
        std::string("prefetch:group=3,depth=2,streams=2")}) {
    INFO("seed " << seed << ", " << schedule);
    check_short_cuts(workload, lower(workload, schedule), machine);
  }
}

TEST_CASE("a long run simulates only its first passes, whether or not the host waits for the device") {
  constexpr int kSteps = 100'000;
  const Workload workload = blocks(6, 3, 10, kSteps);
  const auto [schedule, total_ms] =
      GENERATE(table<std::string, std::int64_t>({{"resident", 60 * kSteps},
                                                 {"prefetch:wrap=true", 3 + 60 * kSteps},
                                                 {"accelerate-sequential", 78 * kSteps}}));
  Machine machine = ideal();
  machine.launch_queue = GENERATE(0, 100);
  std::size_t skipped = 0;
  CHECK(run_engine(workload, lower(workload, schedule), machine, {.skipped_passes = &skipped}).total ==
        kMs * total_ms);
  CHECK(skipped > kSteps - 50);
}

}  // namespace offsim::by_hand
