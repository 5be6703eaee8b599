#pragma once

#include <deque>
#include <map>
#include <string_view>
#include <utility>

#include "offsim/sim/file_cache.hpp"
#include "offsim/sim/host_thread.hpp"

namespace offsim {

// A Program's pageable and pinned buffers and its files: their size, and what they cost the host.
template <class Device>
class HostMemory {
 public:
  HostMemory(const Workload& workload, const Program& program, const Machine& machine,
             HostThread<Device>& host);

  void allocate(BufferId id);
  void free(BufferId id);
  void copy(const op::HostCopy& copy);
  // Keeps the buffer's memory from being used again before the mark.
  void used_until(BufferId id, Mark mark) { state_[id].last_use = mark; }
  // The seconds that writing the buffer spends in page faults: only the first write has any.
  double first_touch(BufferId id);

  [[nodiscard]] Bytes held() const { return pageable_ + pinned_; }
  [[nodiscard]] Bytes pinned() const { return pinned_; }
  // Each since its last call.
  Bytes take_peak_held() { return std::exchange(peak_held_, held()); }
  Bytes take_peak_pinned() { return std::exchange(peak_pinned_, pinned_); }

  void end_setup();
  void walk(StateWalk& walk);

 private:
  struct State {
    Bytes counted;  // towards the pageable total
    Mark last_use;
    bool untouched = false;
  };

  [[nodiscard]] bool is_cached(const Buffer& buffer) const;
  [[nodiscard]] Bytes pinned_size(const Buffer& buffer) const;
  void allocate_pinned(const Buffer& buffer);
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
  FileCache files_;
};

}  // namespace offsim
