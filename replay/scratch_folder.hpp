#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "offsim/core/temporary.hpp"
#include "offsim/core/units.hpp"

namespace offsim {

// Numbered files under TMPDIR. They are parts of one file without a name, which is made on first use and
// vanishes however the process ends.
class ScratchFolder {
 public:
  void write(int file, Bytes offset, const std::byte* from, Bytes bytes);
  // What lies past the end of a file reads as poison.
  void read(int file, Bytes offset, std::byte* to, Bytes bytes);
  void remove(int file);

 private:
  struct File {
    std::vector<std::int64_t> extents;  // where each of its equal parts starts
    std::int64_t size = 0;
  };

  std::int64_t new_extent();

  std::optional<NamelessFile> store_;
  std::map<int, File> files_;
  std::vector<std::int64_t> free_extents_;
  std::int64_t end_ = 0;
};

}  // namespace offsim
