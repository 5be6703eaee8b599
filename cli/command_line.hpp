#pragma once

#include <functional>
#include <string>
#include <vector>

#include "offsim/schedules/schedule.hpp"

namespace offsim::cli {

// Gives the schedule that FILE.py:Class names.
using PolicyLoader = std::function<Schedule(const std::string&)>;

// Parses the words after the program's name, runs the command, prints, and gives the exit status.
int run_command_line(const std::vector<std::string>& words, const PolicyLoader& load_policy);

}  // namespace offsim::cli
