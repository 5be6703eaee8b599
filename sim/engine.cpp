#include "offsim/sim/engine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/progress.hpp"
#include "offsim/sim/cycle_finder.hpp"
#include "offsim/sim/event_device.hpp"
#include "offsim/sim/interpreter.hpp"

namespace offsim {
namespace {

bool has_threads(const Program& program) { return !program.threads.empty() || program.signal_count > 0; }
bool has_recorded_work(const Program& program) { return !program.timed.empty() || has_threads(program); }

// Takes a Program through its set-up and stages, and keeps the accounts.
template <class Device>
class EngineRun {
  static constexpr bool kDirect = Interpreter<Device>::kDirect;

 public:
  EngineRun(const Workload& workload, const Program& program, const Machine& machine, ShortCuts short_cuts)
      : workload_(workload),
        program_(program),
        machine_(machine),
        short_cuts_(short_cuts),
        interpreter_(workload, program, machine),
        device_(interpreter_.device()),
        tracer_(interpreter_.tracer()) {}

  // Stops early once the device runs out of memory. Gives nothing where a short cut proves inexact.
  std::optional<Timing> run(Timeline* timeline) {
    if (run_setup() && run_stages(timeline)) close_accounts();
    if (!is_exact()) return std::nullopt;
    if (interpreter_.out_of_memory())
      timing_.out_of_memory = {stage_, interpreter_.device_memory().missing()};
    return std::move(timing_);
  }

  [[nodiscard]] const Device& device() const { return device_; }

 private:
  [[nodiscard]] bool is_exact() const {
    if constexpr (kDirect) return !device_.overtaken() && !device_.settled_too_soon();
    return true;
  }

  bool run_setup() {
    if (!run_body(program_.setup)) return false;
    device_.drain();
    timing_.setup = device_.now();
    timing_.setup_peak_device = timing_.peak_device = interpreter_.device_memory().take_peak_held();
    timing_.setup_peak_host = timing_.peak_host = interpreter_.host_memory().take_peak_held();
    timing_.setup_peak_pinned = timing_.peak_pinned = interpreter_.host_memory().take_peak_pinned();
    timing_.peak_allocated = interpreter_.device_memory().take_peak_allocated();
    interpreter_.host_memory().end_setup();
    device_.restart();
    return true;
  }

  bool run_stages(Timeline* timeline) {
    if (timeline) tracer_.start(*timeline, machine_, device_.now());
    interpreter_.sample_memory();
    interpreter_.threads().start(device_.now());
    for (std::size_t stage = 0; stage < program_.stages.size(); ++stage) {
      stage_ = stage;
      if (!run_stage(program_.stages[stage], workload_.stages[stage])) return false;
      note_stage_peaks();
    }
    run_other_threads();
    device_.drain();
    if (timeline) tracer_.finish();
    return !interpreter_.out_of_memory();
  }

  bool run_stage(const std::vector<Repeat>& repeats, const Stage& stage) {
    const bool may_skip = short_cuts_.skip_steady && !tracer_.active() && !has_recorded_work(program_);
    CycleFinder cycles(repeats);
    for (std::size_t done = 0; done < cycles.bodies().size();) {
      check_interrupt();
      const Body& body = program_.bodies[cycles.bodies()[done++]];
      if (tracer_.active())
        tracer_.open(SpanKind::Pass, fmt::format("{} pass {}", stage.name, done), device_.now());
      if (!run_body(body)) return false;
      if (tracer_.active()) tracer_.close(device_.now());
      device_.end_pass();
      if (may_skip && cycles.wants_checkpoint(done, body.ops.size()))
        done += skip_steady_passes(cycles, done);
    }
    return true;
  }

  // Returns how many. They reach no new peak of memory, since they repeat passes of the same stage.
  std::size_t skip_steady_passes(CycleFinder& cycles, std::size_t done) {
    const RunProgress progress = device_.progress(short_cuts_.host_may_lead);
    StateWalk description = StateWalk::describing(progress.floor);
    interpreter_.walk(description);
    const std::optional<Cycle> cycle = cycles.add(done, progress, description.take_description());
    if (!cycle) return 0;
    StateWalk shift =
        StateWalk::shifting(cycle->from.floor, (cycle->to.floor - cycle->from.floor) * cycle->turns);
    interpreter_.walk(shift);
    device_.skip(*cycle);
    if (short_cuts_.skipped_passes) *short_cuts_.skipped_passes += cycle->skipped_passes();
    return cycle->skipped_passes();
  }

  bool run_body(const Body& body) {
    if (has_threads(program_)) {
      for (const Op& op : body.ops) {
        interpreter_.threads().queue({Threads::kMain, device_.now()}, op);
        run_other_threads();
        interpreter_.run(body, &op, &op + 1);
        if (interpreter_.out_of_memory()) break;
      }
    } else {
      interpreter_.run(body, body.ops.data(), body.ops.data() + body.ops.size());
    }
    return !interpreter_.out_of_memory() && is_exact();
  }

  // Until it is the main thread's turn, or all have ended.
  void run_other_threads() {
    if constexpr (kDirect) {
      Threads& threads = interpreter_.threads();
      const Nanoseconds latest = device_.now();
      while (const auto turn = threads.next_turn()) {
        device_.set_clock(turn->clock);
        tracer_.switch_to(turn->thread);
        if (turn->thread == Threads::kMain) return;
        const Op* op = threads.next_op(turn->thread);
        interpreter_.run(program_.threads[turn->thread - 1], op, op + 1);
        threads.step(turn->thread);
        if (const Op* next = threads.next_op(turn->thread))
          threads.queue({turn->thread, device_.now()}, *next);
        others_end_ = std::max(others_end_, device_.now());
      }
      device_.set_clock(std::max(latest, others_end_));
    }
  }

  void note_stage_peaks() {
    const auto note = [](std::vector<Bytes>& stages, Bytes& run, Bytes peak) {
      run = std::max(run, stages.emplace_back(peak));
    };
    note(timing_.stage_peak_device, timing_.peak_device, interpreter_.device_memory().take_peak_held());
    note(timing_.stage_peak_allocated, timing_.peak_allocated,
         interpreter_.device_memory().take_peak_allocated());
    note(timing_.stage_peak_host, timing_.peak_host, interpreter_.host_memory().take_peak_held());
    note(timing_.stage_peak_pinned, timing_.peak_pinned, interpreter_.host_memory().take_peak_pinned());
  }

  void close_accounts() {
    DeviceAccounts accounts = device_.close_accounts();
    timing_.total = device_.now() - timing_.setup;
    TimeSplit& split = timing_.split = accounts.split;
    split.host_overhead =
        timing_.total - split.compute - split.exposed_upload - split.copy_back - split.pinning - split.disk;
    timing_.copy_time = accounts.copy_time;
    timing_.hidden_copy_time = accounts.hidden_copy_time;
    timing_.first_device_start = accounts.first_start;
    timing_.last_device_end = accounts.last_end;
    timing_.peak_deferred = interpreter_.device_memory().peak_deferred();
    timing_.end_allocated = interpreter_.device_memory().allocated();
    timing_.passes = std::move(accounts.pass_ends);
    if (!timing_.passes.empty()) timing_.passes.back() = timing_.total;
    Nanoseconds start;
    for (Nanoseconds& pass : timing_.passes) pass -= std::exchange(start, pass);
  }

  const Workload& workload_;
  const Program& program_;
  const Machine& machine_;
  ShortCuts short_cuts_;
  Interpreter<Device> interpreter_;
  Device& device_;
  Tracer& tracer_;
  Nanoseconds others_end_;
  std::optional<std::size_t> stage_;  // none: the set-up
  Timing timing_;
};

// Gives up short cuts until the result is exact.
Timing run_exactly(const Workload& workload, const Program& program, const Machine& machine,
                   ShortCuts short_cuts, Timeline* timeline) {
  if (short_cuts.skipped_passes) *short_cuts.skipped_passes = 0;
  // Recorded work takes no engine, so nothing in it can be overtaken.
  if (!short_cuts.direct_device && !has_recorded_work(program)) {
    return EngineRun<EventDevice>(workload, program, machine, short_cuts).run(timeline).value();
  }
  EngineRun<DirectDevice> direct(workload, program, machine, short_cuts);
  if (auto timing = direct.run(timeline)) return std::move(*timing);
  if (has_recorded_work(program))
    throw std::logic_error("a recorded program has copies that compete for an engine");
  (short_cuts.host_may_lead && !direct.device().overtaken() ? short_cuts.host_may_lead
                                                            : short_cuts.direct_device) = false;
  return run_exactly(workload, program, machine, short_cuts, timeline);
}

bool fits_device(const Timing& timing, const Machine& machine) {
  return !machine.device_memory || timing.peak_device <= *machine.device_memory;
}

}  // namespace

void check_timeline_size(const Program& program) {
  const double operations = count_run_operations(program);
  if (operations <= kMostTimelineOperations) return;
  throw InputError(
      fmt::format("the run has {:.0f} operations, above the limit of {:.0f} for a timeline or a replay, "
                  "which must fit in "
                  "memory; give fewer --steps or --calls",
                  operations, kMostTimelineOperations));
}

Timing run_engine(const Workload& workload, const Program& program, const Machine& machine,
                  ShortCuts short_cuts, Timeline* timeline) {
  if (timeline != nullptr) check_timeline_size(program);
  Timing timing = run_exactly(workload, program, machine, short_cuts, timeline);
  if (const std::optional<OutOfMemory> failure = timing.out_of_memory) {
    Machine unlimited = machine;
    unlimited.device_memory.reset();
    timing = run_exactly(workload, program, unlimited, short_cuts, timeline);
    timing.out_of_memory = failure;
  }
  timing.fits_device = fits_device(timing, machine);
  return timing;
}

Timing run_engine(const Workload& workload, const Program& program, const Machine& machine,
                  Timeline* timeline) {
  return run_engine(workload, program, machine, ShortCuts(), timeline);
}

std::optional<Timing> run_engine_within(const Workload& workload, const Program& program,
                                        const Machine& machine) {
  Timing timing = run_exactly(workload, program, machine, {}, nullptr);
  if (timing.out_of_memory || !fits_device(timing, machine)) return std::nullopt;
  return timing;
}

}  // namespace offsim
