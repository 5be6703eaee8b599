#pragma once

#include <vector>

#include "offsim/schedules/program.hpp"
#include "offsim/sim/engine/state_walk.hpp"

namespace offsim {

// The checkpoint files that a process has mapped. A page joins its resident set when it is first read, and
// leaves only when no tensor of that file is left.
class MappedFiles {
 public:
  MappedFiles(const Workload& workload, const Program& program);

  [[nodiscard]] bool holds(BufferId id) const { return views_[id].file >= 0; }
  // Returns how many of the bytes had not been read before. Ranges are taken to be new while any is.
  Bytes read(BufferId id, Bytes bytes);
  // Returns the bytes that leave the resident set.
  Bytes release(BufferId id);

  [[nodiscard]] Bytes resident() const { return resident_; }
  void walk(StateWalk& walk) const;

 private:
  struct View {
    std::int32_t file = -1;
    Bytes unread;
  };
  struct File {
    Bytes size;
    Bytes read;
    std::int64_t views = 0;
  };

  Table<BufferId, View> views_;
  std::vector<File> files_;
  Bytes resident_;
  std::int64_t changes_ = 0;
};

}  // namespace offsim
