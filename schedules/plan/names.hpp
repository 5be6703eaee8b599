#pragma once

#include <map>
#include <string>
#include <vector>

#include "offsim/core/json.hpp"
#include "offsim/workloads/workload.hpp"

namespace offsim::planning {

// How a plan file names a component's tensors: by their own names, by a module above them, or all by "*".
class Names {
 public:
  Names(const Workload& workload, ComponentId component);

  [[nodiscard]] std::vector<TensorId> tensors_named(const JsonValue& name) const;
  [[nodiscard]] std::vector<std::string> shortest_for(const std::vector<TensorId>& tensors) const;

  [[nodiscard]] ModuleId owner(TensorId tensor) const { return owners_.at(tensor); }  // the first
  [[nodiscard]] bool has_several_paths(TensorId tensor) const { return paths_.at(tensor) > 1; }

 private:
  const Workload& workload_;
  const Component& component_;
  std::map<std::string, ModuleId> modules_;
  std::map<std::string, TensorId> tensors_;
  std::map<TensorId, ModuleId> owners_;
  std::map<ModuleId, ModuleId> parents_;
  std::map<TensorId, double> paths_;  // from the root; shared modules can make very many
  std::map<ModuleId, double> below_;  // tensors, once for each path
};

}  // namespace offsim::planning
