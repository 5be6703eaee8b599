#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "offsim/core/text.hpp"
#include "offsim/workloads/workload.hpp"

// What a pipeline's class declares about offloading with accelerate, as its recording holds it.
namespace offsim::accelerate {

// The names in a setting. None if the recording lacks it.
inline std::optional<std::vector<std::string>> listed_names(const Workload& workload,
                                                            const std::string& key) {
  const auto setting = workload.settings.find(key);
  if (workload.pipeline.empty() || setting == workload.settings.end()) return std::nullopt;
  return split(setting->second, ',');
}

// None where it is all the components, in the order of last use.
inline std::optional<std::vector<std::string>> offload_sequence(const Workload& workload) {
  return listed_names(workload, "model_cpu_offload_seq");
}

inline bool is_excluded(const Workload& workload, ComponentId component) {
  const auto names = listed_names(workload, "exclude_from_cpu_offload");
  return names && std::ranges::count(*names, workload.components[component].name) > 0;
}

}  // namespace offsim::accelerate
