#include "progress_line.hpp"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>

namespace offsim::cli {
namespace {

// Also the wait before the first, so that a quick command shows nothing.
constexpr std::chrono::milliseconds kRedrawInterval{200};

void draw_progress_until(const std::stop_token& finished, const Watch& watch) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any timer;
  int width = 0;
  while (!timer.wait_for(lock, finished, kRedrawInterval, [&] { return finished.stop_requested(); })) {
    const auto progress = watch.progress();
    if (!progress) continue;
    std::string line = progress->task + ": " + std::to_string(progress->done);
    if (progress->total > 0) line += " of " + std::to_string(progress->total);
    width = std::fprintf(stderr, "\r%-*s", width, line.c_str()) - 1;
  }
  if (width > 0) std::fprintf(stderr, "\r%*s\r", width, "");
}

}  // namespace

ProgressLine::ProgressLine(Context& context)
    : context_(context), watching_(isatty(STDERR_FILENO) != 0 ? &watch_ : nullptr) {
  context.watch = current_watch();
  if (context.watch != nullptr) drawing_ = std::jthread(draw_progress_until, std::cref(watch_));
}

}  // namespace offsim::cli
