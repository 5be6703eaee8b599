#pragma once

#include <optional>

#include "offsim/schedules/program.hpp"
#include "offsim/sim/engine/state_walk.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim {

// The system's page cache. It keeps the tensors last read or written, in the RAM that the process leaves.
// Tensors that the program reads in ranges, such as fused experts, are cached by the page instead. Routers
// spread their reads over all of them, so a range finds as much of itself as the cache holds of them all.
class FileCache {
 public:
  FileCache(const Workload& workload, const Program& program, const Machine& machine);

  // Reads or writes the tensors of `part`, and returns how many of its bytes were not in the cache.
  Bytes access(const Buffer& part);
  // The same for `bytes` of them.
  Bytes access(const Buffer& part, Bytes bytes);
  // Makes the tensors of `part` the first to go, as pages that the process will not read again.
  void retire(const Buffer& part);
  // What the process holds beyond its own share.
  void set_weights_held(Bytes held) {
    held_ = held;
    if (cached_ > Bytes(0)) evict();
  }
  // How much of `wanted` there is room for.
  [[nodiscard]] Bytes within_room(Bytes wanted) const;
  void end_setup(bool forget);
  void walk(StateWalk& walk) const;

 private:
  struct Entry {
    TensorId older;  // in the order of use
    TensorId newer;
    bool is_cached = false;
    bool in_use = false;  // a pass has read it
    bool in_ranges = false;
    Bytes seen;  // of one that is read in ranges: what has been in the cache
  };

  Bytes access_range(TensorId tensor, Bytes bytes);
  void link(TensorId tensor, TensorId older, TensorId newer);
  void unlink(TensorId tensor);
  void evict();

  const Workload& workload_;
  std::optional<Bytes> room_;  // for the weights held and the cache together
  Bytes held_;
  Bytes cached_;
  Bytes cached_ranges_;  // part of `cached_`
  Bytes seen_ranges_;
  bool in_setup_ = true;
  TensorId oldest_;
  TensorId newest_;
  Table<TensorId, Entry> entries_;
};

}  // namespace offsim
