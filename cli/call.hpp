#pragma once

#include <functional>
#include <string>
#include <vector>

#include "command.hpp"
#include "offsim/api/options/guarded_files.hpp"

// Runs commands without touching the standard streams, for the program and for Python alike.
namespace offsim::cli {

struct Outcome {
  ExitStatus status = kAnswered;
  std::string output;
  std::optional<Result> result;
  bool wants_json = false;  // then the result stands in place of the output
  TextOptions text_options;
  Context context;
  Values values;
  std::string error;  // one line; with one, there is no output and no note
};

std::string version();

// The commands, each with --json.
std::vector<Command> all_commands();

// Runs it under guard_files.
ExitStatus run_guarded(const Command& command, const Arguments& arguments, std::vector<NamedFile>* inputs,
                       const std::vector<NamedFile>& streams = {});

// Prints the answer that the command gave, if it gave one. JSON is left for the caller to write in pieces.
void print_answer(bool as_json);

// Gathers what `work` prints on this thread, and turns what it throws into a status and an error.
Outcome capture(const std::function<ExitStatus()>& work);

}  // namespace offsim::cli
