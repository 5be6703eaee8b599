#include "offsim/core/destination.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "offsim/core/text.hpp"

namespace offsim {
namespace {

constexpr int kMostLinksFollowed = 40;  // as the kernel does

InputError unwritable(const std::filesystem::path& path, std::string_view cause) {
  return InputError(fmt::format("{}: cannot write: {}", path.string(), cause));
}

Destination follow_links(const std::filesystem::path& name) {
  namespace fs = std::filesystem;
  fs::path path = name;
  for (int links = 0; links < kMostLinksFollowed; ++links) {
    std::error_code failure;
    const fs::path parent = path.has_parent_path() ? path.parent_path() : ".";
    const fs::path folder = fs::canonical(parent, failure);
    if (failure || !fs::is_directory(folder, failure))
      throw unwritable(name, "there is no folder " + parent.string());
    path = folder / path.filename();
    if (!fs::is_symlink(path, failure)) return {.path = path};
    if (fs::equivalent(folder, "/proc/self/fd", failure))
      return {Destination::Kind::Descriptor, path, std::stoi(path.filename())};
    if (fs::is_other(path, failure) && !fs::exists(folder / fs::read_symlink(path), failure))
      return {.path = path};  // another process's pipe, which has no name to follow
    path = folder / fs::read_symlink(path);
  }
  throw unwritable(name, std::strerror(ELOOP));
}

}  // namespace

InputError cannot_write(const std::filesystem::path& path) { return unwritable(path, std::strerror(errno)); }

void refuse_null_character(const std::filesystem::path& path) {
  if (path.native().find('\0') != std::string::npos)
    throw InputError(fmt::format("a file's name is {}; remove its null character", quote(path.native())));
}

Destination destination_of(const std::filesystem::path& path) {
  refuse_null_character(path);
  if (path.empty()) throw InputError("the name of an output is empty; give a file name");
  Destination destination = follow_links(path);
  if (destination.kind == Destination::Kind::Descriptor) {
    if ((fcntl(destination.descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY)
      throw unwritable(path, "it is open only for reading");
    return destination;
  }
  if (struct stat earlier{}; stat(destination.path.c_str(), &earlier) == 0) {
    if (S_ISDIR(earlier.st_mode)) throw unwritable(path, "it is a folder");
    // Renaming would ignore this mark, and so does root.
    if ((earlier.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) == 0) throw unwritable(path, "it is read-only");
    if (access(destination.path.c_str(), W_OK) != 0) throw cannot_write(path);
    if (!S_ISREG(earlier.st_mode)) return {Destination::Kind::Device, destination.path};
  } else if (errno != ENOENT) {
    throw cannot_write(path);
  }
  if (access(destination.path.parent_path().c_str(), W_OK) != 0) throw cannot_write(path);
  return destination;
}

}  // namespace offsim
