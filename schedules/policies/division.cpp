#include "offsim/schedules/policies/division.hpp"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "offsim/schedules/module_tree.hpp"
#include "offsim/schedules/policies/blocks.hpp"

namespace offsim {
namespace {

constexpr std::int32_t kInNoUnit = -1;
constexpr std::int32_t kStray = -2;

void add_to_unit(const Workload& workload, TensorId tensor, Unit& unit) {
  unit.tensors.push_back(tensor);
  unit.bytes += workload.tensors[tensor].bytes;
}

void mark_stray_reads(const Workload& workload, ComponentId component, const std::vector<Unit>& units,
                      Table<TensorId, std::int32_t>& owner) {
  Table<ModuleId, std::int32_t> unit_of(workload.modules.size(), kInNoUnit);
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    for (const ModuleId module : units[unit].modules) unit_of[module] = static_cast<std::int32_t>(unit);
  }
  std::vector<int> running(units.size());
  const auto count = [&](ModuleId module, int change) {
    if (unit_of[module] >= 0) running[unit_of[module]] += change;
  };
  const Overloaded follow{[&](const step::Enter& enter) { count(enter.module, 1); },
                          [&](const step::Exit& exit) { count(exit.module, -1); },
                          [&](const step::Run& run) {
                            for (const TensorId tensor : run.reads) {
                              if (owner[tensor] >= 0 && running[owner[tensor]] == 0) owner[tensor] = kStray;
                            }
                          },
                          [](const auto&) {}};
  for (const PassId pass : passes_of(workload, component)) {
    for (const Step& each : workload.passes[pass].steps) std::visit(follow, each);
  }
}

// The units have their modules already.
Division with_tensors(const Workload& workload, ComponentId component, Division division) {
  Table<TensorId, std::int32_t> owner(workload.tensors.size(), kInNoUnit);
  std::int32_t unit = 0;
  const std::function<bool(ModuleId)> claim = [&](ModuleId module) {
    for (const TensorId tensor : workload.modules[module].tensors)
      owner[tensor] = owner[tensor] == kInNoUnit || owner[tensor] == unit ? unit : kStray;
    return true;
  };
  for (; unit < std::ssize(division.units); ++unit) {
    for (const ModuleId top : division.units[unit].modules) walk_modules(workload, top, claim);
  }
  mark_stray_reads(workload, component, division.units, owner);
  for (const TensorId tensor : workload.components[component].tensors) {
    add_to_unit(workload, tensor, owner[tensor] >= 0 ? division.units[owner[tensor]] : division.rest);
    if (owner[tensor] == kStray && !division.stray.valid()) division.stray = tensor;
  }
  return division;
}

}  // namespace

Division divide(const Workload& workload, ComponentId component,
                const std::vector<std::vector<ModuleId>>& units) {
  Division division;
  division.units.reserve(units.size());
  for (const std::vector<ModuleId>& modules : units) division.units.push_back({.modules = modules});
  return with_tensors(workload, component, std::move(division));
}

Division divide(const Workload& workload, ComponentId component, const std::vector<ModuleId>& units) {
  Division division;
  division.units.reserve(units.size());
  for (const ModuleId module : units) division.units.push_back({.modules = {module}});
  return with_tensors(workload, component, std::move(division));
}

Division without(const Workload& workload, Division division, const std::function<bool(TensorId)>& stays) {
  for (Unit& unit : division.units) {
    std::erase_if(unit.tensors, [&](TensorId tensor) {
      if (!stays(tensor)) return false;
      add_to_unit(workload, tensor, division.rest);
      unit.bytes -= workload.tensors[tensor].bytes;
      return true;
    });
  }
  return division;
}

Division without_buffers(const Workload& workload, Division division) {
  return without(workload, std::move(division),
                 [&](TensorId tensor) { return workload.tensors[tensor].kind != TensorKind::Parameter; });
}

Bytes largest_unit(const Division& division) {
  Bytes largest;
  for (const Unit& unit : division.units) largest = std::max(largest, unit.bytes);
  return largest;
}

Bytes all_bytes(const Division& division) {
  Bytes sum = division.rest.bytes;
  for (const Unit& unit : division.units) sum += unit.bytes;
  return sum;
}

}  // namespace offsim
