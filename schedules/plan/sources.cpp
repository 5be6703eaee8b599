#include "offsim/schedules/plan/sources.hpp"

#include <algorithm>

#include "offsim/schedules/loading.hpp"
#include "offsim/schedules/plan/component_layout.hpp"

namespace offsim::planning {
namespace {

bool starts_on_disk(const Plan& plan) {
  const auto spills = [](const WeightGroup& group) {
    return group.home == Home::Disk && group.keep != Keep::Run;
  };
  return plan.mapped || std::ranges::any_of(plan.components, [&](const ComponentPlan& component) {
           return std::ranges::any_of(component.groups, spills);
         });
}

}  // namespace

Table<TensorId, char> tensors_in_files(const Workload& workload, const Plan& plan) {
  Table<TensorId, char> in_files(workload.tensors.size());
  if (!starts_on_disk(plan)) return in_files;
  for (const Component& component : workload.components) {
    const bool stays = can_stay_in_files(workload, component);
    for (const TensorId tensor : component.tensors) in_files[tensor] = static_cast<char>(stays);
  }
  return in_files;
}

Sources::Sources(const Plan& plan, Builder& builder, Weights& weights, StreamId copy)
    : plan_(plan),
      builder_(builder),
      weights_(weights),
      copy_(copy),
      in_files_(tensors_in_files(builder.workload(), plan)),
      files_(in_files_.size()),
      waiting_(plan.components.size()) {}

void Sources::load() {
  for (const ComponentId id : waiting_.ids()) builder_.load_on_host(id);
  for (const TensorId tensor : files_.ids()) {
    if (in_files_[tensor]) files_[tensor] = weights_.variable(tensor)->data;
  }
}

Storage Sources::of_resident(TensorId tensor) {
  return in_files_[tensor] ? read_files({tensor}, Place::Pageable) : weights_.variable(tensor)->data;
}

void Sources::pack(ComponentId component, const std::vector<WeightGroup>& groups) {
  for (const WeightGroup& group : groups) {
    Waiting& own =
        waiting_[component].emplace_back(Waiting{&group, bytes_of(builder_.workload(), group.tensors)});
    if (group.home != Home::Disk) {
      own.packed = builder_.allocate(group.tensors,
                                     group.home == Home::Pinned ? Place::PinnedPacked : Place::Pageable);
      own.buffers.push_back(own.packed->buffer);
    }
    for (const TensorId tensor : group.tensors) {
      Storage& loaded = weights_.variable(tensor)->data;
      if (own.packed) {
        builder_.emit(op::HostCopy{loaded->buffer, own.packed->buffer});
      } else {
        files_[tensor] = loaded;
        own.buffers.push_back(loaded->buffer);
      }
      builder_.work({.tensors = 1});
      loaded = nullptr;
    }
  }
}

void Sources::start_staging() {
  const auto spills = [](const std::vector<Waiting>& groups) {
    return std::ranges::any_of(groups, [](const Waiting& each) { return each.group->home != Home::Pinned; });
  };
  if (!plan_.staging || std::ranges::none_of(waiting_, spills)) return;
  if (plan_.read_ahead > Bytes(0)) {
    reader_.emplace(builder_, plan_.read_ahead);
  } else {
    for (EventId& event : staged_) builder_.emit(op::RecordEvent{event = builder_.new_event(), copy_});
  }
}

bool Sources::is_read_ahead(ComponentId component, std::int32_t group) const {
  if (!reader_) return false;
  const Waiting& own = waiting_[component][group];
  return own.group->home != Home::Pinned && own.bytes <= plan_.read_ahead;
}

bool Sources::read(const ReadAhead::Name& name) {
  const Waiting& own = waiting_[name.component][name.group];
  return reader_->read(name, own.group->tensors, own.buffers);
}

void Sources::upload(const ReadAhead::Name& name, BufferId target, StreamId pool, EventId arrived) {
  const auto copy_from = [&](BufferId source) {
    builder_.emit(op::Allocate{target, pool});
    builder_.emit(op::Copy{source, target, copy_, false});
    builder_.emit(op::RecordEvent{arrived, copy_});
  };
  Waiting& own = waiting_[name.component][name.group];
  const WeightGroup& group = *own.group;
  if (group.home == Home::Pinned) return copy_from(own.packed->buffer);
  if (is_read_ahead(name.component, name.group)) return copy_from(reader_->take(name, copy_, arrived));
  if (staged_[0].valid()) {
    builder_.emit(op::HostWaitEvent{staged_[staging_turn_]});  // so two blocks are enough
    copy_from((own.packed ? builder_.pin(own.packed) : read_files(group.tensors, Place::Pinned))->buffer);
    return builder_.emit(op::RecordEvent{staged_[std::exchange(staging_turn_, 1 - staging_turn_)], copy_});
  }
  if (reader_) reader_->wait_until_idle();  // there is one disk
  if (own.packed) return copy_from(own.packed->buffer);
  if (group.tensors.size() > 1) return copy_from(read_files(group.tensors, Place::Pageable)->buffer);
  // One tensor goes straight from its mapped file, so a large embedding needs neither a ring nor a copy.
  if (!own.view.valid()) {
    Buffer view = buffer_for(builder_.workload(), group.tensors, Place::Pageable);
    view.views_file = true;
    own.view = builder_.declare(std::move(view));
  }
  builder_.emit(op::Allocate{own.view});
  builder_.emit(op::HostCopy{own.buffers.front(), own.view});
  copy_from(own.view);
  builder_.emit(op::Free{own.view});
}

void Sources::describe(State& state) const {
  state.push_back(staging_turn_);
  if (reader_) reader_->describe(state);
}

Storage Sources::read_files(const std::vector<TensorId>& tensors, Place place) {
  Storage target = builder_.allocate(tensors, place);
  for (const TensorId tensor : tensors) builder_.emit(op::HostCopy{files_[tensor]->buffer, target->buffer});
  return target;
}

}  // namespace offsim::planning
