#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "offsim/core/timeline.hpp"

namespace offsim::recorded {

struct RecordOptions {
  std::vector<std::string> command;
  std::filesystem::path output;
  bool keep_journal = false;
  bool output_to_stderr = false;  // the command's standard output
};

struct Recording {
  Timeline run;
  std::filesystem::path journal;  // empty unless it was kept
};

// Runs the command under the injection library and writes the run file. What can be found missing
// beforehand is refused before the command runs. The journal outlives a failure to write the file.
Recording record(const RecordOptions& options);

// The run in a journal folder that `record` left behind.
Timeline recover(const std::filesystem::path& journal);

}  // namespace offsim::recorded
