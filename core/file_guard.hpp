#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace offsim {

struct NamedFile {
  std::filesystem::path path;
  std::string role;  // for messages: the option that names it, such as "--trace"
};

// The one guard on output files, to be called before any work. Refuses an output that cannot be written, or
// that is also an input or another output, by whatever path or link.
void check_outputs(const std::vector<NamedFile>& outputs, const std::vector<NamedFile>& inputs);

}  // namespace offsim
