#include "offsim/schedules/weights.hpp"

#include <unordered_set>

#include "offsim/schedules/module_tree.hpp"

namespace offsim {

void describe_variable(const Variable& variable, State& state) {
  state.push_back(buffer_of(variable->data).index);
  state.push_back(variable.use_count());  // changes when two holders stop sharing the object
}

Weights::Weights(Builder& builder)
    : builder_(builder), workload_(builder.workload()), first_owner_(workload_.tensors.size()) {
  Table<TensorId, OwnerId> last_owner(workload_.tensors.size());
  const auto add_owner = [&](TensorId tensor, ModuleId module) {
    const OwnerId owner = owners_.add({module});
    OwnerId& last = last_owner[tensor];
    OwnerId& link = last.valid() ? owners_[last].next : first_owner_[tensor];
    link = last = owner;
  };
  for (const ModuleId module : workload_.modules.ids()) {
    first_own_.push_back(owners_.size());
    for (const TensorId tensor : workload_.modules[module].tensors) add_owner(tensor, module);
  }
  const std::vector<TensorId> tensors = workload_.tensors.ids();
  for (const TensorId tensor : tensors) {
    if (!first_owner_[tensor].valid()) add_owner(tensor, ModuleId());
  }
  variables_.resize(owners_.size());
  const std::pmr::polymorphic_allocator<> memory(&first_objects_);
  for (const TensorId tensor : tensors) {
    const OwnerId first = first_owner_[tensor];
    variables_[first.index] =
        std::allocate_shared<TensorObject>(memory, TensorObject{tensor, builder.loaded(tensor)});
    for (OwnerId other = owners_[first].next; other.valid(); other = owners_[other].next)
      variables_[other.index] = variables_[first.index];
  }
}

bool Weights::is_parameter(const Variable& variable) const {
  return workload_.tensors[variable->tensor].kind == TensorKind::Parameter;
}

std::vector<Variable> Weights::gather(ModuleId root, bool want_parameters) const {
  std::vector<Variable> found;
  std::unordered_set<const TensorObject*> seen;
  walk_modules(workload_, root, [&](ModuleId module) {
    for (std::size_t index = 0; index < workload_.modules[module].tensors.size(); ++index) {
      const Variable& held = variables_[first_own_[module] + index];
      const bool is_tied = owners_[first_owner_[held->tensor]].next.valid();
      if (is_parameter(held) == want_parameters && (!is_tied || seen.insert(held.get()).second))
        found.push_back(held);
    }
    return true;
  });
  return found;
}

void Weights::move(ModuleId root, Place place, bool blocking) {
  for (const ModuleId module : children_first(workload_, root)) {
    for (Variable& variable : own(module)) {
      builder_.work({.tensors = 1});
      Storage moved = place == Place::Device ? builder_.upload(variable->data, kComputeStream, blocking)
                                             : builder_.download(variable->data, blocking);
      if (is_parameter(variable)) {
        variable->data = std::move(moved);
      } else if (moved != variable->data) {
        variable = make_variable(variable->tensor, std::move(moved));  // a buffer is replaced, not updated
      }
    }
  }
}

BufferId Weights::locate(TensorId tensor, ModuleId running) const {
  const Storage* data = &variable(tensor)->data;
  for (OwnerId owner = first_owner_[tensor]; owner.valid(); owner = owners_[owner].next) {
    const Storage& held = variables_[owner.index]->data;
    if (owners_[owner].module == running || on_device(held)) data = &held;
    if (owners_[owner].module == running) break;
  }
  return on_device(*data) ? buffer_of(*data) : BufferId();
}

void Weights::describe(State& state) const {
  for (const Variable& held : variables_) describe_variable(held, state);
}

}  // namespace offsim
