#include "offsim/schedules/module_tree.hpp"

#include <utility>

#include "offsim/schedules/id_set.hpp"

namespace offsim {

void walk_modules(const Workload& workload, ModuleId root, const std::function<bool(ModuleId)>& visit) {
  if (workload.modules[root].children.empty()) {  // most walks are of one leaf
    visit(root);
    return;
  }
  IdSet<ModuleId> seen;
  std::vector<ModuleId> pending{root};
  while (!pending.empty()) {
    const ModuleId module = pending.back();
    pending.pop_back();
    if (!seen.insert(module) || !visit(module)) continue;
    const std::vector<ModuleId>& children = workload.modules[module].children;
    pending.insert(pending.end(), children.rbegin(), children.rend());
  }
}

std::vector<ModuleId> parents_first(const Workload& workload, ModuleId root) {
  std::vector<ModuleId> order;
  walk_modules(workload, root, [&](ModuleId module) {
    order.push_back(module);
    return true;
  });
  return order;
}

std::vector<ModuleId> children_first(const Workload& workload, ModuleId root) {
  if (workload.modules[root].children.empty()) return {root};
  std::vector<ModuleId> order;
  IdSet<ModuleId> seen;
  seen.insert(root);
  std::vector<std::pair<ModuleId, std::size_t>> path{{root, 0}};
  while (!path.empty()) {
    auto& [module, next] = path.back();
    const std::vector<ModuleId>& children = workload.modules[module].children;
    if (next == children.size()) {
      order.push_back(module);
      path.pop_back();
    } else if (const ModuleId child = children[next++]; seen.insert(child)) {
      path.emplace_back(child, 0);
    }
  }
  return order;
}

std::vector<ModuleId> distinct_children(const Module& module) {
  std::vector<ModuleId> children;
  IdSet<ModuleId> seen;
  for (const ModuleId child : module.children) {
    if (seen.insert(child)) children.push_back(child);
  }
  return children;
}

std::string_view short_name(const Module& module) {
  return std::string_view(module.name).substr(module.name.rfind('.') + 1);
}

}  // namespace offsim
