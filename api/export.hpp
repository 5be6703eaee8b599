#pragma once

#include <optional>
#include <string>

#include "offsim/api/context.hpp"
#include "offsim/core/timeline.hpp"

namespace offsim::inline api {

// Writes a run or a trace for a viewer, or one of those or a result as a report; the ending of `output`
// chooses. Gives the timeline, which a result lacks.
std::optional<Timeline> export_file(const std::string& input, const std::string& output, Context& context);

}  // namespace offsim::inline api
