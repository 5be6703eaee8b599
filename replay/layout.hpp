#pragma once

#include <optional>
#include <vector>

#include "offsim/schedules/program.hpp"

namespace offsim {

// Where each tensor lies in each buffer of a program.
class Layout {
 public:
  Layout(const Workload& workload, const Program& program);

  [[nodiscard]] std::optional<Bytes> offset(BufferId buffer, TensorId tensor) const;

 private:
  struct Entry {
    TensorId tensor;
    Bytes offset;
  };
  Table<BufferId, std::vector<Entry>> buffers_;  // each sorted by tensor
};

// The range of its tensor that a read covers; none for all of it.
SlicesId range_read(const Program& program, const Read& read);
// None for state.
Bytes weight_bytes_read(const Workload& workload, const Program& program, const Read& read);
// False where the buffer is not one that the kernel's processor can read, or lacks the range.
bool can_reach(const Program& program, const Read& read, StreamId stream);

// The loaded buffers that can be views of the shared WeightContents, because their tensors are neighbours
// there and the program never writes to them.
Table<BufferId, char> borrowed_buffers(const Program& program);

// Gives each view a block of its own from the replay's pool, and its arena no memory. The hazard
// check has judged the offsets, and lets any freed block be reused, so the waits hold either way.
// Views that lie anywhere in an arena take blocks only from each other. The reader's ring
// stays, and grows by its largest view, so that none has to be split at its end.
Program without_arenas(Program program);

inline bool is_in_ring(const Buffer& buffer) {
  return buffer.inside.valid() && buffer.place != Place::Device;
}

}  // namespace offsim
