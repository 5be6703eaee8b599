#include "offsim/workloads/compile/fusion.hpp"

#include <algorithm>
#include <map>

namespace offsim {
namespace {

// Inductor calls these, and custom operators, as they are.
bool stays_unfused(const Kernel& kernel) {
  static const std::set<std::string_view> kLibraryCalls{
      "nonzero", "masked_select", "bincount", "sort", "topk", "_unique2", "multinomial", "repeat_interleave"};
  const bool is_light = kernel.kind == KernelKind::Norm || kernel.kind == KernelKind::Elementwise;
  return !is_light || kernel.flops > 0 || kernel.shape.empty() || kLibraryCalls.contains(kernel.op) ||
         kernel.op.find("::") != std::string::npos;
}

// Gives each activation the lowest slot that is free, as a recording does.
void reuse_slots(std::vector<Step>& steps) {
  std::map<std::int32_t, std::int32_t> live;
  std::set<std::int32_t> idle;
  for (Step& step : steps) {
    if (auto* allocate = std::get_if<step::Allocate>(&step)) {
      const auto slot =
          idle.empty() ? static_cast<std::int32_t>(live.size()) : idle.extract(idle.begin()).value();
      live[allocate->slot] = slot;
      allocate->slot = slot;
    } else if (auto* free = std::get_if<step::Free>(&step)) {
      free->slot = live.extract(free->slot).mapped();
      idle.insert(free->slot);
    }
  }
}

class Fuser {
 public:
  Fuser(const Workload& workload, const Pass& pass, const KernelStore& store)
      : workload_(workload), store_(store), steps_(pass.steps), places_(steps_.size()) {
    for (const Module& module : workload.modules) {
      if (module.kind == ModuleKind::List) blocks_.insert(module.children.begin(), module.children.end());
    }
    name_slots_by_position();
  }

  std::vector<Step> run(const std::set<ModuleId>& regions, const CompileSettings& settings) {
    int depth = settings.mode == CompileMode::Full ? 1 : 0;
    std::vector<Frame> frames(1);
    const auto cross = [&](ModuleId module, int direction) {
      const bool is_region = regions.contains(module);
      if (is_region || reads_weights_ || could_be_hooked(module)) close_group();
      if (is_region) depth += direction;
    };
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      std::visit(Overloaded{[&](const step::Enter& enter) {
                              cross(enter.module, 1);
                              frames.push_back(
                                  {.may_fall_back = !settings.fullgraph && loops_over_experts(enter.module)});
                            },
                            [&](const step::Exit& exit) {
                              cross(exit.module, -1);
                              frames.pop_back();
                            },
                            [&](const step::Sync&) {
                              close_group();
                              frames.back().is_eager = frames.back().may_fall_back;
                            },
                            [&](const step::Run& run) {
                              if (frames.back().is_eager) return close_group();
                              if (depth > 0) add_to_group(index, run);
                            },
                            [](const auto&) {}},
                 steps_[index]);
    }
    close_group();
    return remaining_steps();
  }

 private:
  // What is known about, and done to, the step at one position.
  struct Position {
    std::size_t freed_at = 0;  // of an allocation
    bool dropped = false;
    std::vector<Step> followers;
  };

  // Dynamo cannot resume after a break inside a loop, so the rest of that function runs eagerly. The modules
  // that it calls are still compiled.
  struct Frame {
    bool may_fall_back = false;
    bool is_eager = false;
  };

  [[nodiscard]] bool loops_over_experts(ModuleId module) const {
    return std::ranges::any_of(workload_.modules[module].children, [&](ModuleId child) {
      return workload_.modules[child].kind == ModuleKind::List &&
             workload_.modules[child].name.ends_with("experts");
    });
  }

  // Moving a free past a later allocation must not make two activations share a slot.
  void name_slots_by_position() {
    std::map<std::int32_t, std::int32_t> allocated_at;
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      if (auto* allocate = std::get_if<step::Allocate>(&steps_[index])) {
        allocated_at[allocate->slot] = static_cast<std::int32_t>(index);
        allocate->slot = static_cast<std::int32_t>(index);
      } else if (auto* free = std::get_if<step::Free>(&steps_[index])) {
        free->slot = allocated_at.at(free->slot);
        places_[free->slot].freed_at = index;
      }
    }
  }

  [[nodiscard]] bool could_be_hooked(ModuleId module) const {
    const Module& found = workload_.modules[module];
    return !found.tensors.empty() || (blocks_.contains(module) && !found.children.empty());
  }

  [[nodiscard]] const step::Run& run_at(std::size_t index) const {
    return std::get<step::Run>(steps_[index]);
  }

  void add_to_group(std::size_t index, const step::Run& run) {
    const bool alone = stays_unfused(workload_.kernels[run.kernel]);
    if (alone) close_group();
    group_.push_back(index);
    reads_weights_ = reads_weights_ || !run.reads.empty();
    if (alone) close_group();
  }

  // A recording has no data flow, but a result that is freed before the next kernel outside the group
  // can only have been read inside it.
  Bytes drop_intermediates() {
    std::size_t next_run = group_.back() + 1;
    while (next_run < steps_.size() && !std::holds_alternative<step::Run>(steps_[next_run])) ++next_run;
    Bytes dropped;
    for (std::size_t member = 0; member + 1 < group_.size(); ++member) {
      for (std::size_t index = group_[member]; index-- > 0;) {
        const auto* result = std::get_if<step::Allocate>(&steps_[index]);
        if (result == nullptr) break;
        Position& place = places_[index];
        if (place.freed_at > next_run) continue;
        place.dropped = places_[place.freed_at].dropped = true;
        dropped += result->bytes;
      }
    }
    return dropped;
  }

  // The fused kernel runs in its last member's place, and needs all its inputs until then.
  void postpone_frees() {
    for (std::size_t index = group_.front(); index < group_.back(); ++index) {
      if (places_[index].dropped || !std::holds_alternative<step::Free>(steps_[index])) continue;
      places_[index].dropped = true;
      places_[group_.back()].followers.push_back(steps_[index]);
    }
  }

  [[nodiscard]] Kernel fused_kernel(Bytes intermediates) const {
    const Kernel& last = workload_.kernels[run_at(group_.back()).kernel];
    if (stays_unfused(last)) return last;
    Bytes eager_bytes;
    Bytes smallest = last.bytes;
    Nanoseconds eager_time;
    bool all_measured = true;
    for (const std::size_t index : group_) {
      const Kernel& member = workload_.kernels[run_at(index).kernel];
      eager_bytes += member.bytes;
      smallest = std::min(smallest, member.bytes);
      eager_time += member.measured.value_or(Nanoseconds());
      all_measured = all_measured && member.measured;
    }
    // Each intermediate was written once and read at least once.
    Kernel fused{.op = "fused " + last.op,
                 .dtype = last.dtype,
                 .shape = {last.shape.front()},
                 .bytes = std::max(eager_bytes - intermediates * 2, smallest)};
    if (last.kind == KernelKind::Norm)
      fused.shape.front() = (Bytes(last.shape.front()) * last.shape.back()).count();
    if (all_measured) {
      const double share = eager_bytes > Bytes(0) ? fused.bytes.real() / eager_bytes.real() : 1;
      fused.measured = Nanoseconds::rounded(eager_time.real() * share);
    }
    return fused;
  }

  void close_group() {
    if (group_.empty()) return;
    KernelOrigin origin{.operators = std::ssize(group_)};
    std::vector<TensorId> reads;
    std::int32_t cache = kNoCache;
    for (const std::size_t index : group_) {
      const step::Run& member = run_at(index);
      cache = std::max(cache, member.cache);
      const Kernel& kernel = workload_.kernels[member.kernel];
      for (const char letter : kernel.op) origin.code = mix_hash(origin.code, letter);
      for (const std::int64_t size : kernel.shape) origin.shape = mix_hash(origin.shape, size);
      for (const TensorId tensor : member.reads) {
        origin.code = mix_hash(origin.code, workload_.tensors[tensor].elements);
        if (std::ranges::count(reads, tensor) == 0) reads.push_back(tensor);
      }
      places_[index].dropped = index != group_.back();
    }
    const Kernel kernel = fused_kernel(drop_intermediates());
    postpone_frees();
    steps_[group_.back()] = step::Run{store_(kernel, origin), std::move(reads), cache};
    group_.clear();
    reads_weights_ = false;
  }

  std::vector<Step> remaining_steps() {
    std::vector<Step> kept;
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      if (!places_[index].dropped) kept.push_back(std::move(steps_[index]));
      kept.insert(kept.end(), places_[index].followers.begin(), places_[index].followers.end());
    }
    reuse_slots(kept);
    return kept;
  }

  const Workload& workload_;
  const KernelStore& store_;
  std::vector<Step> steps_;
  std::vector<Position> places_;
  std::set<ModuleId> blocks_;
  std::vector<std::size_t> group_;  // the positions of the kernels that are to become one
  bool reads_weights_ = false;      // then the group must not leave the module that reads them
};

}  // namespace

Pass fuse_pass(const Workload& workload, const Pass& pass, const std::set<ModuleId>& regions,
               const CompileSettings& settings, const KernelStore& store) {
  Pass fused = pass;
  fused.steps = Fuser(workload, pass, store).run(regions, settings);
  return fused;
}

}  // namespace offsim
