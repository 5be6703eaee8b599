#pragma once

#include <memory>
#include <memory_resource>
#include <span>
#include <vector>

#include "offsim/schedules/builder.hpp"

namespace offsim {

// A Python tensor object. Assigning `data` is seen by all who hold the object; putting a new
// object into a module is not. The libraries do both, and what they copy depends on which.
struct TensorObject {
  TensorId tensor;
  Storage data;
};
using Variable = std::shared_ptr<TensorObject>;

inline Variable make_variable(TensorId tensor, Storage data) {
  return std::make_shared<TensorObject>(TensorObject{tensor, std::move(data)});
}

void describe_variable(const Variable& variable, State& state);

// Where each module's parameters and buffers are. The owners of a tied tensor start with one object.
class Weights {
 public:
  explicit Weights(Builder& builder);

  // Parallel to Module::tensors.
  std::span<Variable> own(ModuleId module) {
    return std::span(variables_).subspan(first_own_[module], workload_.modules[module].tensors.size());
  }

  [[nodiscard]] bool is_parameter(const Variable& variable) const;
  // Module.parameters() and Module.buffers().
  [[nodiscard]] std::vector<Variable> parameters(ModuleId root) const { return gather(root, true); }
  [[nodiscard]] std::vector<Variable> buffers(ModuleId root) const { return gather(root, false); }

  // Module.to("cuda") and Module.to("cpu").
  void to_device(ModuleId root) { move(root, Place::Device, true); }
  void to_host(ModuleId root, bool blocking = true) { move(root, Place::Pageable, blocking); }

  // The object that the tensor's first owner holds.
  [[nodiscard]] const Variable& variable(TensorId tensor) const {
    return variables_[first_owner_[tensor].index];
  }
  // The device buffer that a kernel in `running` reads for the tensor, or none.
  [[nodiscard]] BufferId locate(TensorId tensor, ModuleId running) const;

  void describe(State& state) const;

 private:
  using OwnerId = Id<struct OwnerTag>;
  struct Owner {
    ModuleId module;  // none for a tensor that no module owns
    OwnerId next;     // of the same tensor
  };

  [[nodiscard]] std::vector<Variable> gather(ModuleId root, bool want_parameters) const;
  void move(ModuleId root, Place place, bool blocking);

  Builder& builder_;
  const Workload& workload_;
  std::pmr::monotonic_buffer_resource first_objects_;
  std::vector<Variable> variables_;  // module by module
  Table<OwnerId, Owner> owners_;     // parallel to those
  Table<ModuleId, std::size_t> first_own_;
  Table<TensorId, OwnerId> first_owner_;
};

}  // namespace offsim
