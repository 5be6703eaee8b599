#pragma once

#include <filesystem>
#include <string>

#include "offsim/core/file_streams.hpp"
#include "offsim/core/timeline.hpp"

// load_run chooses among these. `origin` is the name that the user gave, for errors.
namespace offsim::recorded {

Timeline import_kineto(InputStream& input);
Timeline import_nsight(const std::filesystem::path& database, const std::string& origin);

}  // namespace offsim::recorded
