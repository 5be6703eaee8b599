#pragma once

#include <deque>
#include <map>
#include <string_view>
#include <utility>

#include "offsim/sim/engine/host_thread.hpp"
#include "offsim/sim/memory/file_cache.hpp"
#include "offsim/sim/memory/mapped_files.hpp"

namespace offsim {

// A Program's pageable and pinned buffers and its files: their size, and what they cost the host.
template <class Device>
class HostMemory {
 public:
  HostMemory(const Workload& workload, const Program& program, const Machine& machine,
             HostThread<Device>& host);

  void allocate(BufferId id, bool in_stream_order);  // see op::Allocate
  void free(BufferId id);
  void copy(const op::HostCopy& copy);
  // Keeps the buffer's memory from being used again before the mark.
  void used_until(BufferId id, Mark mark) { state_[id].last_use = mark; }
  // The seconds that writing the buffer spends in page faults: only the first write has any.
  double first_touch(BufferId id);
  // Before the buffer is read. If it views a checkpoint, this faults its pages in, from the disk if need be.
  void page_in(BufferId id, Bytes bytes) {
    if (mapped_.holds(id)) read_mapped(id, bytes, {});
  }
  // The same for a kernel, which meets its page faults only once the CPU's earlier kernels have ended.
  void page_in_on_cpu(const Read& read);

  // All that the system cannot reclaim.
  [[nodiscard]] Bytes held() const { return machine_.process_ram + pageable_ + pinned_; }
  [[nodiscard]] Bytes pinned() const { return pinned_; }
  // Each since its last call.
  Bytes take_peak_held() { return std::exchange(peak_held_, held()); }
  Bytes take_peak_pinned() { return std::exchange(peak_pinned_, pinned_); }
  // Of the whole run; see Timing.
  [[nodiscard]] Bytes peak_mapped() const { return peak_mapped_; }
  [[nodiscard]] Bytes peak_resident() const { return peak_resident_; }
  [[nodiscard]] Bytes mapped_reads() const { return mapped_reads_; }

  void end_setup();
  void walk(StateWalk& walk);

 private:
  struct State {
    Bytes counted;  // towards the pageable total
    Mark last_use;
    bool untouched = false;
    bool missed = false;  // it is mapped, and a pass has found it out of the page cache
  };

  [[nodiscard]] bool is_cached(const Buffer& buffer) const;
  [[nodiscard]] Bytes pinned_size(const Buffer& buffer) const;
  void allocate_pinned(const Buffer& buffer, bool in_stream_order);
  void free_pageable(Bytes bytes);
  void read_file(const op::HostCopy& copy, const Buffer& part);
  void read_mapped(BufferId id, Bytes bytes, StreamId stream);
  void release_mapped(BufferId id);
  void work(SpanKind kind, std::string_view name, double seconds, Bytes bytes);
  void note_level();

  const Program& program_;
  const Machine& machine_;
  HostThread<Device>& host_;
  Table<BufferId, State> state_;
  std::map<Bytes, std::deque<Mark>> free_pinned_;  // by size, each free once its mark is reached
  Bytes pageable_;
  Bytes pinned_;
  Bytes peak_held_;
  Bytes peak_pinned_;
  Bytes peak_mapped_;
  Bytes peak_resident_;
  Bytes mapped_reads_;
  Bytes free_heap_;  // that malloc has kept, with its pages
  bool in_setup_ = true;
  FileCache files_;
  MappedFiles mapped_;
};

}  // namespace offsim
