#include "offsim/core/file_guard.hpp"

#include <fmt/format.h>
#include <sys/stat.h>

#include <map>
#include <optional>
#include <tuple>

#include "offsim/core/destination.hpp"

namespace offsim {
namespace {

// A file's device and inode. For one that is not there yet, its folder's and its name.
using FileIdentity = std::tuple<dev_t, ino_t, std::string>;

// None for a terminal or /dev/null, which hold nothing that could be lost.
std::optional<FileIdentity> identity_of(const std::filesystem::path& path, std::string name = "") {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || S_ISCHR(status.st_mode)) return std::nullopt;
  return FileIdentity{status.st_dev, status.st_ino, std::move(name)};
}

std::optional<FileIdentity> identity_of(const Destination& destination) {
  const std::filesystem::path& path = destination.path;
  std::error_code absent;
  return std::filesystem::exists(path, absent) ? identity_of(path)
                                               : identity_of(path.parent_path(), path.filename().string());
}

}  // namespace

void check_outputs(const std::vector<NamedFile>& outputs, const std::vector<NamedFile>& inputs) {
  std::map<FileIdentity, const NamedFile*> read;
  for (const NamedFile& input : inputs) {
    if (const auto identity = identity_of(input.path)) read.emplace(*identity, &input);
  }
  std::map<FileIdentity, std::pair<const NamedFile*, bool>> written;
  for (const NamedFile& output : outputs) {
    const Destination destination = destination_of(output.path);
    const auto identity = identity_of(destination);
    if (!identity) continue;
    if (const auto input = read.find(*identity); input != read.end()) {
      throw InputError(fmt::format("{}: {} would replace the input {}; choose another name",
                                   output.path.string(), output.role, input->second->path.string()));
    }
    const bool appends = destination.kind == Destination::Kind::Descriptor;
    const auto [entry, is_first] = written.try_emplace(*identity, &output, appends);
    const auto [other, other_appends] = entry->second;
    if (is_first || (appends && other_appends)) continue;
    throw InputError(
        fmt::format("{}: {} and {} name the same file, so one would replace the other; choose another name",
                    other->path.string(), other->role, output.role));
  }
}

}  // namespace offsim
