#include "offsim/core/pending_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

namespace offsim {
namespace {

constexpr std::string_view kPendingPrefix = ".offsim-";

}  // namespace

PendingFile::PendingFile(const std::filesystem::path& path)
    : path_(path), destination_(destination_of(path)) {
  using enum Destination::Kind;
  // Opening /dev/stdout anew would empty the log that it stands for.
  const int descriptor = destination_.kind == Descriptor ? fcntl(destination_.descriptor, F_DUPFD_CLOEXEC, 0)
                         : destination_.kind == Device ? open(destination_.path.c_str(), O_WRONLY | O_CLOEXEC)
                                                       : open_beside();
  require(descriptor >= 0);
  file_.reset(fdopen(descriptor, "wb"));
  if (!file_) close(descriptor);
  require(file_ != nullptr);
  if (struct stat earlier{}; destination_.kind == File && stat(destination_.path.c_str(), &earlier) == 0)
    fchmod(descriptor, earlier.st_mode & ACCESSPERMS);
}

// A file without a name vanishes even if the process is killed. Not every file system has them.
int PendingFile::open_beside() {
  const std::filesystem::path folder = destination_.path.parent_path();
  if (access("/proc/self/fd", X_OK) == 0) {
    const int nameless = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
    if (nameless >= 0) return nameless;
  }
  const auto held = hold_off_signals();
  temporary_.emplace(unused_name(folder, kPendingPrefix));
  return open(temporary_->path().c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
}

void PendingFile::write(std::string_view bytes) {
  require(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
}

void PendingFile::flush() {
  require(std::fflush(file_.get()) == 0);
  if (destination_.kind == Destination::Kind::File) require(fsync(fileno(file_.get())) == 0);
}

void PendingFile::prepare() {
  if (destination_.kind != Destination::Kind::File || temporary_) return;
  temporary_.emplace(unused_name(destination_.path.parent_path(), kPendingPrefix));
  const std::string nameless = fmt::format("/proc/self/fd/{}", fileno(file_.get()));
  require(linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, temporary_->path().c_str(), AT_SYMLINK_FOLLOW) == 0);
}

void PendingFile::publish() {
  if (temporary_) require(std::rename(temporary_->path().c_str(), destination_.path.c_str()) == 0);
}

void PendingFile::require(bool succeeded) const {
  if (!succeeded) throw cannot_write(path_);
}

}  // namespace offsim
