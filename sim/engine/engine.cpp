#include "offsim/sim/engine/engine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <type_traits>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/progress.hpp"
#include "offsim/sim/engine/cycle_finder.hpp"
#include "offsim/sim/engine/direct_device.hpp"
#include "offsim/sim/engine/event_device.hpp"
#include "offsim/sim/engine/interpreter.hpp"

namespace offsim {
namespace {

// Takes a Program through its set-up and stages, and keeps the accounts.
template <class Device>
class EngineRun {
 public:
  EngineRun(const Workload& workload, const Program& program, const Machine& machine, ShortCuts short_cuts)
      : workload_(workload),
        program_(program),
        native_(program.native ? std::optional(as_native(machine, program.in_pytorch)) : std::nullopt),
        machine_(native_ ? *native_ : machine),
        short_cuts_(short_cuts),
        interpreter_(workload, program, machine_),
        device_(interpreter_.device()),
        threads_(interpreter_.threads()),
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
    if constexpr (std::is_same_v<Device, DirectDevice>)
      return !device_.overtaken() && !device_.settled_too_soon();
    return true;
  }

  bool run_setup() {
    interpreter_.load_through_device();
    if (!run_body(program_.setup)) return false;
    device_.drain();
    timing_.setup = device_.now();
    timing_.setup_peak_device = timing_.peak_device = interpreter_.device_memory().take_peak_held();
    timing_.setup_peak_host = timing_.peak_host = interpreter_.host_memory().take_peak_held();
    timing_.setup_peak_pinned = timing_.peak_pinned = interpreter_.host_memory().take_peak_pinned();
    timing_.peak_allocated = interpreter_.device_memory().take_peak_allocated();
    interpreter_.host_memory().end_setup();
    device_.accounts().restart(device_.now());
    return true;
  }

  bool run_stages(Timeline* timeline) {
    if (timeline) tracer_.start(*timeline, machine_, device_.now());
    interpreter_.sample_memory();
    threads_.start(device_.now());
    for (std::size_t stage = 0; stage < program_.stages.size(); ++stage) {
      stage_ = stage;
      if (!run_stage(program_.stages[stage], workload_.stages[stage])) return false;
      if (stage + 1 == program_.stages.size()) run_other_threads();
      note_stage_peaks();
    }
    device_.drain();
    if (timeline) tracer_.finish();
    return !interpreter_.out_of_memory();
  }

  bool run_stage(const std::vector<Repeat>& repeats, const Stage& stage) {
    const bool may_skip =
        short_cuts_.skip_steady && !tracer_.active() && !threads_.in_use() && program_.timed.empty();
    CycleFinder cycles(repeats);
    for (std::size_t done = 0; done < cycles.bodies().size();) {
      check_interrupt();
      const Body& body = program_.bodies[cycles.bodies()[done++]];
      if (tracer_.active())
        tracer_.open(SpanKind::Pass, fmt::format("{} pass {}", stage.name, done), device_.now());
      if (!run_body(body)) return false;
      if (tracer_.active()) tracer_.close(device_.now());
      device_.end_pass();
      device_.accounts().settle(device_.now());
      if (may_skip && cycles.wants_checkpoint(done, body.ops.size()))
        done += skip_steady_passes(cycles, done);
    }
    return true;
  }

  // Returns how many. They reach no new peak of memory, since they repeat passes of the same stage.
  std::size_t skip_steady_passes(CycleFinder& cycles, std::size_t done) {
    const RunProgress progress = device_.progress(short_cuts_.host_may_lead);
    StateWalk description = StateWalk::describing(progress.floor, cycles.last_state_length());
    interpreter_.walk(description);
    const std::optional<Cycle> cycle = cycles.add(done, progress, description.take_description());
    if (!cycle) return 0;
    StateWalk shift =
        StateWalk::shifting(cycle->from.floor, (cycle->to.floor - cycle->from.floor) * cycle->turns);
    interpreter_.walk(shift);
    device_.skip((cycle->to.host - cycle->from.host) * cycle->turns);
    device_.accounts().skip(*cycle);
    if (short_cuts_.skipped_passes) *short_cuts_.skipped_passes += cycle->skipped_passes();
    return cycle->skipped_passes();
  }

  bool run_body(const Body& body) {
    if (threads_.in_use()) {
      for (const Op& op : body.ops) {
        take_turn(body, op);
        run_other_threads();
        if (interpreter_.out_of_memory()) break;
      }
    } else {
      interpreter_.run(body, body.ops.data(), body.ops.data() + body.ops.size());
    }
    return !interpreter_.out_of_memory() && is_exact();
  }

  void take_turn(const Body& body, const Op& op) {
    interpreter_.run(body, &op, &op + 1);
    threads_.yield(device_.now());
  }

  // Until it is the main thread's turn, or all have ended.
  void run_other_threads() {
    while (!interpreter_.out_of_memory()) {
      const std::optional<std::size_t> thread = threads_.next_turn(device_);
      if (!thread) return;
      tracer_.switch_to(*thread);
      interpreter_.host().resume();
      if (*thread == Threads::kMain) return;
      const Body& body = program_.threads[*thread - 1];
      std::size_t& position = threads_.current().position;
      if (position < body.ops.size()) take_turn(body, body.ops[position++]);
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
    device_.accounts().close(device_.now(), timing_);
    timing_.peak_deferred = interpreter_.device_memory().peak_deferred();
    timing_.peak_mapped = interpreter_.host_memory().peak_mapped();
    timing_.peak_resident = interpreter_.host_memory().peak_resident();
    timing_.mapped_reads = interpreter_.host_memory().mapped_reads();
    timing_.end_allocated = interpreter_.device_memory().allocated();
  }

  const Workload& workload_;
  const Program& program_;
  std::optional<Machine> native_;
  const Machine& machine_;
  ShortCuts short_cuts_;
  Interpreter<Device> interpreter_;
  Device& device_;
  Threads& threads_;
  Tracer& tracer_;
  std::optional<std::size_t> stage_;  // none: the set-up
  Timing timing_;
};

// Gives up short cuts until the result is exact.
Timing run_exactly(const Workload& workload, const Program& program, const Machine& machine,
                   ShortCuts short_cuts, Timeline* timeline) {
  if (short_cuts.skipped_passes) *short_cuts.skipped_passes = 0;
  if (short_cuts.stayed_direct) *short_cuts.stayed_direct = short_cuts.direct_device;
  if (!short_cuts.direct_device)
    return EngineRun<EventDevice>(workload, program, machine, short_cuts).run(timeline).value();
  EngineRun<DirectDevice> direct(workload, program, machine, short_cuts);
  if (auto timing = direct.run(timeline)) return std::move(*timing);
  if (short_cuts.host_may_lead && !direct.device().overtaken()) {
    short_cuts.host_may_lead = false;
  } else {
    short_cuts.direct_device = false;
  }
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
