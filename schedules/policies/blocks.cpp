#include "offsim/schedules/policies/blocks.hpp"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <utility>

#include "offsim/schedules/module_tree.hpp"
#include "offsim/workloads/distinct_passes.hpp"

namespace offsim {
namespace {

// Runtimes name their lists model by model. This leaves out what they do: HunyuanVideo's token refiner,
// the largest such list known, holds 3% of its main list's bytes.
constexpr double kLeastShareOfMainList = 0.05;

// Tells which modules are blocks, from the tree and from what the passes call.
class BlockFinder {
 public:
  BlockFinder(const Workload& workload, ModuleId root, const std::vector<PassId>& passes)
      : workload_(workload), root_(root), called_(workload.modules.size(), false), weighted_(called_) {
    for (const PassId pass : passes) {
      for (const Step& each : workload.passes[pass].steps) {
        if (const auto* enter = std::get_if<step::Enter>(&each)) called_[enter->module] = true;
      }
    }
    for (const ModuleId id : children_first(workload, root)) {
      const Module& module = workload.modules[id];
      weighted_[id] =
          !module.tensors.empty() ||
          std::ranges::any_of(module.children, [&](ModuleId child) -> bool { return weighted_[child]; });
    }
  }

  [[nodiscard]] std::vector<BlockList> find() const {
    std::vector<BlockList> lists;
    Table<ModuleId, bool> is_block(called_.size(), false);
    walk_modules(workload_, root_, [&](ModuleId module) {
      if (is_block[module]) return false;
      if (!is_block_list(module)) return true;
      BlockList list;
      for (const ModuleId member : weighted_children(module)) {
        if (!called_[member] || is_block[member]) continue;
        is_block[member] = true;
        list.push_back(member);
      }
      if (!list.empty()) lists.push_back(std::move(list));
      return true;
    });
    if (!lists.empty()) return lists;
    if (BlockList children = children_as_blocks(); !children.empty()) lists.push_back(std::move(children));
    return lists;
  }

 private:
  [[nodiscard]] std::vector<ModuleId> weighted_children(ModuleId module) const {
    std::vector<ModuleId> children = workload_.modules[module].children;
    std::erase_if(children, [&](ModuleId child) { return !weighted_[child]; });
    return children;
  }

  // A Sequential is as often one small network (Linear, SiLU, Linear) as a list of blocks. It counts
  // as a list if its members are all of one class, or if several have layers of their own.
  [[nodiscard]] bool is_block_list(ModuleId id) const {
    const Module& module = workload_.modules[id];
    if (module.kind != ModuleKind::Sequential) return module.kind == ModuleKind::List;
    const std::vector<ModuleId>& members = module.children;
    const auto is_like_first = [&](ModuleId member) {
      return workload_.modules[member].class_name == workload_.modules[members.front()].class_name;
    };
    const auto has_layers = [&](ModuleId member) { return !weighted_children(member).empty(); };
    return members.size() > 1 && (std::all_of(members.begin(), members.end(), is_like_first) ||
                                  std::count_if(members.begin(), members.end(), has_layers) > 1);
  }

  // The outermost called modules below the root, looking through wrappers around a single child.
  [[nodiscard]] BlockList children_as_blocks() const {
    ModuleId top = root_;
    for (auto only = weighted_children(top); only.size() == 1 && !weighted_children(only.front()).empty();
         only = weighted_children(top)) {
      top = only.front();
    }
    BlockList blocks;
    walk_modules(workload_, top, [&](ModuleId module) {
      if (module == top || !called_[module]) return true;
      if (weighted_[module]) blocks.push_back(module);
      return false;
    });
    return blocks;
  }

  const Workload& workload_;
  ModuleId root_;
  Table<ModuleId, bool> called_;
  Table<ModuleId, bool> weighted_;
};

// Each module's rank by first call; the table's size if it is never called.
Table<ModuleId, std::size_t> first_calls(const Workload& workload, ComponentId component) {
  Table<ModuleId, std::size_t> first(workload.modules.size(), workload.modules.size());
  std::size_t called = 0;
  for (const PassId pass : passes_of(workload, component)) {
    for (const Step& each : workload.passes[pass].steps) {
      const auto* enter = std::get_if<step::Enter>(&each);
      if (enter != nullptr && first[enter->module] == first.size()) first[enter->module] = called++;
    }
  }
  return first;
}

Table<ModuleId, double> bytes_below(const Workload& workload, ComponentId component) {
  Table<ModuleId, double> bytes(workload.modules.size(), 0);
  for (const ModuleId id : children_first(workload, workload.components[component].root)) {
    for (const TensorId tensor : workload.modules[id].tensors)
      bytes[id] += workload.tensors[tensor].bytes.real();
    for (const ModuleId child : workload.modules[id].children) bytes[id] += bytes[child];
  }
  return bytes;
}

}  // namespace

std::vector<PassId> passes_of(const Workload& workload, ComponentId component) {
  return distinct_passes(workload, [&](ComponentId id) { return id == component; });
}

std::vector<BlockList> find_block_lists(const Workload& workload, ComponentId component) {
  return BlockFinder(workload, workload.components[component].root, passes_of(workload, component)).find();
}

std::vector<BlockList> main_block_lists(const Workload& workload, ComponentId component) {
  std::vector<BlockList> lists = find_block_lists(workload, component);
  if (lists.size() < 2) return lists;
  const Table<ModuleId, double> bytes = bytes_below(workload, component);
  const auto bytes_of = [&](const BlockList& list) {
    double sum = 0;
    for (const ModuleId block : list) sum += bytes[block];
    return sum;
  };
  double largest = 0;
  for (const BlockList& list : lists) largest = std::max(largest, bytes_of(list));
  std::erase_if(lists,
                [&](const BlockList& list) { return bytes_of(list) < kLeastShareOfMainList * largest; });
  const Table<ModuleId, std::size_t> first = first_calls(workload, component);
  std::ranges::stable_sort(lists, {}, [&](const BlockList& list) { return first[list.front()]; });
  return lists;
}

BlockList main_blocks(const Workload& workload, ComponentId component) {
  return end_to_end(main_block_lists(workload, component));
}

std::vector<BlockList> named_block_lists(const Workload& workload, ComponentId component,
                                         const std::vector<std::string_view>& names) {
  std::vector<BlockList> lists;
  for (const std::string_view name : names) {
    for (const ModuleId id : workload.components[component].modules) {
      const Module& module = workload.modules[id];
      if (module.name == name && is_container(module) && !module.children.empty())
        lists.push_back(distinct_children(module));
    }
  }
  return lists.empty() ? main_block_lists(workload, component) : lists;
}

BlockList end_to_end(const std::vector<BlockList>& lists) {
  BlockList blocks;
  for (const BlockList& list : lists) blocks.insert(blocks.end(), list.begin(), list.end());
  return blocks;
}

std::vector<std::vector<ModuleId>> phases_of(const Workload& workload, ComponentId component,
                                             const BlockList& blocks) {
  const Table<ModuleId, std::size_t> first = first_calls(workload, component);
  const Table<ModuleId, double> bytes = bytes_below(workload, component);
  std::vector<std::vector<ModuleId>> phases;
  for (const ModuleId block : blocks) {
    std::vector<ModuleId> parts;
    walk_modules(workload, block, [&](ModuleId module) {
      if (module == block || first[module] == first.size()) return true;
      if (bytes[module] > 0) parts.push_back(module);
      return false;
    });
    std::ranges::sort(parts, {}, [&](ModuleId part) { return first[part]; });
    if (parts.empty()) parts.push_back(block);
    bool closed = true;
    for (const ModuleId part : parts) {
      if (closed) phases.emplace_back();
      phases.back().push_back(part);
      closed = workload.modules[part].class_name.find("Attention") != std::string::npos;
    }
  }
  return phases;
}

std::vector<ModuleId> weighted_leaves(const Workload& workload, ComponentId component) {
  std::vector<ModuleId> leaves = parents_first(workload, workload.components[component].root);
  std::erase_if(leaves, [&](ModuleId id) {
    return workload.modules[id].tensors.empty() || !workload.modules[id].children.empty();
  });
  return leaves;
}

ComponentId main_component(const Workload& workload) {
  return workload.stages[workload.repeated_stage].component;
}

std::vector<ComponentId> denoisers_among(const Workload& workload,
                                         const std::vector<ComponentId>& components) {
  const auto class_of = [&](ComponentId id) {
    return workload.modules[workload.components[id].root].class_name;
  };
  const ComponentId main = main_component(workload);
  std::vector<ComponentId> denoisers = components;
  std::erase_if(denoisers, [&](ComponentId id) {
    return id != main && (class_of(id).empty() || class_of(id) != class_of(main));
  });
  return denoisers.empty() ? components : denoisers;
}

Bytes peak_activations(const Workload& workload, ComponentId component) {
  Bytes peak;
  for (const PassId pass : passes_of(workload, component)) {
    std::unordered_map<std::int32_t, Bytes> slots;
    Bytes alive;
    for (const Step& each : workload.passes[pass].steps) {
      if (const auto* allocate = std::get_if<step::Allocate>(&each)) {
        peak = std::max(peak, alive += slots[allocate->slot] = allocate->bytes);
      } else if (const auto* free = std::get_if<step::Free>(&each)) {
        alive -= slots[free->slot];
      }
    }
  }
  return peak;
}

}  // namespace offsim
