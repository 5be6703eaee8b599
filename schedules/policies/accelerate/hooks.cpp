#include "offsim/schedules/policies/accelerate/hooks.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "offsim/schedules/module_tree.hpp"

namespace offsim::accelerate {
namespace {

// Bounds the work on a tree whose shared modules have exponentially many names.
constexpr int kMostHooksOnAModule = 1024;

class AlignDevices {
 public:
  AlignDevices(const Target& target, Dispatch dispatch)
      : builder_(target.builder),
        weights_(target.weights),
        workload_(builder_.workload()),
        root_(workload_.components[target.component].root),
        dispatch_(std::move(dispatch)),
        hooks_(workload_.modules.size(), 0) {}

  void set_up() {
    count_hooks();
    for (const ModuleId module : parents_first(workload_, root_)) {
      for (Variable& variable : weights_.own(module)) place(variable);
    }
  }

  // `decode` and `encode` call the first half of the root's hook themselves, and never the second.
  void begin_pass(const PassStart& start) {
    if (workload_.passes[start.pass].entry != "forward") before_forward(root_);
  }

  void before_forward(ModuleId module) {
    if (module == root_ && !dispatch_.hooks_parents)
      builder_.work({.hooks = 1});  // it moves inputs and outputs
    for (int hook = 0; hook < hooks_[module]; ++hook) {
      builder_.work({.hooks = 1});
      std::vector<Variable> replaced;  // the library's loop holds them until it ends
      for (Variable& variable : weights_.own(module)) {
        if (!is_offloaded(variable->tensor)) continue;
        replaced.push_back(variable);
        assign(variable, read(variable->tensor));
      }
      for (Variable& old : replaced) old = nullptr;
    }
  }

  void after_forward(ModuleId module) {
    for (int hook = 0; hook < hooks_[module]; ++hook) {
      for (Variable& variable : weights_.own(module)) {
        if (is_offloaded(variable->tensor)) assign(variable, nullptr);
      }
    }
  }

 private:
  // A shared module gets a hook for each path that reaches it.
  void count_hooks() {
    const std::vector<ModuleId> order = children_first(workload_, root_);
    hooks_[root_] = 1;
    for (const ModuleId parent : std::views::reverse(order)) {
      for (const ModuleId child : distinct_children(workload_.modules[parent]))
        hooks_[child] = std::min(kMostHooksOnAModule, hooks_[child] + hooks_[parent]);
    }
    for (const ModuleId id : order) {
      const Module& module = workload_.modules[id];
      if (!module.tensors.empty()) continue;
      const auto is_hooked = [&](ModuleId child) { return hooks_[child] > 0; };
      hooks_[id] = dispatch_.hooks_parents && std::ranges::any_of(module.children, is_hooked) ? 1 : 0;
    }
  }

  [[nodiscard]] bool is_offloaded(TensorId tensor) const { return dispatch_.homes[tensor] != Place::Device; }

  void place(Variable& variable) {
    const TensorId tensor = variable->tensor;
    if (dispatch_.hooks_parents && !is_offloaded(tensor)) {  // the owners of a tied weight go on sharing it
      variable->data = builder_.upload(variable->data, kComputeStream, true);
      return;
    }
    if (workload_.tensors[tensor].kind != TensorKind::TransientBuffer && !stored_.contains(tensor)) {
      const bool is_written = dispatch_.homes[tensor] == Place::Disk;
      stored_[tensor] =
          is_written ? builder_.host_copy(variable->data, {tensor}, Place::Disk) : variable->data;
    }
    assign(variable, is_offloaded(tensor) ? nullptr : variable->data);
  }

  Storage read(TensorId tensor) {
    const Storage& stored = stored_.at(tensor);
    return stored->place == Place::Disk ? builder_.host_copy(stored, {tensor}, Place::Pageable) : stored;
  }

  // set_module_tensor_to_device: to the GPU from `source`, or with none to the meta device.
  void assign(Variable& variable, const Storage& source) {
    builder_.work({.parameters = 1});
    variable =
        make_variable(variable->tensor, source ? builder_.upload(source, kComputeStream, true) : nullptr);
    if (variable->data) builder_.emit(op::EmptyCache{});
  }

  Builder& builder_;
  Weights& weights_;
  const Workload& workload_;
  const ModuleId root_;
  const Dispatch dispatch_;
  Table<ModuleId, int> hooks_;
  std::map<TensorId, Storage> stored_;
};

}  // namespace

Hooks align_devices(const Target& target, Dispatch dispatch) {
  const auto hooks = std::make_shared<AlignDevices>(target, std::move(dispatch));
  return {.set_up = [hooks] { hooks->set_up(); },
          .begin_pass = [hooks](const PassStart& start) { hooks->begin_pass(start); },
          .before_forward = [hooks](ModuleId module) { hooks->before_forward(module); },
          .after_forward = [hooks](ModuleId module) { hooks->after_forward(module); }};
}

}  // namespace offsim::accelerate
