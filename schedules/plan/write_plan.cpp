#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/schedules/plan/names.hpp"
#include "offsim/schedules/plan/placed_file.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/plan/uses.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {
namespace planning {
namespace {

std::string one_line(const Json& json) { return dump_json(json, -1); }

// Entries, exits and reads. One kernel of no size stands for every kernel that reads a weight.
// One activation stands for the peak, by which some policies size themselves.
Workload call_order_of(const Workload& workload) {
  Workload order{.name = workload.name,
                 .pipeline = workload.pipeline,
                 .components = workload.components,
                 .modules = workload.modules,
                 .tensors = workload.tensors,
                 .passes = Table<PassId, Pass>(workload.passes.size()),
                 .stages = workload.stages};
  const KernelId read = order.kernels.add({.op = "read", .dtype = "uint8", .shape = {0}});
  for (const ComponentId component : workload.components.ids()) {
    const Bytes peak = peak_activations(workload, component);
    for (const PassId id : every_pass_of(workload, component)) {
      Pass& pass = order.passes[id] = {.entry = workload.passes[id].entry};
      if (peak > Bytes(0)) pass.steps = {step::Allocate{0, peak}, step::Free{0}};
      for (const Step& each : workload.passes[id].steps) {
        if (std::holds_alternative<step::Enter>(each) || std::holds_alternative<step::Exit>(each))
          pass.steps.push_back(each);
        if (const auto* run = std::get_if<step::Run>(&each); run != nullptr && !run->reads.empty())
          pass.steps.emplace_back(step::Run{read, run->reads});
      }
    }
  }
  return order;
}

// The file has one decision to a line, so that it is easy to edit, and its bulk on the last line.
std::string block_text(const std::vector<std::string>& lines, std::string_view brackets, std::size_t depth) {
  const std::string indent(2 * depth, ' ');
  return fmt::format("{1}\n{0}  {2}\n{0}{3}", indent, brackets[0], join(lines, ",\n  " + indent),
                     brackets[1]);
}

std::string member_text(std::string_view key, const std::string& value) {
  return one_line(key) + ": " + value;
}

// Names stand on lines of their own.
std::string nested_text(const Json& json, std::size_t depth) {
  const bool is_names = json.is_array() && !json.empty() && json.front().is_string();
  if (json.empty() || !(json.is_object() || is_names)) return one_line(json);
  std::vector<std::string> lines;
  for (const auto& item : json.items()) {
    const std::string value = nested_text(item.value(), depth + 1);
    lines.push_back(is_names ? value : member_text(item.key(), value));
  }
  return block_text(lines, is_names ? "[]" : "{}", depth);
}

void add_decisions(const Workload& workload, ComponentId id, const ComponentPlan& plan,
                   std::vector<std::string>& members) {
  constexpr std::size_t kListDepth = 3;
  const Names names(workload, id);
  members.push_back(member_text("buffer", one_line(plan.buffer.count())));
  if (plan.activations > Bytes(0))
    members.push_back(member_text("activations", one_line(plan.activations.count())));
  if (plan.depth) members.push_back(member_text("depth", one_line(*plan.depth)));
  if (plan.early) members.push_back(member_text("early", "true"));
  if (plan.pooled) members.push_back(member_text("pooled", "true"));

  std::map<std::string_view, std::vector<TensorId>> lists;
  std::vector<std::string> groups;
  std::vector<std::vector<TensorId>> by_turn(plan.period > 1 ? plan.period : 0);
  for (const WeightGroup& group : plan.groups) {
    const auto add_to = [&](std::vector<TensorId>& tensors) {
      tensors.insert(tensors.end(), group.tensors.begin(), group.tensors.end());
    };
    const auto list = [&](std::string_view key) { add_to(lists[key]); };
    if (group.keep == Keep::Run) {
      list("resident");
      continue;
    }
    if (group.keep != Keep::Use && group.stays == 0)
      list(group.keep == Keep::Stage ? "stage_resident" : "pass_resident");
    if (group.home != Home::Pinned) list(group.home == Home::Disk ? "disk" : "pageable");
    groups.push_back(one_line(names.shortest_for(group.tensors)));
    for (std::size_t pass = 0; pass < by_turn.size(); ++pass) {
      if ((group.stays >> pass & 1U) != 0) add_to(by_turn[pass]);
    }
  }
  for (const std::string_view key : {"resident", "stage_resident", "pass_resident", "pageable", "disk"}) {
    if (lists[key].empty()) continue;
    std::vector<std::string> lines = names.shortest_for(lists[key]);
    for (std::string& line : lines) line = one_line(line);
    members.push_back(member_text(key, block_text(lines, "[]", kListDepth)));
  }
  std::vector<std::string> turns;
  turns.reserve(by_turn.size());
  for (const std::vector<TensorId>& tensors : by_turn) turns.push_back(one_line(names.shortest_for(tensors)));
  if (!turns.empty()) members.push_back(member_text("turns", block_text(turns, "[]", kListDepth)));
  if (!groups.empty()) members.push_back(member_text("groups", block_text(groups, "[]", kListDepth)));
}

}  // namespace
}  // namespace planning

std::string plan_to_json(const Workload& workload, const Plan& plan, std::string_view made_for) {
  std::vector<std::string> members;
  const auto add = [&](std::string_view key, const Json& value) {
    members.push_back(planning::member_text(key, planning::one_line(value)));
  };
  add("format", kPlanFormat);
  add("version", kPlanVersion);
  add("made_for", made_for);
  if (plan.placed) {
    members.push_back(planning::member_text(
        "placement", planning::nested_text(planning::placed_plan_json(workload, *plan.placed), 1)));
  } else if (plan.policy.empty()) {
    add("arena", plan.arena);
    if (plan.mapped) add("mapped", true);
    if (!plan.staging) add("staging", false);
    if (plan.staging && plan.read_ahead > Bytes(0)) add("read_ahead", plan.read_ahead.count());
  } else {
    add("policy", plan.policy);
  }
  std::vector<std::string> components;
  for (const ComponentId id : workload.components.ids()) {
    std::vector<std::string> own{
        planning::member_text("fingerprint", planning::one_line(fingerprint(workload, id)))};
    if (plan.policy.empty() && !plan.placed) planning::add_decisions(workload, id, plan.components[id], own);
    components.push_back(
        planning::member_text(workload.components[id].name, planning::block_text(own, "{}", 2)));
  }
  members.push_back(planning::member_text("components", planning::block_text(components, "{}", 1)));
  add("workload", workload_to_json(planning::call_order_of(workload)));
  return planning::block_text(members, "{}", 0) + "\n";
}

}  // namespace offsim
