#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace offsim::gate {

// The results and traces in a folder and below it, by their relative paths without the ending.
// Refuses two files that would have one name, such as a.json and a.json.gz.
std::map<std::string, std::filesystem::path> comparable_files_in(const std::filesystem::path& folder);

}  // namespace offsim::gate
