#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>

#include "offsim/schedules/builder.hpp"

namespace offsim::planning {

// The ring of pinned memory through which a reader thread stages groups from pageable memory and files. They
// follow each other round it with no gap, so one has room as soon as enough bytes are free.
class ReadAhead {
 public:
  // A use of a group, which is the same in every pass.
  struct Name {
    ComponentId component;
    std::int32_t group = 0;
    std::int32_t occurrence = 0;
    auto operator<=>(const Name&) const = default;
  };

  // Allocates the ring.
  ReadAhead(Builder& builder, Bytes capacity);

  // Queues the copies from `sources`, behind the uploads whose room they take. Does nothing and returns false
  // until those uploads have been issued, and the host is done with the last read of the same name.
  bool read(const Name& name, const std::vector<TensorId>& tensors, std::span<const BufferId> sources);
  // Makes `stream` wait for the read, and returns what to upload. `uploaded` must be recorded after that.
  BufferId take(const Name& name, StreamId stream, EventId uploaded);
  // The reader issues an upload that has to wait for it, so the host cannot refer to that one any sooner.
  void wait_for(const Name& name);
  // For a group that the pass turns out not to need.
  void give_up(const Name& name);
  void wait_until_idle() { builder_.emit(op::HostWaitStream{reader_}); }

  void describe(State& state) const;

 private:
  struct Staged {
    BufferId view;
    Bytes bytes;
    EventId read;
    EventId uploaded;  // none until the upload is issued, or if it never is
    bool in_ring = false;
    bool unused = false;   // it has been neither uploaded nor given up
    bool awaited = false;  // the host has yet to wait for it
  };

  Staged& staged(const Name& name, const std::vector<TensorId>& tensors);
  bool make_room(const Staged& wanted);

  Builder& builder_;
  StreamId reader_;
  BufferId ring_;
  Bytes room_;
  std::map<Name, Staged> staged_;
  std::deque<Staged*> in_ring_;  // the oldest first
};

}  // namespace offsim::planning
