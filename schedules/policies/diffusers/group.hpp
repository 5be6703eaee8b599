#pragma once

#include <vector>

#include "offsim/schedules/policies/diffusers/config.hpp"

namespace offsim::diffusers {

struct Context {
  Builder& builder;
  Weights& weights;
  Config config;
};

struct GroupLayout {
  std::vector<ModuleId> members;
  std::vector<Variable> loose;  // parameters, then buffers
  ModuleId onload_leader;
  ModuleId offload_leader;
  StreamId stream;  // none: copies go on the compute stream
  bool non_blocking = false;
};

// diffusers' ModuleGroup: weights that move together, and the host copies that it keeps of them.
class Group {
 public:
  Group(Context& context, GroupLayout layout);

  void load();
  void unload();
  void wait_for_copies();
  [[nodiscard]] bool first_parameter_is_on_host() const;
  void describe(State& state) const;

  const ModuleId onload_leader;
  const ModuleId offload_leader;
  bool non_blocking;
  bool prefetched = false;  // the group before it loads it

 private:
  struct Entry {
    Variable variable;
    bool member_buffer = false;
    Storage host;  // with a stream and no disk
  };

  [[nodiscard]] std::vector<Entry> current_entries() const;
  void load_on_compute_stream();
  void load_on_copy_stream();
  void load_from_disk();
  std::vector<Storage> read_file(Place place);
  void upload_async(const Variable& variable, const Storage& pinned, StreamId mark);
  void copy_back();
  void write_file();

  Context& context_;
  Builder& builder_;
  std::vector<ModuleId> members_;
  std::vector<Variable> loose_;
  StreamId stream_;
  Variable first_parameter_;
  std::vector<Entry> entries_;           // with a stream or a disk, fixed when the group is made
  std::vector<std::size_t> file_order_;  // positions in entries_
  Storage file_;
};

}  // namespace offsim::diffusers
