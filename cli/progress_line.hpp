#pragma once

#include <thread>

#include "offsim/api/context.hpp"

namespace offsim::cli {

// While it lives, shows the progress of `context`'s jobs on standard error, if that is a terminal.
class ProgressLine {
 public:
  explicit ProgressLine(Context& context);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { context_.watch = nullptr; }

 private:
  Context& context_;
  Watch watch_;
  Watching watching_;
  std::jthread drawing_;
};

}  // namespace offsim::cli
