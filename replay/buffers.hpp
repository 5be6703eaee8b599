#pragma once

#include <vector>

#include "offsim/replay/footprint.hpp"
#include "offsim/replay/layout.hpp"
#include "offsim/replay/pool.hpp"
#include "offsim/replay/scratch_folder.hpp"
#include "offsim/replay/weight_contents.hpp"

namespace offsim {

// The memory and the files behind a program's logical buffers.
class Buffers {
 public:
  // Throws an InputError if the program fits neither the device nor RAM.
  Buffers(Backend& backend, const Workload& workload, const Program& program, const WeightContents& weights);

  // Starts a run of the back end, with only the loaded buffers alive.
  //
  // With `poison`, a weight's block is overwritten before its first use and after each. That takes
  // a stream of its own, which waits for the block's users and which its next upload waits for. So
  // it starts no race, but it hides one over reused memory, which the runs without it show.
  void begin_run(bool poison);
  void wait_for_device();

  void allocate(const op::Allocate& allocation);
  void free(BufferId buffer);
  void record_stream(const op::RecordStream& use);
  void empty_cache() { device_.empty_cache(); }
  void host_copy(const op::HostCopy& copy);

  // Each notes a use, so the caller queues the work before it touches the buffers again.
  Transfer transfer(const op::Copy& copy);
  WeightView view(const Read& read, StreamId stream);
  // What a kernel writes of the state, after view(). Only that is read later: the rest is never set.
  std::span<std::byte> update(const Read& read, StreamId stream);

 private:
  struct State {
    bool alive = false;
    const std::byte* data = nullptr;  // in `block`, or borrowed from the shared weights
    PoolBlock block;
    std::vector<StreamId> hold_for;  // from record_stream or, on the host, from queued copies
    std::vector<StreamId> used_on;
    Bytes written;  // of state, from its start
    Bytes head;     // of a ring: where its latest view ends
  };

  Pool& pool_for(BufferId buffer);
  State& alive(BufferId buffer);
  // Of a range within its whole tensor.
  [[nodiscard]] Bytes start_of(TensorId tensor, SlicesId range) const;
  void load(BufferId buffer);
  std::byte* take_from_ring(const Buffer& view);
  void poison(State& state);
  void copy_piece(const op::HostCopy& copy, Bytes from, Bytes to, Bytes bytes);

  Backend& backend_;
  const Workload& workload_;
  const Program& program_;
  const WeightContents& weights_;
  Layout layout_;
  Table<BufferId, char> borrowed_;
  Footprint bounds_;
  Bytes largest_absent_;
  Pool device_;
  Pool pinned_;
  Pool pageable_;
  ScratchFolder disk_;
  Table<BufferId, State> states_;
  PoolBlock absent_;  // all poison
  std::vector<std::byte> absent_on_host_;
  int streams_ = 0;
  StreamId poison_stream_;  // none in a run without poison
  DeviceEvent last_use_;
};

}  // namespace offsim
