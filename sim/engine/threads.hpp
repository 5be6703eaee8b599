#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <queue>
#include <string_view>
#include <utility>
#include <vector>

#include "offsim/sim/engine/device_work.hpp"

namespace offsim {

// What a host thread waits for at the end of an operation, while others may act.
struct Pause {
  Mark mark;
  SignalId signal;
  std::string_view reason;    // for the timeline; none if the thread is busy and not waiting
  bool synchronizes = false;  // the thread then pays for waking up
  Nanoseconds duration;       // at least
};

// Decides which of a Program's host threads acts next: the one whose pause ended earliest, and of
// those the first. Thread 0 is the main one, and thread n runs Program::threads[n - 1].
class Threads {
 public:
  static constexpr std::size_t kMain = 0;

  struct Thread {
    Pause pause;
    Nanoseconds paused_at;
    std::size_t position = 0;  // of its next operation
  };

  explicit Threads(const Program& program);

  // Without further threads or signals, nothing here is needed.
  [[nodiscard]] bool in_use() const { return in_use_; }
  Thread& current() { return threads_[current_]; }

  // Starts the further threads.
  void start(Nanoseconds time);
  void raise(SignalId signal, Nanoseconds time);
  // The current thread gets its next turn once its pause is over.
  void yield(Nanoseconds time);

  // Lets time pass until a thread can act, and makes it the current one. None once every thread has ended.
  // Throws an InputError if some still wait.
  template <class Device>
  std::optional<std::size_t> next_turn(Device& device) {
    // The event engine knows the time of a mark only once it has come that far.
    do {
      std::erase_if(awaiting_device_, [&](const Entry& entry) {
        const std::optional<Nanoseconds> time = device.time_of(threads_[entry.second].pause.mark);
        if (time) ready_.emplace(std::max(entry.first, *time), entry.second);
        return time.has_value();
      });
    } while (!awaiting_device_.empty() && device.step(ready_.empty() ? kNever : ready_.top().first));
    if (ready_.empty()) {
      check_none_waits();
      return std::nullopt;
    }
    const auto [time, thread] = ready_.top();
    ready_.pop();
    if (time > device.now()) device.advance(time - device.now());
    return current_ = thread;
  }

 private:
  struct Signal {
    bool raised = false;
    std::vector<std::size_t> waiting;
  };
  using Entry = std::pair<Nanoseconds, std::size_t>;  // a thread, and when it can act at the earliest

  void check_none_waits() const;

  bool in_use_;
  std::vector<Thread> threads_;
  std::size_t current_ = kMain;
  Table<SignalId, Signal> signals_;
  std::vector<Entry> awaiting_device_;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> ready_;
};

}  // namespace offsim
