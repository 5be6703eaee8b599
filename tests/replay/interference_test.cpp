#include "offsim/replay/host/interference.hpp"

#include "fixtures.hpp"
#include "lagging_backend.hpp"
#include "offsim/replay/replay.hpp"
#include "offsim/replay/timed_runs.hpp"
#include "offsim/schedules/schedule.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

// Each pair is a run's time and its interference. The script must hold exactly the runs that are made.
TimedRuns scripted_runs(int wanted, const std::vector<std::pair<int, int>>& script) {
  std::size_t made = 0;
  TimedRuns runs = time_undisturbed(wanted, [&] {
    const auto [total, interference] = script.at(made++);
    return RunResult{.total = Nanoseconds(total), .interference = Nanoseconds(interference)};
  });
  CHECK(made == script.size());
  return runs;
}

std::vector<std::int64_t> totals_of(const TimedRuns& runs) {
  std::vector<std::int64_t> totals;
  for (const RunResult& run : runs.kept) totals.push_back(run.total.count());
  return totals;
}

host::Time at_ns(int time) { return host::Time(std::chrono::nanoseconds(time)); }

class BusyBackend final : public LaggingBackend {
 public:
  BusyBackend() : LaggingBackend(Lagging::CopyStreams) {}
  std::optional<Nanoseconds> take_interference() override { return from_seconds(1e6); }
};

}  // namespace

TEST_CASE("quiet runs are kept however slow, and disturbed ones are made again however fast") {
  const TimedRuns runs = scripted_runs(3, {{900, 9}, {50, 10}, {100, 5}, {170, 70}, {101, 0}});
  CHECK(totals_of(runs) == std::vector<std::int64_t>{100, 101, 900});
  CHECK(runs.discarded == 2);
  CHECK(runs.interference == 0.05);
  CHECK_FALSE(runs.is_disturbed());
}

TEST_CASE("when repeating does not help, the least disturbed runs are kept and called disturbed") {
  const TimedRuns runs = scripted_runs(2, {{170, 70}, {100, 1}, {127, 27}, {125, 25}, {150, 50}, {160, 60}});
  CHECK(totals_of(runs) == std::vector<std::int64_t>{100, 125});
  CHECK(runs.interference == 0.2);
  CHECK(runs.is_disturbed());
}

TEST_CASE("interference adds slow kernels, late kernels and late waits, and starts anew when taken") {
  host::InterferenceMeter meter;
  meter.note_kernel(at_ns(0), at_ns(7), at_ns(137), Nanoseconds(100));
  meter.note_wait(at_ns(0), at_ns(137), at_ns(547), Nanoseconds(10));
  meter.note_wait(at_ns(600), at_ns(137), at_ns(601), Nanoseconds(10));  // the work had long ended
  CHECK(meter.take() == Nanoseconds(7 + 30 + 400));
  CHECK(meter.take() == Nanoseconds(0));
}

TEST_CASE("kernels that beat their calibration show that it was disturbed") {
  host::InterferenceMeter meter;
  meter.note_kernel(at_ns(0), at_ns(0), at_ns(60), Nanoseconds(100));
  CHECK(meter.take() == Nanoseconds(40));
}

TEST_CASE(
    "a replay is inconclusive on a back end that is always disturbed, and not on one that cannot tell") {
  const Workload workload = equal_blocks(2, "1kB", 0);
  const Program program = lower(workload, "prefetch");
  BusyBackend busy;
  const Replay disturbed = Replayer(busy, workload, preset("ideal")).replay(program, {.repeats = 2});
  CHECK(disturbed.inconclusive);
  CHECK(disturbed.details_disturbed);
  CHECK(disturbed.samples.size() == 2);
  CHECK(disturbed.discarded_runs == 3);

  LaggingBackend silent(Lagging::CopyStreams);
  const Replay unknown = Replayer(silent, workload, preset("ideal")).replay(program, {.repeats = 2});
  CHECK_FALSE(unknown.inconclusive);
  CHECK_FALSE(unknown.interference.has_value());
  CHECK(unknown.discarded_runs == 0);
}

}  // namespace offsim
