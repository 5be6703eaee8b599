#pragma once

#include <filesystem>

#include "offsim/core/timeline.hpp"

namespace offsim::recorded {

// Whether the file begins like a run file or a trace, and not like a workload or a layer table. False
// if it cannot be read, or is a pipe, which looking would drain.
bool is_run_or_trace(const std::filesystem::path& path);

// Reads a run file, a PyTorch profiler trace or an Nsight Systems report, plain or gzipped, whatever
// its name. Refuses a trace without GPU work.
Timeline load_run(const std::filesystem::path& path);

}  // namespace offsim::recorded
