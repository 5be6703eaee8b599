#include <algorithm>
#include <map>
#include <memory>
#include <memory_resource>
#include <unordered_set>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/schedules/module_tree.hpp"
#include "offsim/schedules/policies/diffusers/group.hpp"

// diffusers' apply_group_offloading: which groups it makes, and what their hooks do.
namespace offsim::diffusers {
namespace {

constexpr int kDeepestBlockModules = 300;  // well before Python's recursion limit

// The order in which the hooked modules under a root are entered, until that root first returns.
struct Trace {
  ModuleId first;
  ModuleId last;
  std::vector<ModuleId> entered;
};

struct Hook {
  std::shared_ptr<Group> group;  // none: the module has no hook
  Group* next = nullptr;
  ModuleId traced_by;            // the root whose tracker hook is on this module
  bool was_entered = false;      // in that root's trace
  ModuleId successor;            // there; the last one seen wins
  std::unique_ptr<Trace> trace;  // on a root that has not returned yet
};

using IsModule = Table<ModuleId, bool>;

class GroupOffloading {
 public:
  explicit GroupOffloading(const Target& target)
      : context_{target.builder, target.weights,
                 Config(target.builder.workload(), target.component, target.options)},
        config_(context_.config),
        workload_(target.builder.workload()),
        component_(workload_.components[target.component]),
        hooks_(workload_.modules.size()) {
    // Each call of apply_group_offloading makes its own stream, and so its own memory pool.
    const std::string name = workload_.components.size() == 1 ? "copy" : component_.name + " copy";
    if (config_.use_stream) stream_ = target.builder.stream(name);
  }

  void set_up() { config_.leaf_level ? group_leaves(component_.root) : group_blocks(component_.root, 0); }

  void before_forward(ModuleId module) {
    Hook& hook = hooks_[module];
    if (!hook.group) return;
    context_.builder.work({.hooks = 1 + (hook.traced_by.valid() ? 1 : 0) + (hook.trace ? 1 : 0)});
    if (hook.traced_by.valid()) extend_trace(hooks_[hook.traced_by], module);

    Group& group = *hook.group;
    if (group.onload_leader != module) return;
    if (!group.prefetched) {
      group.load();
    } else if (config_.release.has_fallback_load && group.first_parameter_is_on_host()) {
      group.load();
      group.wait_for_copies();
    }
    if (hook.next != nullptr) {
      hook.next->load();  // its opening wait is what makes `group` safe to read
    } else if (group.prefetched && config_.release.waits_for_last_group) {
      group.wait_for_copies();
    }
  }

  void after_forward(ModuleId module) {
    Hook& hook = hooks_[module];
    if (!hook.group) return;
    if (hook.group->offload_leader == module) hook.group->unload();
    if (hook.trace) fix_chain(hook);
  }

  void describe(State& state) const {
    for (const ModuleId module : hooks_.ids()) {
      const Hook& hook = hooks_[module];
      if (!hook.group) continue;
      if (hook.group->onload_leader == module) hook.group->describe(state);
      state.insert(state.end(),
                   {hook.next != nullptr ? hook.next->onload_leader.index : -1, hook.traced_by.index,
                    hook.was_entered, hook.successor.index, hook.trace != nullptr});
      if (hook.trace) state.insert(state.end(), {hook.trace->first.index, hook.trace->last.index});
    }
  }

 private:
  void group_blocks(ModuleId root, int depth) {
    if (depth > kDeepestBlockModules) {
      throw RejectedOptions("diffusers cannot follow block_modules this deep in " + component_.name +
                            "; name fewer of them");
    }
    std::vector<std::pair<std::vector<ModuleId>, std::shared_ptr<Group>>> runs;
    std::vector<ModuleId> unmatched;
    IsModule grouped(hooks_.size(), false);
    for (const ModuleId child : distinct_children(workload_.modules[root])) {
      const Module& module = workload_.modules[child];
      if (config_.block_modules.contains(short_name(module))) {
        group_blocks(child, depth + 1);
        grouped[child] = true;
      } else if (is_container(module)) {
        for (const std::vector<ModuleId>& run : cut_into_runs(module.children)) {
          runs.emplace_back(run, streamed_group(run, {}, run.front(), run.back()));
        }
        // The library knows members as list.0, list.1, ..., and so misses those with names.
        for (const ModuleId member : module.children) {
          if (!has_own_name(member, module)) grouped[member] = true;
        }
      } else {
        unmatched.push_back(child);
        if (!config_.release.has_block_modules) grouped[child] = true;
      }
    }
    for (const auto& [members, group] : runs) {
      for (const ModuleId member : members) attach(member, group);
    }

    std::vector<Variable> loose;
    for (const auto& entry : ungrouped_tensors(root, grouped)) loose.push_back(entry.second);
    if (unmatched.empty() && loose.empty() && config_.release.has_block_modules) return;
    attach(root, top_level_group(root, unmatched, loose));
    if (config_.use_stream) start_trace(root);
  }

  void group_leaves(ModuleId root) {
    IsModule leaves(hooks_.size(), false);
    for (const ModuleId module : parents_first(workload_, root)) {
      if (!is_leaf(workload_.modules[module].kind)) continue;
      attach(module, streamed_group({module}, {}, module, module));
      leaves[module] = true;
    }
    if (leaves[root] && !config_.release.allows_leaf_root) {
      throw RejectedOptions("diffusers 0.34.0 fails at leaf_level on " + component_.name +
                            ", which is itself a layer; use a later version");
    }

    std::map<ModuleId, std::vector<Variable>> by_owner;
    for (const auto& [owner, variable] : ungrouped_tensors(root, leaves)) by_owner[owner].push_back(variable);
    for (const auto& [owner, loose] : by_owner) attach(owner, streamed_group({}, loose, owner, owner));
    if (!config_.use_stream) return;
    attach(root, top_level_group(root, {}, {}));
    start_trace(root);
  }

  [[nodiscard]] bool is_leaf(ModuleKind kind) const {
    return kind == ModuleKind::Linear || kind == ModuleKind::Convolution ||
           (kind == ModuleKind::Embedding && config_.release.embedding_is_leaf);
  }

  [[nodiscard]] bool has_own_name(ModuleId id, const Module& list) const {
    const Module& member = workload_.modules[id];
    const std::string_view name = short_name(member);
    return list.kind == ModuleKind::Sequential && member.name == list.name + "." + std::string(name) &&
           name.find_first_not_of("0123456789") != std::string_view::npos;
  }

  [[nodiscard]] std::vector<std::vector<ModuleId>> cut_into_runs(const std::vector<ModuleId>& members) const {
    std::vector<std::vector<ModuleId>> runs;
    for (const ModuleId member : members) {
      if (runs.empty() || runs.back().size() == config_.blocks_per_group) runs.emplace_back();
      runs.back().push_back(member);
    }
    return runs;
  }

  // Parameters and then buffers, with their owners. A tied tensor goes by its first name alone.
  [[nodiscard]] std::vector<std::pair<ModuleId, Variable>> ungrouped_tensors(ModuleId root,
                                                                             const IsModule& grouped) const {
    std::vector<std::pair<ModuleId, Variable>> found;
    std::pmr::monotonic_buffer_resource memory;
    std::pmr::unordered_set<const TensorObject*> seen(&memory);
    walk_modules(workload_, root, [&](ModuleId module) {
      if (module != root && grouped[module]) {
        for (const ModuleId inner : parents_first(workload_, module)) {
          for (const Variable& variable : context_.weights.own(inner)) seen.insert(variable.get());
        }
        return false;
      }
      for (const Variable& variable : context_.weights.own(module)) {
        if (seen.insert(variable.get()).second) found.emplace_back(module, variable);
      }
      return true;
    });
    std::stable_partition(found.begin(), found.end(),
                          [&](const auto& entry) { return context_.weights.is_parameter(entry.second); });
    return found;
  }

  std::shared_ptr<Group> streamed_group(std::vector<ModuleId> members, std::vector<Variable> loose,
                                        ModuleId first, ModuleId last) {
    return std::make_shared<Group>(context_, GroupLayout{std::move(members), std::move(loose), first, last,
                                                         stream_, config_.non_blocking});
  }

  // It never uses the copy stream, and its copies block.
  std::shared_ptr<Group> top_level_group(ModuleId root, std::vector<ModuleId> members,
                                         std::vector<Variable> loose) {
    return std::make_shared<Group>(context_, GroupLayout{std::move(members), std::move(loose), root, root});
  }

  // A module keeps the first group that it is given.
  void attach(ModuleId module, const std::shared_ptr<Group>& group) {
    if (hooks_[module].group) return;
    hooks_[module].group = group;
    if (group->offload_leader == module) group->unload();
  }

  void start_trace(ModuleId root) {
    for (const ModuleId module : parents_first(workload_, root)) {
      Hook& hook = hooks_[module];
      if (!hook.group) continue;
      if (module == root ? hook.trace != nullptr : hook.traced_by.valid()) {
        throw RejectedOptions("diffusers raises on " + component_.name +
                              " with block_modules and use_stream: " + workload_.modules[module].name +
                              " would be traced twice; use leaf_level, or leave out use_stream");
      }
      if (module == root) continue;
      hook.traced_by = root;
      hook.group->non_blocking = false;
    }
    hooks_[root].trace = std::make_unique<Trace>();
  }

  void extend_trace(Hook& root, ModuleId module) {
    if (!root.trace) return;
    Trace& trace = *root.trace;
    if (trace.last.valid()) {
      hooks_[trace.last].successor = module;
    } else {
      trace.first = module;
    }
    if (!std::exchange(hooks_[module].was_entered, true)) trace.entered.push_back(module);
    trace.last = module;
  }

  void fix_chain(Hook& root) {
    if (root.trace->first.valid()) root.next = hooks_[root.trace->first].group.get();
    for (const ModuleId module : root.trace->entered) {
      Hook& hook = hooks_[module];
      const ModuleId successor = std::exchange(hook.successor, {});
      hook.was_entered = false;
      hook.traced_by = ModuleId();
      hook.group->non_blocking = true;
      hook.group->prefetched = true;
      if (successor.valid()) hook.next = hooks_[successor].group.get();
    }
    root.trace.reset();
  }

  Context context_;
  const Config& config_;
  const Workload& workload_;
  const Component& component_;
  StreamId stream_;
  Table<ModuleId, Hook> hooks_;
};

Hooks hooks(const Target& target) {
  const auto offloading = std::make_shared<GroupOffloading>(target);
  return {.set_up = [offloading] { offloading->set_up(); },
          .before_forward = [offloading](ModuleId module) { offloading->before_forward(module); },
          .after_forward = [offloading](ModuleId module) { offloading->after_forward(module); },
          .describe = [offloading](State& state) { offloading->describe(state); }};
}

}  // namespace
}  // namespace offsim::diffusers

namespace offsim {

Policy diffusers_policy() {
  return {.name = "diffusers",
          .help = "diffusers' group offloading (apply_group_offloading)",
          .options = diffusers::option_specs(),
          .library = Library::Diffusers,
          .settle = diffusers::settle,
          .hooks = diffusers::hooks,
          .python = diffusers::python,
          .runtime = {"diffusers", "0.43.0", true}};
}

}  // namespace offsim
