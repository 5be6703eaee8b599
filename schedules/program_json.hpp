#pragma once

#include "offsim/core/json.hpp"
#include "offsim/schedules/program.hpp"

namespace offsim {

// The operations of the main thread, and the model that they name. docs/apply.md describes the fields.
Json program_json(const Workload& workload, const Program& program);

}  // namespace offsim
