#include "offsim/replay/scratch_folder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/replay/backend.hpp"

namespace offsim {
namespace {

// What a small file leaves of this is a hole, which takes no room.
constexpr std::int64_t kExtentBytes = 16 << 20;

Unavailable disk_failure() {
  return Unavailable{fmt::format("cannot write in {}: {}; point TMPDIR at a folder with room",
                                 temporary_root().string(), std::strerror(errno))};
}

}  // namespace

void ScratchFolder::write(int file, Bytes offset, const std::byte* from, Bytes bytes) {
  File& target = files_[file];
  const std::int64_t end = (offset + bytes).count();
  while (std::ssize(target.extents) * kExtentBytes < end) target.extents.push_back(new_extent());
  for (std::int64_t at = offset.count(); at < end;) {
    const ssize_t count = pwrite(store_->descriptor(), from + (at - offset.count()),
                                 std::min(end - at, kExtentBytes - at % kExtentBytes),
                                 target.extents[at / kExtentBytes] + at % kExtentBytes);
    if (count <= 0) throw disk_failure();
    at += count;
  }
  target.size = std::max(target.size, end);
}

void ScratchFolder::read(int file, Bytes offset, std::byte* to, Bytes bytes) {
  const File& source = files_[file];
  const std::int64_t end = std::min(source.size, (offset + bytes).count());
  std::int64_t at = offset.count();
  while (at < end) {
    const ssize_t count = pread(store_->descriptor(), to + (at - offset.count()),
                                std::min(end - at, kExtentBytes - at % kExtentBytes),
                                source.extents[at / kExtentBytes] + at % kExtentBytes);
    if (count <= 0) break;
    at += count;
  }
  std::fill(to + (at - offset.count()), to + bytes.count(), kPoison);
}

void ScratchFolder::remove(int file) {
  for (const std::int64_t extent : files_[file].extents) {
    // Where holes cannot be made, the extent is left as it is, so that no later file reads its bytes.
    if (fallocate(store_->descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, extent, kExtentBytes) ==
        0)
      free_extents_.push_back(extent);
  }
  files_.erase(file);
}

std::int64_t ScratchFolder::new_extent() {
  if (!store_ || store_->descriptor() < 0) store_.emplace(temporary_root());
  if (store_->descriptor() < 0) throw disk_failure();
  if (free_extents_.empty()) return std::exchange(end_, end_ + kExtentBytes);
  const std::int64_t extent = free_extents_.back();
  free_extents_.pop_back();
  return extent;
}

}  // namespace offsim
