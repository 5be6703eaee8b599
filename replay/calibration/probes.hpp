#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "offsim/replay/backend.hpp"
#include "offsim/replay/calibration/line_fit.hpp"

// The measurements of a calibration. Sizes go up to `largest`.
namespace offsim {

struct SamplePair {
  std::vector<Sample> first, second;
};

// Taking memory from the system and giving it back. Pageable memory is taken by touching each page.
// The back end must hold no block.
SamplePair time_allocation(Backend& backend, Memory memory, Bytes largest);

// Writing a file through to the disk in `folder`, and reading it past the system's cache.
// Throws Unavailable if that fails.
SamplePair time_disk(const std::filesystem::path& folder, Bytes largest);

// Holds a block of each kind of memory, and times copies between them on a prepared back end.
class LinkProbe {
 public:
  LinkProbe(Backend& backend, Bytes largest);

  // Copies walk through a block that no cache can hold.
  static Bytes block_for(Bytes largest) { return largest * 4; }

  std::vector<Sample> time_copies(Direction direction, Memory host);
  std::vector<Sample> time_host_copies();
  // The time of an upload and a download together, over the sum of their times alone.
  double both_directions_ratio();
  // The time of `kernels` while uploads run, over their time alone.
  double kernel_slowdown(std::span<const KernelId> kernels);

 private:
  using Block = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

  Block take(Memory memory);
  std::int64_t next_offset(Bytes bytes);
  void copy(Direction direction, Memory host, Bytes bytes, StreamId stream);
  DeviceEvent stamp(StreamId stream);

  Backend& backend_;
  Bytes largest_;
  Bytes size_;
  Bytes next_;
  Block device_, pinned_, pageable_;
};

}  // namespace offsim
