#include "offsim/workloads/language/expert_lists.hpp"

#include <algorithm>
#include <utility>

#include "offsim/workloads/distinct_passes.hpp"

namespace offsim {
namespace {

// Sorts them, and joins those of a member that is called more than once.
void merge_member_loads(std::vector<ExpertLoad>& loads) {
  std::ranges::sort(loads, {}, &ExpertLoad::expert);
  std::vector<ExpertLoad> merged;
  for (const ExpertLoad& load : loads) {
    if (merged.empty() || merged.back().expert != load.expert) merged.push_back({load.expert, 0});
    merged.back().tokens += std::max(1, load.tokens);
  }
  loads = std::move(merged);
}

}  // namespace

bool is_expert_list(const Workload& workload, ModuleId module) {
  const Module& list = workload.modules[module];
  const std::string_view name = std::string_view(list.name).substr(list.name.rfind('.') + 1);
  // Switch Transformers keeps its experts in a ModuleDict.
  return name.ends_with("experts") && !name.starts_with("shared") &&
         (list.kind == ModuleKind::List || list.class_name == "ModuleDict");
}

std::vector<ExpertLayer> called_expert_lists(const Workload& workload) {
  Table<ModuleId, ModuleId> list_of(workload.modules.size());
  bool has_lists = false;
  for (const ModuleId list : workload.modules.ids()) {
    if (!is_expert_list(workload, list)) continue;
    has_lists = true;
    for (const ModuleId member : workload.modules[list].children) {
      if (!list_of[member].valid()) list_of[member] = list;
    }
  }
  if (!has_lists) return {};

  std::vector<ExpertLayer> layers;
  std::map<ModuleId, std::size_t> positions;
  for (const PassId pass : distinct_passes(workload, [](ComponentId) { return true; })) {
    std::map<std::size_t, std::int32_t> calls;
    ModuleId inside;
    for (const Step& each : workload.passes[pass].steps) {
      if (const auto* exit = std::get_if<step::Exit>(&each); exit != nullptr && exit->module == inside)
        inside = ModuleId();
      const auto* enter = std::get_if<step::Enter>(&each);
      if (enter == nullptr || inside.valid() || !list_of[enter->module].valid()) continue;
      inside = enter->module;
      const auto [entry, added] = positions.try_emplace(list_of[inside], layers.size());
      const auto experts = static_cast<std::int32_t>(workload.modules[entry->first].children.size());
      if (added) layers.push_back({.module = entry->first, .experts = experts, .top_k = experts});
      ++calls[entry->second];
    }
    for (const auto& [layer, count] : calls) layers[layer].top_k = std::min(layers[layer].top_k, count);
  }
  return layers;
}

CalledMembers::CalledMembers(const Workload& workload, const std::vector<ExpertLayer>& layers)
    : layers_(layers.size()), members_(workload.modules.size()) {
  for (std::int32_t layer = 0; layer < std::ssize(layers); ++layer) {
    if (!layers[layer].fused.empty()) continue;
    const std::vector<ModuleId>& members = workload.modules[layers[layer].module].children;
    for (std::int32_t expert = 0; expert < std::ssize(members); ++expert) {
      if (members_[members[expert]].layer < 0) members_[members[expert]] = {layer, expert};
    }
  }
}

void CalledMembers::remember(PassId pass, std::vector<std::vector<ExpertLoad>> loads) {
  for (std::vector<ExpertLoad>& of_layer : loads) merge_member_loads(of_layer);
  const std::scoped_lock lock(mutex_);
  known_[pass] = std::move(loads);
}

const std::vector<std::vector<ExpertLoad>>& CalledMembers::in(const Workload& workload, PassId pass) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, added] = known_.try_emplace(pass, layers_);
  if (!added) return entry->second;
  ModuleId inside;
  for (const Step& each : workload.passes[pass].steps) {
    const Overloaded follow{
        [&](const step::Enter& enter) {
          if (inside.valid() || std::cmp_greater_equal(enter.module.index, members_.size())) return;
          const Member member = members_[enter.module];
          if (member.layer < 0) return;
          inside = enter.module;
          entry->second[member.layer].push_back({member.expert, 0});
        },
        [&](const step::Exit& exit) {
          if (exit.module == inside) inside = ModuleId();
        },
        [&](const step::Run& run) {
          const Kernel& kernel = workload.kernels[run.kernel];
          if (!inside.valid() || kernel.kind != KernelKind::Matmul || kernel.shape.size() != 4) return;
          std::int32_t& tokens = entry->second[members_[inside].layer].back().tokens;
          if (tokens == 0) tokens = static_cast<std::int32_t>(std::min(kernel.shape[1], kMaxSteps));
        },
        [](const auto&) {}};
    std::visit(follow, each);
  }
  for (std::vector<ExpertLoad>& loads : entry->second) merge_member_loads(loads);
  return entry->second;
}

}  // namespace offsim
