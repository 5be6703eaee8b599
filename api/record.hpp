#pragma once

#include <optional>
#include <string>

#include "offsim/api/context.hpp"
#include "offsim/profiler/record.hpp"

// The jobs that make a run file. Each notes what the run lacks.
namespace offsim {
inline namespace api {

recorded::Recording record_program(const recorded::RecordOptions& options, Context& context);

// Converts the journal folder that a recording left behind.
recorded::Recording recover_journal(const std::string& journal, const std::string& output, Context& context);

// Reads another profiler's trace. Refuses one without GPU work. Of a replay, `output` keeps the prediction
// too.
Timeline import_trace(const std::string& path, const std::optional<std::string>& output, Context& context);

}  // namespace api
}  // namespace offsim
