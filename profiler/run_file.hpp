#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "offsim/core/timeline.hpp"

// The format is described in docs/file-formats.md.
namespace offsim::recorded {

std::string format_run(const Timeline& run);
Timeline parse_run(std::string_view text, std::string_view origin);

void write_run(const std::filesystem::path& path, const Timeline& run);
Timeline read_run(const std::filesystem::path& path);

}  // namespace offsim::recorded
