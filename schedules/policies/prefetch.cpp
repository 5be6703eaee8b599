#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>
#include <span>

#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/policies/division.hpp"
#include "offsim/schedules/policies/prefetch_plan.hpp"
#include "offsim/schedules/policy.hpp"

// The general form: while one group of blocks runs, the next `depth` groups arrive from pinned memory.
namespace offsim::prefetch {
namespace {

constexpr std::int64_t kMostStreams = 8;

// A group whose upload is queued or done.
struct Upload {
  std::vector<Storage> buffers;  // one for each tensor, or one for all
  EventId arrived;
  const Group* group = nullptr;
};

class Prefetcher {
 public:
  explicit Prefetcher(const Target& target)
      : builder_(target.builder),
        weights_(target.weights),
        plans_(plan_passes(builder_.workload(), target.component, target.options.count("group"),
                           target.options.count("resident"))),
        depth_(target.options.count("depth")),
        wrap_(target.options.flag("wrap")),
        flat_(target.options.flag("flat")),
        host_waits_(target.options.text("wait") == "host"),
        shares_device_(builder_.workload().components.size() > 1),
        computed_(builder_.new_event()),
        pinned_alone_(builder_.workload().tensors.size()) {
    const std::int64_t streams = target.options.count("streams");
    for (std::int64_t index = 1; index <= streams; ++index) {
      streams_.push_back(builder_.stream(streams == 1 ? "copy" : "copy " + std::to_string(index)));
    }
  }

  void set_up() {
    std::vector<TensorId> resident;
    std::vector<std::vector<TensorId>> layouts;
    for (const auto& entry : plans_) {
      resident.insert(resident.end(), entry.second.resident.begin(), entry.second.resident.end());
      streams_anything_ |= !entry.second.groups.empty();
      for (const Group& group : entry.second.groups) {
        for_each_layout(group, [&](Layout layout) { layouts.emplace_back(layout.begin(), layout.end()); });
      }
    }
    sort_distinct(resident);
    for (const TensorId tensor : resident) {
      if (shares_device_) {
        layouts.push_back({tensor});
      } else {
        assign(tensor, builder_.upload(weights_.variable(tensor)->data, kComputeStream, true));
      }
    }
    sort_distinct(layouts);
    pin(layouts);
  }

  void begin_stage(const Stage& stage) {
    if (!shares_device_) return;
    for (const PassId pass : std::set<PassId>(stage.passes.begin(), stage.passes.end())) {
      const std::vector<TensorId>& resident = plans_.at(pass).resident;
      stage_resident_.insert(stage_resident_.end(), resident.begin(), resident.end());
    }
    sort_distinct(stage_resident_);
    for (const TensorId tensor : stage_resident_) {
      assign(tensor, builder_.upload(pinned_alone_[tensor], kComputeStream, false));
    }
  }

  void begin_pass(const PassStart& start) {
    const std::vector<Group>& groups = plans_.at(start.pass).groups;
    // After a pass that skipped every group, the first ones are still waiting.
    const auto is_same = [](const Upload& upload, const Group& group) {
      return upload.group->tensors == group.tensors;
    };
    const bool still_wait = running_ == 0 && uploads_.size() <= groups.size() &&
                            std::equal(uploads_.begin(), uploads_.end(), groups.begin(), is_same);
    if (groups_ != nullptr && !still_wait) drop_until(groups_->size());
    groups_ = &groups;
    next_groups_ = wrap_ && start.next.valid() ? &plans_.at(start.next).groups : nullptr;
    running_ = 0;
    boundary_ = 0;
    if (depth_ == 0 || !streams_anything_) return;
    if (start.first_of_stage || !wrap_) hold_uploads_for_compute();
    upload_until(depth_);
  }

  void before_forward() {
    const std::size_t boundary = boundary_++;
    std::size_t next = running_;
    while (next < groups_->size() && (*groups_)[next].skipped) ++next;
    if (next == groups_->size() || (*groups_)[next].first_entry != boundary) return;
    drop_until(next);
    builder_.work({.hooks = 1});
    if (depth_ == 0) hold_uploads_for_compute();
    upload_until(depth_ + 1);

    const Upload& upload = uploads_.front();
    const std::vector<TensorId>& tensors = (*groups_)[running_].tensors;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      assign(tensors[index], upload.buffers[flat_ ? 0 : index]);
    }
    builder_.emit(host_waits_ ? Op(op::HostWaitEvent{upload.arrived})
                              : Op(op::StreamWait{kComputeStream, upload.arrived}));
  }

  void after_forward() {
    const std::size_t boundary = boundary_++;
    if (running_ == groups_->size() || (*groups_)[running_].last_exit != boundary) return;
    if ((*groups_)[running_].skipped) return;
    if (depth_ > 0) hold_uploads_for_compute();  // the next upload may get this group's memory
    for (const TensorId tensor : (*groups_)[running_].tensors) assign(tensor, nullptr);
    uploads_.pop_front();
    ++running_;
  }

  void end_stage() {
    drop_until(groups_->size());
    for (const TensorId tensor : std::exchange(stage_resident_, {})) assign(tensor, nullptr);
  }

  void describe(State& state) const {
    const std::size_t left_over = groups_ == nullptr ? 0 : groups_->size() - running_;
    state.push_back(static_cast<State::value_type>(left_over));
    for (const Upload& upload : uploads_) {
      state.push_back(upload.arrived.index);
      for (const Storage& buffer : upload.buffers) state.push_back(buffer->buffer.index);
    }
  }

 private:
  using Layout = std::span<const TensorId>;  // of one buffer

  template <class Visit>
  void for_each_layout(const Group& group, const Visit& visit) const {
    if (flat_) return visit(Layout(group.tensors));
    for (const TensorId& tensor : group.tensors) visit(Layout(&tensor, 1));
  }

  Storage& pinned(Layout layout) {
    return layout.size() == 1 ? pinned_alone_[layout.front()]
                              : pinned_together_[{layout.begin(), layout.end()}];
  }

  void pin(const std::vector<std::vector<TensorId>>& layouts) {
    Table<TensorId, int> uses(pinned_alone_.size(), 0);
    for (const std::vector<TensorId>& layout : layouts) {
      for (const TensorId tensor : layout) ++uses[tensor];
    }
    if (std::ranges::any_of(uses, [](int count) { return count > 1; })) {
      builder_.note("prefetch with flat pins a weight once for each different group that reads it");
    }
    for (const std::vector<TensorId>& layout : layouts) {
      const Storage& packed = pinned(layout) = builder_.allocate(layout, Place::PinnedPacked);
      for (const TensorId tensor : layout) {
        builder_.emit(op::HostCopy{weights_.variable(tensor)->data->buffer, packed->buffer});
        if (--uses[tensor] == 0) assign(tensor, nullptr);
      }
    }
  }

  // Gives up the uploads for groups that the pass has skipped.
  void drop_until(std::size_t group) {
    for (; running_ < group; ++running_) {
      if (!uploads_.empty()) uploads_.pop_front();
    }
  }

  void assign(TensorId tensor, Storage data) {
    builder_.work({.tensors = 1});
    weights_.variable(tensor)->data = std::move(data);
  }

  // No later upload starts before the kernels launched so far have ended.
  void hold_uploads_for_compute() {
    builder_.emit(host_waits_ ? Op(op::HostWaitStream{kComputeStream})
                              : Op(op::RecordEvent{computed_, kComputeStream}));
  }

  [[nodiscard]] const Group* group_ahead(std::size_t distance) const {
    const std::size_t index = running_ + distance;
    if (index < groups_->size()) return &(*groups_)[index];
    if (next_groups_ == nullptr || index - groups_->size() >= next_groups_->size()) return nullptr;
    return &(*next_groups_)[index - groups_->size()];
  }

  // A window that reaches round to such a group waits until its first copy is dropped.
  [[nodiscard]] bool is_held(const Group& group) const {
    return std::ranges::any_of(uploads_,
                               [&](const Upload& upload) { return upload.group->tensors == group.tensors; });
  }

  void upload_until(std::size_t groups) {
    while (uploads_.size() < groups) {
      const Group* group = group_ahead(uploads_.size());
      if (group == nullptr || is_held(*group)) return;
      const std::size_t index = running_ + uploads_.size();
      const std::size_t position = index < groups_->size() ? index : index - groups_->size();
      const StreamId stream = streams_[position % streams_.size()];

      if (!host_waits_) builder_.emit(op::StreamWait{stream, computed_});
      Upload upload{.arrived = idle_event(position), .group = group};
      upload.buffers.reserve(flat_ ? 1 : group->tensors.size());
      for_each_layout(*group, [&](Layout layout) {
        upload.buffers.push_back(builder_.upload(pinned(layout), stream, false));
      });
      builder_.emit(op::RecordEvent{upload.arrived, stream});
      uploads_.push_back(std::move(upload));
    }
  }

  // Two events for each position, because this pass and the next can both have it in flight.
  EventId idle_event(std::size_t position) {
    while (events_.size() <= position) events_.push_back({builder_.new_event(), builder_.new_event()});
    const std::size_t in_this_pass = position - running_;
    const bool taken = position >= running_ && in_this_pass < uploads_.size() &&
                       uploads_[in_this_pass].arrived == events_[position][0];
    return events_[position][taken ? 1 : 0];
  }

  Builder& builder_;
  Weights& weights_;
  const std::map<PassId, PassPlan> plans_;
  const std::size_t depth_;
  const bool wrap_;
  const bool flat_;
  const bool host_waits_;
  const bool shares_device_;  // with other components, so resident weights stay only for their stage
  const EventId computed_;
  std::vector<StreamId> streams_;
  std::vector<std::array<EventId, 2>> events_;
  Table<TensorId, Storage> pinned_alone_;
  std::map<std::vector<TensorId>, Storage> pinned_together_;
  std::vector<TensorId> stage_resident_;
  bool streams_anything_ = false;

  const std::vector<Group>* groups_ = nullptr;
  const std::vector<Group>* next_groups_ = nullptr;  // with wrap, those of the next pass
  std::size_t running_ = 0;                          // the group that runs, or runs next
  std::size_t boundary_ = 0;
  std::deque<Upload> uploads_;  // from the running group on
};

Hooks hooks(const Target& target) {
  target.builder.load_on_host(target.component);
  const auto prefetcher = std::make_shared<Prefetcher>(target);
  return {.set_up = [prefetcher] { prefetcher->set_up(); },
          .begin_stage = [prefetcher](const Stage& stage) { prefetcher->begin_stage(stage); },
          .begin_pass = [prefetcher](const PassStart& start) { prefetcher->begin_pass(start); },
          .before_forward = [prefetcher](ModuleId) { prefetcher->before_forward(); },
          .after_forward = [prefetcher](ModuleId) { prefetcher->after_forward(); },
          .end_stage = [prefetcher] { prefetcher->end_stage(); },
          .describe = [prefetcher](State& state) { prefetcher->describe(state); }};
}

std::vector<Dial> dials(const Workload& workload, const Machine&) {
  const ComponentId main = main_component(workload);
  BlockList blocks;
  for (const BlockList& list : find_block_lists(workload, main))
    blocks.insert(blocks.end(), list.begin(), list.end());
  const Division division = divide(workload, main, blocks);
  std::vector<Bytes> resident{division.rest.bytes};
  for (const Unit& block : division.units) resident.push_back(resident.back() + block.bytes);
  const Bytes largest = largest_unit(division);
  const auto dial = [&](std::int64_t depth, Dial::Worth worth) {
    const auto at = [=](std::int64_t index) {
      return Setting{fmt::format("prefetch:depth={},wrap=true,flat=true,resident={}", depth, index),
                     std::min(resident.back(), resident[index] + largest * (depth + 1))};
    };
    return Dial{std::ssize(blocks), at, worth};
  };
  return {dial(2, Dial::Worth::Always), dial(1, Dial::Worth::IfCheap), dial(0, Dial::Worth::LastResort)};
}

}  // namespace
}  // namespace offsim::prefetch

namespace offsim {

Policy prefetch_policy() {
  return {
      .name = "prefetch",
      .help = "The general form: blocks at any depth stream from pinned memory while earlier ones run",
      .options =
          {count_option("group", "1", 1, kMaxModulesOrTensors, "Blocks that move together"),
           count_option("depth", "1", 0, kMaxModulesOrTensors,
                        "Groups in flight ahead of the running one; 0 overlaps nothing"),
           count_option("streams", "1", 1, prefetch::kMostStreams, "Copy streams, which take groups in turn"),
           count_option("resident", "0", 0, kMaxModulesOrTensors,
                        "Blocks that stay on the device: the first in running order"),
           {.name = "wrap", .default_value = "false", .help = "Prefetch into the stage's next pass"},
           {.name = "flat", .default_value = "false", .help = "One buffer and one copy for each group"},
           {.name = "wait",
            .kind = OptionKind::Choice,
            .default_value = "event",
            .help = "Whether streams wait for each other, or the host waits for them",
            .choices = {"event", "host"}}},
      .hooks = prefetch::hooks,
      .dials = prefetch::dials};
}

}  // namespace offsim
