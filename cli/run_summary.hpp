#pragma once

#include <string>
#include <string_view>

#include "command.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/summary.hpp"

// What record, import and export share.
namespace offsim::cli {

Json summary_json(std::string_view command, const recorded::Run& run, const recorded::Summary& summary);
std::string summary_text(const std::string& output, const recorded::Run& run,
                         const recorded::Summary& summary);
void print_run_notes(const recorded::Run& run);

}  // namespace offsim::cli
