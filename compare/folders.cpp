#include "offsim/compare/folders.hpp"

#include <fmt/format.h>

#include <optional>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"

namespace offsim::gate {
namespace {

// An Nsight report and its export often lie side by side, so these keep their endings.
std::optional<std::string> name_for_pairing(std::string name) {
  if (lowercase(name).ends_with(".gz")) name.resize(name.rfind('.'));
  const std::string lower = lowercase(name);
  if (lower.ends_with(".json")) return name.substr(0, name.rfind('.'));
  if (lower.ends_with(".sqlite") || lower.ends_with(".nsys-rep")) return name;
  return std::nullopt;
}

}  // namespace

std::map<std::string, std::filesystem::path> comparable_files_in(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  std::map<std::string, fs::path> files;
  try {
    for (const fs::directory_entry& entry :
         fs::recursive_directory_iterator(folder, fs::directory_options::follow_directory_symlink)) {
      const auto name = name_for_pairing(entry.path().lexically_relative(folder).generic_string());
      if (!name || entry.is_directory()) continue;
      if (const auto [other, is_new] = files.try_emplace(*name, entry.path()); !is_new) {
        throw InputError(fmt::format("{} and {} would both be compared as {}; keep one",
                                     other->second.string(), entry.path().string(), quote(*name)));
      }
    }
  } catch (const fs::filesystem_error& problem) {
    throw InputError(fmt::format("{}: {}; give two files, or two folders that can be read in full",
                                 folder.string(), problem.code().message()));
  }
  return files;
}

}  // namespace offsim::gate
