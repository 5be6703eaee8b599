#include "offsim/schedules/policies/accelerate/device_map.hpp"

#include <algorithm>
#include <array>
#include <iterator>
#include <vector>

#include "offsim/schedules/module_tree.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/policies/model_support.hpp"

namespace offsim::accelerate {
namespace {

class DeviceMapper {
 public:
  DeviceMapper(const Workload& workload, ComponentId component, const ClassNames& unsplit)
      : workload_(workload),
        root_(workload.components[component].root),
        sizes_(workload.modules.size()),
        owners_(workload.tensors.size()),
        is_split_(workload.modules.size(), false),
        homes_(workload.tensors.size(), Place::Device) {
    for (const ModuleId id : parents_first(workload, root_)) {
      sizes_[id].is_whole = unsplit.contains(workload.modules[id].class_name);
      for (const TensorId tensor : workload.modules[id].tensors) owners_[tensor].push_back(id);
    }
    if (model_class(workload, component).empty()) {
      for (const ModuleId block : end_to_end(find_block_lists(workload, component)))
        sizes_[block].is_whole = true;
    }
    for (const ModuleId id : children_first(workload, root_)) measure(id);
  }

  Table<TensorId, Place> fill(MaxMemory limits) {
    constexpr std::array kPlaces{Place::Device, Place::Pageable, Place::Disk};
    const std::array<std::optional<Bytes>, kPlaces.size()> capacities{limits.device, limits.host,
                                                                      std::nullopt};
    split(waiting_.size(), root_);
    std::size_t place = 0;
    Bytes used;
    while (!waiting_.empty()) {
      const Item item = waiting_.back();
      const std::vector<std::size_t> tied = tied_to(item);
      Bytes with_ties = item.bytes;
      for (const std::size_t other : tied) with_ties += waiting_[other].bytes;
      const auto has_room = [&](Bytes bytes) {
        return !capacities[place] || used + bytes + item.largest_after <= *capacities[place];
      };
      const auto splittable =
          std::ranges::find_if(tied, [&](std::size_t at) { return can_split(waiting_[at]); });
      if (has_room(with_ties)) {
        used += with_ties;
        put(waiting_.size() - 1, kPlaces[place]);
        for (const std::size_t other : tied) put(other, kPlaces[place]);
      } else if (has_room(item.bytes) && splittable != tied.end()) {
        split(*splittable, waiting_[*splittable].module);
      } else if (!has_room(item.bytes + Bytes(1)) && can_split(item)) {
        split(waiting_.size() - 1, item.module);
      } else {
        ++place;
        used = Bytes(0);
      }
    }
    return std::move(homes_);
  }

 private:
  struct Size {
    Bytes bytes;  // a tied weight counts under its first name
    Bytes largest_layer;
    bool is_whole = false;
    bool has_ties = false;
  };

  // A module, or a parameter of one that was split.
  struct Item {
    ModuleId module;
    Bytes bytes;
    Bytes largest_after;
  };

  [[nodiscard]] Bytes own_bytes(ModuleId id, TensorId tensor) const {
    return owners_[tensor].front() == id ? workload_.tensors[tensor].bytes : Bytes(0);
  }

  void measure(ModuleId id) {
    const Module& module = workload_.modules[id];
    Size& size = sizes_[id];
    size.is_whole |= module.children.empty();
    for (const TensorId tensor : module.tensors) {
      size.bytes += own_bytes(id, tensor);
      size.has_ties |= owners_[tensor].size() > 1;
    }
    for (const ModuleId child : distinct_children(module)) {
      if (is_named_below(child, id)) size.bytes += sizes_[child].bytes;
      size.largest_layer = std::max(size.largest_layer, sizes_[child].largest_layer);
      size.has_ties |= sizes_[child].has_ties;
    }
    if (size.is_whole) size.largest_layer = size.bytes;
  }

  [[nodiscard]] bool is_named_below(ModuleId inner, ModuleId outer) const {
    return inner == outer || outer == root_ ||
           workload_.modules[inner].name.starts_with(workload_.modules[outer].name + ".");
  }

  [[nodiscard]] bool can_split(const Item& item) const {
    return item.module.valid() && !sizes_[item.module].is_whole;
  }

  // The positions of the waiting modules that share a weight with this one, falling.
  [[nodiscard]] std::vector<std::size_t> tied_to(const Item& item) const {
    if (!item.module.valid() || !sizes_[item.module].has_ties) return {};
    std::vector<ModuleId> sharers;
    for (const ModuleId id : parents_first(workload_, item.module)) {
      for (const TensorId tensor : workload_.modules[id].tensors) {
        if (owners_[tensor].size() > 1) std::ranges::copy(owners_[tensor], std::back_inserter(sharers));
      }
    }
    std::vector<std::size_t> tied;
    for (std::size_t at = waiting_.size() - 1; at-- > 0;) {
      const ModuleId other = waiting_[at].module;
      const auto is_inside = [&](ModuleId sharer) { return is_named_below(sharer, other); };
      if (other.valid() && sizes_[other].has_ties && std::ranges::any_of(sharers, is_inside))
        tied.push_back(at);
    }
    return tied;
  }

  // A parameter by itself gets no hook, so it is on the device wherever it is counted.
  void put(std::size_t at, Place place) {
    const ModuleId top = waiting_[at].module;
    waiting_.erase(waiting_.begin() + static_cast<std::ptrdiff_t>(at));
    if (!top.valid()) return;
    walk_modules(workload_, top, [&](ModuleId id) {
      if (!is_named_below(id, top)) return false;
      for (const TensorId tensor : workload_.modules[id].tensors) {
        if (workload_.tensors[tensor].kind == TensorKind::Parameter && owners_[tensor].front() == id)
          homes_[tensor] = place;
      }
      return true;
    });
  }

  // Replaces the item at this position, if there is one, with the module's parameters and children.
  void split(std::size_t at, ModuleId id) {
    const Module& module = workload_.modules[id];
    is_split_[id] = true;
    std::vector<Item> parts;
    for (const TensorId tensor : module.tensors) {
      if (workload_.tensors[tensor].kind == TensorKind::Parameter)
        parts.push_back({{}, own_bytes(id, tensor)});
    }
    for (const ModuleId child : distinct_children(module)) {
      if (is_named_below(child, id) && !is_split_[child]) parts.push_back({child, sizes_[child].bytes});
    }
    const auto position = waiting_.begin() + static_cast<std::ptrdiff_t>(at);
    waiting_.insert(at < waiting_.size() ? waiting_.erase(position) : position, parts.rbegin(), parts.rend());
    for (std::size_t index = std::max<std::size_t>(at, 1); index < waiting_.size(); ++index) {
      const Item& next = waiting_[index - 1];
      waiting_[index].largest_after =
          std::max(next.largest_after, next.module.valid() ? sizes_[next.module].largest_layer : Bytes(0));
    }
  }

  const Workload& workload_;
  const ModuleId root_;
  Table<ModuleId, Size> sizes_;
  Table<TensorId, std::vector<ModuleId>> owners_;
  Table<ModuleId, bool> is_split_;
  std::vector<Item> waiting_;  // the next one last
  Table<TensorId, Place> homes_;
};

}  // namespace

ClassNames block_classes(const Workload& workload, ComponentId component) {
  ClassNames names;
  if (model_class(workload, component).empty()) return names;
  for (const ModuleId block : end_to_end(find_block_lists(workload, component))) {
    const Module& module = workload.modules[block];
    if (!module.children.empty() && !is_container(module)) names.insert(module.class_name);
  }
  return names;
}

Table<TensorId, Place> infer_device_map(const Workload& workload, ComponentId component, MaxMemory limits,
                                        const ClassNames& unsplit) {
  return DeviceMapper(workload, component, unsplit).fill(limits);
}

}  // namespace offsim::accelerate
