#include "offsim/sim/engine/threads.hpp"

#include <fmt/format.h>

#include "offsim/core/error.hpp"

namespace offsim {

Threads::Threads(const Program& program)
    : in_use_(has_threads(program)), threads_(1 + program.threads.size()), signals_(program.signal_count) {}

void Threads::start(Nanoseconds time) {
  for (std::size_t thread = 1; thread < threads_.size(); ++thread) ready_.emplace(time, thread);
}

void Threads::raise(SignalId signal, Nanoseconds time) {
  Signal& state = signals_[signal];
  state.raised = true;
  for (const std::size_t thread : std::exchange(state.waiting, {})) ready_.emplace(time, thread);
}

void Threads::yield(Nanoseconds time) {
  current().paused_at = time;
  const Pause& pause = current().pause;
  if (pause.signal.valid() && !signals_[pause.signal].raised) {
    signals_[pause.signal].waiting.push_back(current_);
  } else {
    awaiting_device_.emplace_back(time + pause.duration, current_);
  }
}

void Threads::check_none_waits() const {
  for (const SignalId signal : signals_.ids()) {
    if (signals_[signal].waiting.empty()) continue;
    throw InputError(
        fmt::format("deadlock: host thread {} waits for signal {}, which no thread gets to raise; record or "
                    "import the run again",
                    signals_[signal].waiting.front(), signal.index));
  }
}

}  // namespace offsim
