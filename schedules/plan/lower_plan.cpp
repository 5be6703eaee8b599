#include <algorithm>
#include <map>
#include <memory>
#include <tuple>

#include "offsim/schedules/lower.hpp"
#include "offsim/schedules/plan/component_layout.hpp"
#include "offsim/schedules/plan/sources.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/varying/varying.hpp"

// Everything after the set-up hangs on a module's entry or exit, so hooks can run it on a real model.
namespace offsim {
namespace planning {
namespace {

// Not where step caches or routers decide which modules are called.
bool knows_paths(const Workload& workload, const Plan& plan) {
  const bool has_lists =
      workload.mixture && std::ranges::any_of(workload.mixture->layers,
                                              [](const ExpertLayer& layer) { return layer.fused.empty(); });
  return plan.is_for_hooks || !(has_lists || is_decided_at_run_time(workload));
}

// Where one use of a group lands, and the event that says it has.
struct Slot {
  Storage memory;
  EventId arrived;
};

// A component's layout, and what changes while it runs.
struct Track {
  ComponentId id;
  const ComponentPlan* plan = nullptr;
  ComponentLayout layout;
  Ring ring;
  std::vector<KeptState> kept;
  std::map<std::int32_t, const Slot*> kept_slots;
  std::map<std::tuple<std::int32_t, std::int32_t, Bytes>, Slot> slots;
  BufferId arena;
  BufferId activations;
  bool open = false;
};

struct Call {
  Track* track = nullptr;  // null: nothing follows, or it may not start yet
  const PassUses* pass = nullptr;
  Phase phase;
};

struct Upcoming {
  Track* track = nullptr;
  const Use* use = nullptr;  // null: no more are known
  bool is_there = false;     // it needs no upload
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
        sources_(plan, builder, weights, copy_) {
    for (const ComponentId id : workload_.components.ids()) {
      const ComponentPlan& own = plan.components[id];
      tracks_.add({id, &own, lay_out(workload_, id, own, plan.arena, knows_paths(workload_, plan)),
                   Ring(own.buffer, streams_into_arena(own, plan.arena))});
    }
  }

  void set_up() {
    sources_.load();
    upload_residents();
    for (Track& track : tracks_) prepare(track);
    sources_.start_staging();
    if (workload_.stages.size() == 1) open(tracks_[workload_.stages.front().component]);
  }

  void begin_stage(const Stage& stage) { stage_ = &stage; }

  void begin_pass(const PassStart& start) {
    Track& track = tracks_[stage_->component];
    const std::int32_t period = track.plan->period;
    last_pass_ = !start.next.valid();
    now_ = {&track, &track.layout.passes.at(start.pass), Phase(start.index, period, last_pass_)};
    next_ = last_pass_
                ? first_of_next_stage()
                : Call{&track, &track.layout.passes.at(start.next), Phase(start.index + 1, period, false)};
    in_period_ = static_cast<std::int64_t>(start.index % period);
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
      if (uses[index].forecast == Forecast::Skipped)
        sources_.reader()->give_up(name_of(*now_.track, uses[index]));
    }
    if (marker == 0 || released || due > needed_) issue(due);
    for (bool hooked = false; needed_ < due; ++needed_) hand_over(uses[needed_], hooked);
    if (marker_ < now_.pass->markers) return;
    issued_ -= uses.size();
    if (sources_.reader() != nullptr) read_ -= uses.size();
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
    if (plan_.arena || track.activations.valid()) builder_.emit(op::EmptyCache{});
  }

  void describe(State& state) const {
    state.insert(state.end(), {static_cast<std::int64_t>(issued_), must_wait_, has_guessed_, in_period_});
    state.push_back(static_cast<std::int64_t>(read_));
    sources_.describe(state);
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
      const Storage source = sources_.of_resident(tensor);
      builder_.emit(op::Allocate{target->buffer});
      builder_.emit(op::Copy{source->buffer, target->buffer});
      point({tensor}, target);
    }
  }

  void prepare(Track& track) {
    const std::string& name = workload_.components[track.id].name;
    track.kept.assign(track.layout.groups.size(), KeptState::Away);
    if (streams_into_arena(*track.plan, plan_.arena))
      track.arena = declare_arena("buffer of " + name, track.layout.arena);
    if (const Bytes bytes = track.plan->activations; bytes > Bytes(0))
      track.activations = builder_.declare({.name = "room for the activations of " + name, .bytes = bytes});
    sources_.pack(track.id, track.layout.groups);
  }

  void point(const std::vector<TensorId>& tensors, const Storage& data) {
    builder_.work({.tensors = static_cast<std::int32_t>(tensors.size())});
    for (const TensorId tensor : tensors) weights_.variable(tensor)->data = data;
  }

  Call first_of_next_stage() {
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
      if (sources_.reader() != nullptr) read_ahead(due);
      const Upcoming next = upcoming(issued_);
      if (next.use == nullptr) return;
      if (next.is_there) continue;
      Track& track = *next.track;
      const Use& use = *next.use;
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
    const Call& call = later ? next_ : now_;
    const std::size_t index = later ? position - now_.pass->uses.size() : position;
    if (call.track == nullptr || index == call.pass->uses.size()) return {};
    const Use& use = call.pass->uses[index];
    return {call.track, &use,
            use.kept ? call.track->kept[use.group] != KeptState::Away : call.phase.inherits(use)};
  }

  static ReadAhead::Name name_of(const Track& track, const Use& use) {
    return {track.id, use.group, use.occurrence};
  }

  // Reads go in the order of the uploads, as far ahead of them as the ring allows.
  void read_ahead(std::size_t due) {
    for (;; ++read_) {
      const auto [track, use, is_there] = upcoming(read_);
      if (use == nullptr) return;
      if (is_there || !sources_.is_read_ahead(track->id, use->group)) continue;
      if (use->forecast == Forecast::Skipped && read_ < due) continue;
      if (use->forecast == Forecast::Unforeseen && read_ >= due) return;
      if (!sources_.read(name_of(*track, *use))) return;
    }
  }

  void upload(Track& track, const Use& use) {
    open(track);
    // A pooled block may have held an activation that a queued kernel still reads.
    if (std::exchange(must_wait_, false) || track.plan->depth || track.plan->pooled) {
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
    sources_.upload(name_of(track, use), slot.memory->buffer, track.plan->pooled ? kComputeStream : copy_,
                    slot.arrived);
  }

  void abandon_if_skipped(const Use& use) {
    if (use.forecast != Forecast::Skipped) return;
    has_guessed_ = true;
    if (use.kept) return;
    now_.track->ring.give_back(use);
    const Slot& slot = slot_of(*now_.track, use);
    if (now_.track->plan->pooled) builder_.emit(op::StreamWait{kComputeStream, slot.arrived});
    builder_.emit(op::Free{slot.memory->buffer});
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
    if (now_.phase.inherits(use)) return;
    const Slot& slot = slot_of(track, use);
    point(track.layout.groups[use.group].tensors, slot.memory);
    if (sources_.is_read_ahead(track.id, use.group)) sources_.reader()->wait_for(name_of(track, use));
    builder_.emit(op::StreamWait{kComputeStream, slot.arrived});
  }

  bool release(std::int32_t marker) {
    const auto ends = [&](const Use* use) { return use->release == marker; };
    for (const Use* use : in_use_) {
      if (!ends(use) || now_.phase.passes_on(*use)) continue;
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
  Sources sources_;
  Table<ComponentId, Track> tracks_;

  Markers markers_{workload_};
  const Stage* stage_ = nullptr;
  Call now_;
  Call next_;
  std::int64_t in_period_ = 0;  // of the groups' turns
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
