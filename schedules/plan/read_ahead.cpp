#include "offsim/schedules/plan/read_ahead.hpp"

#include <algorithm>

#include "offsim/schedules/plan/component_layout.hpp"

namespace offsim::planning {

ReadAhead::ReadAhead(Builder& builder, Bytes capacity)
    : builder_(builder),
      reader_(builder.reader_stream()),
      ring_(builder.declare({.name = "ring of the reader", .place = Place::PinnedPacked, .bytes = capacity})),
      room_(capacity) {
  builder_.emit(op::Allocate{ring_});
}

bool ReadAhead::read(const Name& name, const std::vector<TensorId>& tensors,
                     std::span<const BufferId> sources) {
  Staged& group = staged(name, tensors);
  if (group.awaited || !make_room(group)) return false;
  builder_.emit(op::Allocate{group.view, reader_});
  for (const BufferId source : sources) builder_.emit(op::HostCopy{source, group.view, reader_});
  builder_.emit(op::RecordEvent{group.read, reader_});
  group.in_ring = group.unused = group.awaited = true;
  room_ -= group.bytes;
  in_ring_.push_back(&group);
  return true;
}

BufferId ReadAhead::take(const Name& name, StreamId stream, EventId uploaded) {
  Staged& group = staged_.at(name);
  builder_.emit(op::StreamWait{stream, group.read});
  group.uploaded = uploaded;
  group.unused = false;
  return group.view;
}

void ReadAhead::wait_for(const Name& name) {
  Staged& group = staged_.at(name);
  builder_.emit(op::HostWaitEvent{group.read});
  group.awaited = false;
}

void ReadAhead::give_up(const Name& name) {
  if (const auto found = staged_.find(name); found != staged_.end())
    found->second.unused = found->second.awaited = false;
}

void ReadAhead::describe(State& state) const {
  for (const Staged* group : in_ring_)
    state.insert(state.end(), {group->view.index, group->uploaded.index, group->unused});
  state.push_back(-1);
  for (const auto& entry : staged_) {
    if (entry.second.awaited) state.push_back(entry.second.view.index);
  }
  state.push_back(-1);
}

ReadAhead::Staged& ReadAhead::staged(const Name& name, const std::vector<TensorId>& tensors) {
  Staged& group = staged_[name];
  if (group.view.valid()) return group;
  Buffer view = buffer_for(builder_.workload(), tensors, Place::PinnedPacked);
  view.inside = ring_;
  view.anywhere = true;
  group.bytes = view.bytes;
  group.view = builder_.declare(std::move(view));
  group.read = builder_.new_event();
  return group;
}

// Frees no more than it must, since the reader waits for the upload of all that is freed.
bool ReadAhead::make_room(const Staged& wanted) {
  auto end = in_ring_.begin();
  Bytes room = room_;
  for (bool is_there = wanted.in_ring; is_there || room < wanted.bytes; ++end) {
    if ((*end)->unused) return false;
    room += (*end)->bytes;
    if (*end == &wanted) is_there = false;
  }
  EventId last_upload;
  for (Staged* group : std::ranges::subrange(in_ring_.begin(), end)) {
    if (group->uploaded.valid()) last_upload = std::exchange(group->uploaded, {});
    group->in_ring = false;
    builder_.emit(op::Free{group->view});
  }
  if (last_upload.valid()) builder_.emit(op::StreamWait{reader_, last_upload});
  in_ring_.erase(in_ring_.begin(), end);
  room_ = room;
  return true;
}

}  // namespace offsim::planning
