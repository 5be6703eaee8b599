#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <tuple>

#include "offsim/core/error.hpp"
#include "offsim/schedules/loading.hpp"
#include "offsim/schedules/lower.hpp"
#include "offsim/schedules/plan/component_layout.hpp"
#include "offsim/schedules/plan/read_ahead.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/varying.hpp"

// Everything after the set-up hangs on a module's entry or exit, so hooks can run it on a real model.
namespace offsim {
namespace planning {
namespace {

bool starts_on_disk(const Plan& plan) {
  const auto spills = [](const WeightGroup& group) {
    return group.home == Home::Disk && group.keep != Keep::Run;
  };
  return plan.mapped || std::ranges::any_of(plan.components, [&](const ComponentPlan& component) {
           return std::ranges::any_of(component.groups, spills);
         });
}

// Not where step caches or routers decide which modules are called.
bool knows_paths(const Workload& workload, const Plan& plan) {
  const bool has_lists =
      workload.mixture && std::ranges::any_of(workload.mixture->layers,
                                              [](const ExpertLayer& layer) { return layer.fused.empty(); });
  return plan.is_for_hooks || !(has_lists || is_decided_at_run_time(workload));
}

// Those that the plan reads from the checkpoint's files. Loading leaves the others in RAM.
Table<TensorId, char> tensors_in_files(const Workload& workload, const Plan& plan) {
  Table<TensorId, char> in_files(workload.tensors.size());
  if (!starts_on_disk(plan)) return in_files;
  for (const Component& component : workload.components) {
    for (const TensorId tensor : component.tensors)
      in_files[tensor] = static_cast<char>(can_stay_in_files(workload, component));
  }
  return in_files;
}

// Where one use of a group lands, and the event that says it has.
struct Slot {
  Storage memory;
  EventId arrived;
};

// A component's layout, and what changes while it runs.
struct Track {
  const ComponentPlan* plan = nullptr;
  std::string name;
  ComponentLayout layout;
  Ring ring;
  std::vector<Storage> packed;                 // each group in RAM; null on disk
  std::vector<std::vector<BufferId>> sources;  // of each group: that, or its tensors' files
  std::vector<KeptState> kept;
  std::map<std::int32_t, const Slot*> kept_slots;
  std::map<std::tuple<std::int32_t, std::int32_t, Bytes>, Slot> slots;
  BufferId arena;
  BufferId activations;
  bool open = false;
};

struct Turn {
  Track* track = nullptr;  // null: nothing follows, or it may not start yet
  const PassUses* pass = nullptr;
};

struct Upcoming {
  Track* track = nullptr;
  const Use* use = nullptr;  // null: no more are known
};

class Runner {
 public:
  Runner(const Plan& plan, Builder& builder, Weights& weights)
      : plan_(plan),
        workload_(builder.workload()),
        builder_(builder),
        weights_(weights),
        copy_(builder.stream("copy")),
        computed_(builder.new_event()),
        in_files_(tensors_in_files(workload_, plan)),
        files_(workload_.tensors.size()) {
    for (const ComponentId id : workload_.components.ids()) {
      const ComponentPlan& own = plan.components[id];
      tracks_.add({&own, workload_.components[id].name,
                   lay_out(workload_, id, own, plan.arena, knows_paths(workload_, plan)),
                   Ring(own.buffer, plan.arena)});
    }
  }

  void set_up() {
    for (const ComponentId id : workload_.components.ids()) builder_.load_on_host(id);
    for (const TensorId tensor : workload_.tensors.ids()) {
      if (in_files_[tensor]) files_[tensor] = weights_.variable(tensor)->data;
    }
    upload_residents();
    for (Track& track : tracks_) pack(track);
    set_up_staging();
    if (workload_.stages.size() == 1) open(tracks_[workload_.stages.front().component]);
  }

  void begin_stage(const Stage& stage) { stage_ = &stage; }

  void begin_pass(const PassStart& start) {
    Track& track = tracks_[stage_->component];
    now_ = {&track, &track.layout.passes.at(start.pass)};
    last_pass_ = !start.next.valid();
    next_ = last_pass_ ? first_of_next_stage() : Turn{&track, &track.layout.passes.at(start.next)};
    marker_ = 0;
    needed_ = 0;
  }

  void enter(ModuleId module) {
    if (markers_.enter(module)) at_marker();
  }
  void exit(ModuleId module) {
    if (markers_.exit(module)) at_marker();
  }

  void at_marker() {
    const std::int32_t marker = marker_++;
    const std::vector<Use>& uses = now_.pass->uses;
    if (marker == 0 && now_.track->activations.valid()) open(*now_.track);
    const bool released = release(marker);
    std::size_t due = needed_;
    while (due < uses.size() && uses[due].need == marker) ++due;
    for (std::size_t index = needed_; index < std::min(due, issued_); ++index)
      abandon_if_skipped(uses[index]);
    for (std::size_t index = needed_; index < std::min(due, read_); ++index) {
      if (uses[index].forecast == Forecast::Skipped) reader_->give_up(name_of(*now_.track, uses[index]));
    }
    if (marker == 0 || released || due > needed_) issue(due);
    for (bool hooked = false; needed_ < due; ++needed_) hand_over(uses[needed_], hooked);
    if (marker_ < now_.pass->markers) return;
    issued_ -= uses.size();
    if (reader_) read_ -= uses.size();
    if (last_pass_) end_stage();
  }

  void end_stage() {
    Track& track = *now_.track;
    if (!track.open || workload_.stages.size() == 1) return;
    if (std::exchange(has_guessed_, false)) {  // nothing has waited for those uploads
      builder_.emit(op::RecordEvent{computed_, copy_});
      builder_.emit(op::StreamWait{kComputeStream, computed_});
    }
    for (const auto& [group, slot] : std::exchange(track.kept_slots, {})) drop(track, group, *slot);
    std::ranges::fill(track.kept, KeptState::Away);
    track.open = false;
    if (track.arena.valid()) builder_.emit(op::Free{track.arena});
    // Otherwise the next stage's inputs would settle in these blocks and keep them.
    if (track.arena.valid() || track.activations.valid()) builder_.emit(op::EmptyCache{});
  }

  void describe(State& state) const {
    state.insert(state.end(), {static_cast<std::int64_t>(issued_), must_wait_, has_guessed_, staging_turn_});
    state.push_back(static_cast<std::int64_t>(read_));
    if (reader_) reader_->describe(state);
    for (const Track& track : tracks_) {
      state.push_back(track.open);
      for (const KeptState kept : track.kept) state.push_back(static_cast<std::int64_t>(kept));
    }
  }

 private:
  Storage declare(const std::vector<TensorId>& tensors, BufferId arena, Bytes offset) {
    Buffer buffer = buffer_for(workload_, tensors, Place::Device);
    buffer.inside = arena;
    if (arena.valid()) buffer.offset = offset;
    return std::make_shared<const Block>(Block{builder_.declare(std::move(buffer))});
  }

  BufferId declare_arena(const std::string& name, Bytes bytes) {
    return plan_.arena && bytes > Bytes(0) ? builder_.declare({.name = name, .bytes = arena_size(bytes)})
                                           : BufferId();
  }

  void upload_residents() {
    std::vector<TensorId> tensors;
    for (const Track& track : tracks_)
      tensors.insert(tensors.end(), track.layout.resident.begin(), track.layout.resident.end());
    Bytes size;
    for (const TensorId tensor : tensors) size += slot_size(workload_.tensors[tensor].bytes);
    const BufferId arena = declare_arena("resident weights", size);
    if (arena.valid()) builder_.emit(op::Allocate{arena});
    Bytes offset;
    for (const TensorId tensor : tensors) {
      const Storage target = declare({tensor}, arena, offset);
      offset += slot_size(workload_.tensors[tensor].bytes);
      const Storage source =
          in_files_[tensor] ? read_files({tensor}, Place::Pageable) : weights_.variable(tensor)->data;
      builder_.emit(op::Allocate{target->buffer});
      builder_.emit(op::Copy{source->buffer, target->buffer});
      point({tensor}, target);
    }
  }

  void pack(Track& track) {
    track.kept.assign(track.layout.groups.size(), KeptState::Away);
    track.arena = declare_arena("buffer of " + track.name, track.layout.arena);
    if (const Bytes bytes = track.plan->activations; bytes > Bytes(0))
      track.activations =
          builder_.declare({.name = "room for the activations of " + track.name, .bytes = bytes});
    for (const WeightGroup& group : track.layout.groups) {
      Storage& packed = track.packed.emplace_back();
      if (group.home != Home::Disk) {
        packed = builder_.allocate(group.tensors,
                                   group.home == Home::Pinned ? Place::PinnedPacked : Place::Pageable);
      }
      std::vector<BufferId>& sources = track.sources.emplace_back();
      if (packed) sources.push_back(packed->buffer);
      for (const TensorId tensor : group.tensors) {
        const Storage& loaded = weights_.variable(tensor)->data;
        if (packed) {
          builder_.emit(op::HostCopy{loaded->buffer, packed->buffer});
        } else {
          files_[tensor] = loaded;
          sources.push_back(loaded->buffer);
        }
        point({tensor}, nullptr);
      }
    }
  }

  void set_up_staging() {
    Bytes least;
    bool is_needed = false;
    for (const Track& track : tracks_) {
      for (const WeightGroup& group : track.layout.groups) {
        if (group.home == Home::Pinned) continue;
        is_needed = plan_.staging;
        least = std::max(least, bytes_of(workload_, group.tensors));
      }
    }
    if (!is_needed) return;
    if (plan_.read_ahead == Bytes(0)) {
      for (EventId& event : staged_) builder_.emit(op::RecordEvent{event = builder_.new_event(), copy_});
    } else if (plan_.read_ahead >= least) {
      reader_.emplace(builder_, plan_.read_ahead);
    } else {
      throw InputError(fmt::format(
          "read_ahead is {} bytes, too small for the largest group that is not pinned; {} bytes work",
          plan_.read_ahead.count(), least.count()));
    }
  }

  Storage read_files(const std::vector<TensorId>& tensors, Place place) {
    Storage target = builder_.allocate(tensors, place);
    for (const TensorId tensor : tensors) builder_.emit(op::HostCopy{files_[tensor]->buffer, target->buffer});
    return target;
  }

  void point(const std::vector<TensorId>& tensors, const Storage& data) {
    builder_.work({.tensors = static_cast<std::int32_t>(tensors.size())});
    for (const TensorId tensor : tensors) weights_.variable(tensor)->data = data;
  }

  Turn first_of_next_stage() {
    if (stage_ == &workload_.stages.back()) return {};
    const Stage& next = *(stage_ + 1);
    Track& track = tracks_[next.component];
    if (!track.plan->early || next.component == stage_->component) return {};
    return {&track, &track.layout.passes.at(next.passes.front())};
  }

  void open(Track& track) {
    if (std::exchange(track.open, true)) return;
    if (track.arena.valid()) builder_.emit(op::Allocate{track.arena});
    if (track.activations.valid()) {
      builder_.emit(op::Allocate{track.activations});
      builder_.emit(op::Free{track.activations});
    }
    must_wait_ = true;  // the memory may have held activations
  }

  const Slot& slot_of(Track& track, const Use& use) {
    const Bytes offset = use.kept ? track.layout.kept_offsets[use.group] : use.offset;
    Slot& slot = track.slots[{use.group, use.occurrence, offset}];
    if (!slot.memory)
      slot = {declare(track.layout.groups[use.group].tensors, track.arena, offset), builder_.new_event()};
    return slot;
  }

  // Uploads go in the order of need, on into the next pass. The first `due` uses are needed by now.
  void issue(std::size_t due) {
    for (;; ++issued_) {
      if (reader_) read_ahead(due);
      const Upcoming next = upcoming(issued_);
      if (next.use == nullptr) return;
      Track& track = *next.track;
      const Use& use = *next.use;
      if (use.kept && track.kept[use.group] != KeptState::Away) continue;
      if (use.forecast == Forecast::Skipped && issued_ < due) continue;
      if (use.forecast == Forecast::Unforeseen && issued_ >= due) return;
      if (track.plan->depth && issued_ >= due + static_cast<std::size_t>(*track.plan->depth)) return;
      if (!use.kept && !track.ring.has_room(use)) return;
      upload(track, use);
    }
  }

  // Counts the uses of this pass, then those of the next.
  [[nodiscard]] Upcoming upcoming(std::size_t position) const {
    const bool later = position >= now_.pass->uses.size();
    const Turn& turn = later ? next_ : now_;
    const std::size_t index = later ? position - now_.pass->uses.size() : position;
    if (turn.track == nullptr || index == turn.pass->uses.size()) return {};
    return {turn.track, &turn.pass->uses[index]};
  }

  [[nodiscard]] bool is_read_ahead(const Track& track, const Use& use) const {
    return reader_ && track.layout.groups[use.group].home != Home::Pinned;
  }

  [[nodiscard]] ReadAhead::Name name_of(const Track& track, const Use& use) const {
    return {ComponentId(&track - tracks_.data()), use.group, use.occurrence};
  }

  // Reads go in the order of the uploads, as far ahead of them as the ring allows.
  void read_ahead(std::size_t due) {
    for (;; ++read_) {
      const auto [track, use] = upcoming(read_);
      if (use == nullptr) return;
      if (!is_read_ahead(*track, *use)) continue;
      if (use->kept && track->kept[use->group] != KeptState::Away) continue;
      if (use->forecast == Forecast::Skipped && read_ < due) continue;
      if (use->forecast == Forecast::Unforeseen && read_ >= due) return;
      const ReadAhead::Name name = name_of(*track, *use);
      if (!reader_->read(name, track->layout.groups[use->group].tensors, track->sources[use->group])) return;
    }
  }

  void upload(Track& track, const Use& use) {
    open(track);
    if (std::exchange(must_wait_, false) || track.plan->depth) {
      builder_.emit(op::RecordEvent{computed_, kComputeStream});
      builder_.emit(op::StreamWait{copy_, computed_});
    }
    const Slot& slot = slot_of(track, use);
    if (use.kept) {
      track.kept[use.group] = KeptState::Issued;
      track.kept_slots[use.group] = &slot;
    } else {
      track.ring.take(use);
    }

    const WeightGroup& group = track.layout.groups[use.group];
    if (is_read_ahead(track, use)) return copy(reader_->take(name_of(track, use), copy_, slot.arrived), slot);
    const bool staged = group.home != Home::Pinned && plan_.staging;
    if (staged) builder_.emit(op::HostWaitEvent{staged_[staging_turn_]});  // so two blocks are enough
    Storage source = track.packed[use.group];
    if (group.home == Home::Disk) {
      source = read_files(group.tensors, staged ? Place::Pinned : Place::Pageable);
    } else if (staged) {
      source = builder_.pin(source);
    }
    copy(source->buffer, slot);
    if (staged)
      builder_.emit(op::RecordEvent{staged_[std::exchange(staging_turn_, 1 - staging_turn_)], copy_});
  }

  void copy(BufferId source, const Slot& slot) {
    builder_.emit(op::Allocate{slot.memory->buffer, copy_});
    builder_.emit(op::Copy{source, slot.memory->buffer, copy_, false});
    builder_.emit(op::RecordEvent{slot.arrived, copy_});
  }

  void abandon_if_skipped(const Use& use) {
    if (use.forecast != Forecast::Skipped) return;
    has_guessed_ = true;
    if (use.kept) return;
    now_.track->ring.give_back(use);
    builder_.emit(op::Free{slot_of(*now_.track, use).memory->buffer});
  }

  // One hook is paid for each marker that waits. That covers its partner, which releases.
  void hand_over(const Use& use, bool& hooked) {
    Track& track = *now_.track;
    if (use.forecast == Forecast::Skipped) return;
    if (!use.kept) {
      in_use_.push_back(&use);
    } else if (std::exchange(track.kept[use.group], KeptState::Present) == KeptState::Present) {
      return;
    }
    if (!std::exchange(hooked, true)) builder_.work({.hooks = 1});
    const Slot& slot = slot_of(track, use);
    point(track.layout.groups[use.group].tensors, slot.memory);
    if (is_read_ahead(track, use)) reader_->wait_for(name_of(track, use));
    builder_.emit(op::StreamWait{kComputeStream, slot.arrived});
  }

  bool release(std::int32_t marker) {
    const auto ends = [&](const Use* use) { return use->release == marker; };
    for (const Use* use : in_use_) {
      if (!ends(use)) continue;
      now_.track->ring.give_back(*use);
      drop(*now_.track, use->group, slot_of(*now_.track, *use));
    }
    return std::erase_if(in_use_, ends) > 0;
  }

  void drop(Track& track, std::int32_t group, const Slot& slot) {
    point(track.layout.groups[group].tensors, nullptr);
    builder_.emit(op::Free{slot.memory->buffer});
    must_wait_ = true;
  }

  const Plan& plan_;
  const Workload& workload_;
  Builder& builder_;
  Weights& weights_;
  const StreamId copy_;
  const EventId computed_;
  const Table<TensorId, char> in_files_;
  Table<TensorId, Storage> files_;  // where loading left the tensors that are read from there
  Table<ComponentId, Track> tracks_;
  std::array<EventId, 2> staged_;  // the last two uploads from staging blocks
  std::int64_t staging_turn_ = 0;
  std::optional<ReadAhead> reader_;

  Markers markers_{workload_};
  const Stage* stage_ = nullptr;
  Turn now_;
  Turn next_;
  bool last_pass_ = false;
  std::int32_t marker_ = 0;
  std::size_t needed_ = 0;  // uses of this pass
  std::size_t issued_ = 0;  // uses of this pass, then of the next
  std::size_t read_ = 0;    // likewise; 0 without a reader
  std::vector<const Use*> in_use_;
  bool has_guessed_ = false;  // an upload of this stage was for a module that the pass then skipped
  bool must_wait_ = true;     // memory was given back since the copy stream last waited for compute
};

Hooks hooks_of(const std::shared_ptr<Runner>& runner, bool sets_up) {
  Hooks hooks{.begin_stage = [runner](const Stage& stage) { runner->begin_stage(stage); },
              .begin_pass = [runner](const PassStart& start) { runner->begin_pass(start); },
              .before_forward = [runner](ModuleId module) { runner->enter(module); },
              .after_forward = [runner](ModuleId module) { runner->exit(module); },
              .end_stage = [runner] { runner->end_stage(); },
              .describe = [runner](State& state) { runner->describe(state); }};
  if (sets_up) hooks.set_up = [runner] { runner->set_up(); };
  return hooks;
}

}  // namespace
}  // namespace planning

Program lower_plan(const Workload& workload, const Plan& plan) {
  Program program;
  if (plan.placed) {
    program = lower_placement(workload, placement_of(workload, *plan.placed));
  } else if (plan.policy.empty()) {
    std::weak_ptr<planning::Runner> shared;  // only the hooks own it, because it must not outlive the builder
    program = lower_with(workload, [&](Builder& builder, Weights& weights, ComponentId) {
      if (const auto runner = shared.lock()) return planning::hooks_of(runner, false);
      const auto runner = std::make_shared<planning::Runner>(plan, builder, weights);
      shared = runner;
      return planning::hooks_of(runner, true);
    });
    const Table<TensorId, char> in_files = planning::tensors_in_files(workload, plan);
    for (const BufferId id : program.loaded) {
      Buffer& buffer = program.buffers[id];
      if (in_files[buffer.tensors.front()]) buffer.place = Place::Disk;
    }
  } else {
    program = lower(workload, plan.policy);
    program.notes.push_back("the plan is the policy " + program.schedule);
  }
  program.schedule = "plan";
  program.policy = "plan";
  return program;
}

}  // namespace offsim
