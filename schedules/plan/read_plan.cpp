#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <tuple>

#include "offsim/core/text.hpp"
#include "offsim/schedules/plan/names.hpp"
#include "offsim/schedules/plan/placed_file.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/plan/uses.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {
namespace planning {
namespace {

std::vector<std::string> component_keys() {
  return {"fingerprint",   "buffer", "depth",    "early", "activations", "resident", "stage_resident",
          "pass_resident", "groups", "pageable", "disk",  "pooled",      "turns"};
}

// For each tensor, the passes of the period after which it stays.
std::map<TensorId, std::uint32_t> read_turns(const Names& names, const JsonValue& lists) {
  if (lists.items().size() < 2 || std::ssize(lists.items()) > kLongestTurns)
    throw lists.error(fmt::format("must hold one list of names for each of 2 to {} passes", kLongestTurns));
  std::map<TensorId, std::uint32_t> stays;
  std::uint32_t pass = 0;
  for (const JsonValue& list : lists.items()) {
    for (const JsonValue& name : list.is_text() ? std::vector{list} : list.items()) {
      for (const TensorId tensor : names.tensors_named(name)) stays[tensor] |= 1U << pass;
    }
    ++pass;
  }
  return stays;
}

std::vector<WeightGroup> read_groups(const Workload& workload, ComponentId component,
                                     const std::optional<JsonValue>& json) {
  const Names names(workload, component);
  Claims<Keep> keeps(names);
  Claims<Home> homes(names);
  Claims<std::int64_t> members(names);
  std::map<TensorId, std::uint32_t> stays;
  if (json) {
    if (const auto list = json->find("resident")) keeps.add(*list, Keep::Run);
    if (const auto list = json->find("stage_resident")) keeps.add(*list, Keep::Stage);
    if (const auto list = json->find("pass_resident")) keeps.add(*list, Keep::Pass);
    if (const auto list = json->find("pageable")) homes.add(*list, Home::Pageable);
    if (const auto list = json->find("disk")) homes.add(*list, Home::Disk);
    if (const auto lists = json->find("groups")) {
      std::int64_t number = 0;
      for (const JsonValue& list : lists->items()) members.add(list, number++);
    }
    if (const auto lists = json->find("turns")) stays = read_turns(names, *lists);
  }
  Table<TensorId, bool> outside(workload.tensors.size(), false);
  for (const TensorId tensor : read_outside_modules(workload, component)) outside[tensor] = true;

  std::map<std::tuple<std::int64_t, Keep, Home, std::uint32_t>, WeightGroup> found;
  for (const TensorId tensor : workload.components[component].tensors) {
    WeightGroup group{.keep = outside[tensor] ? Keep::Run : keeps.of(tensor, Keep::Use),
                      .home = homes.of(tensor, Home::Pinned)};
    if (stays.contains(tensor) && !outside[tensor]) {
      if (group.keep == Keep::Run || group.keep == Keep::Stage) {
        throw(*json)["turns"].error(fmt::format("covers {}, which is resident; keep it in one of the lists",
                                                quote(workload.tensors[tensor].name)));
      }
      group.keep = Keep::Pass;
      group.stays = stays[tensor];
    }
    const std::int64_t own_module = -1 - names.owner(tensor).index;
    found.try_emplace({members.of(tensor, own_module), group.keep, group.home, group.stays}, group)
        .first->second.tensors.push_back(tensor);
  }
  std::vector<WeightGroup> groups;
  groups.reserve(found.size());
  for (auto& entry : found) groups.push_back(std::move(entry.second));
  return groups;
}

ComponentPlan read_component_plan(const Workload& workload, ComponentId component,
                                  const std::optional<JsonValue>& json, bool arena) {
  ComponentPlan plan{.groups = read_groups(workload, component, json)};
  const auto find = [&](std::string_view key) { return json ? json->find(key) : std::nullopt; };
  if (const auto depth = find("depth")) plan.depth = depth->integer(0, kMaxModulesOrTensors);
  if (const auto early = find("early")) plan.early = early->boolean();
  if (const auto pooled = find("pooled")) plan.pooled = pooled->boolean();
  if (const auto turns = find("turns")) plan.period = static_cast<std::int32_t>(turns->items().size());
  if (const auto activations = find("activations")) plan.activations = size_in(*activations);
  if (const auto buffer = find("buffer")) {
    plan.buffer = size_in(*buffer);
  } else {
    plan.buffer = least_buffer(workload, component, plan, arena) * (plan.depth.value_or(1) + 1);
  }
  return plan;
}

void check_fingerprint(const Workload& workload, ComponentId component, const JsonValue& json) {
  const auto written = json.find("fingerprint");
  if (!written || lowercase(written->text()) == fingerprint(workload, component)) return;
  throw written->error(fmt::format(
      "is {}, but the weights of {} give {}: the plan is for another model; run `offsim plan` again",
      quote(written->text()), workload.name, fingerprint(workload, component)));
}

// Each component's part of the file. A plan for one component fits it under any name.
std::map<ComponentId, JsonValue> parts_of(const Workload& workload, const JsonValue& root) {
  const auto components = root.find("components");
  const bool single = workload.components.size() == 1;
  for (const std::string& key : component_keys()) {
    if (!root.find(key) || (single && !components)) continue;
    throw root[key].error("belongs to one component; put it under \"components\": {\"NAME\": {...}}");
  }
  if (!components)
    return single ? std::map<ComponentId, JsonValue>{{ComponentId(0), root}}
                  : std::map<ComponentId, JsonValue>();

  std::vector<std::string> names;
  for (const Component& component : workload.components) names.push_back(component.name);
  const std::vector<std::string> keys = components->keys();
  std::map<ComponentId, JsonValue> parts;
  for (const std::string& key : keys) {
    const auto found = single && keys.size() == 1 ? names.begin() : std::ranges::find(names, key);
    if (found == names.end()) {
      throw InputError(fmt::format("{}: the plan is for another model, or names an {}", components->place(),
                                   unknown_name("component", key, names).what()));
    }
    (*components)[key].allow_keys(component_keys());
    parts.emplace(ComponentId(found - names.begin()), (*components)[key]);
  }
  const bool written_for_a_model = std::ranges::any_of(
      parts, [](const auto& part) { return part.second.find("fingerprint").has_value(); });
  for (const ComponentId id : workload.components.ids()) {
    if (!written_for_a_model || parts.contains(id)) continue;
    throw components->error(
        fmt::format("lacks {} of {}: the plan is for another model; run `offsim plan` again",
                    quote(workload.components[id].name), workload.name));
  }
  return parts;
}

void refuse_decisions_beside(std::string_view winner, const JsonValue& root,
                             const std::vector<std::string>& root_keys,
                             const std::map<ComponentId, JsonValue>& parts) {
  const auto refuse = [&](const JsonValue& json, const std::vector<std::string>& keys) {
    for (const std::string& key : keys) {
      if (key != "fingerprint" && json.find(key))
        throw json[key].error(fmt::format("contradicts \"{}\"; keep one of them", winner));
    }
  };
  refuse(root, root_keys);
  for (const auto& entry : parts) refuse(entry.second, component_keys());
}

}  // namespace
}  // namespace planning

std::string fingerprint(const Workload& workload, ComponentId component) {
  // The constants of 64-bit FNV.
  constexpr std::uint64_t kOffsetBasis = 0xcbf29ce484222325;
  constexpr std::uint64_t kPrime = 0x100000001b3;
  std::vector<std::string> lines;
  for (const TensorId id : workload.components[component].tensors)
    lines.push_back(fmt::format("{} {}\n", workload.tensors[id].name, workload.tensors[id].bytes.count()));
  std::ranges::sort(lines);
  std::uint64_t hash = kOffsetBasis;
  for (const std::string& line : lines) {
    for (const char letter : line) hash = (hash ^ static_cast<unsigned char>(letter)) * kPrime;
  }
  return fmt::format("{:016x}", hash);
}

Plan parse_plan(const Workload& workload, std::string_view json, std::string_view origin) {
  const JsonFile file(json, origin);
  file.expect_format(kPlanFormat, kPlanVersion);
  const JsonValue root = file.root();
  std::vector<std::string> keys = planning::component_keys();
  keys.insert(keys.end(), {"components", "format", "version", "made_for", "policy", "arena", "mapped",
                           "staging", "read_ahead", "placement", "workload"});
  root.allow_keys(keys);
  const std::map<ComponentId, JsonValue> parts = planning::parts_of(workload, root);
  for (const auto& [component, part] : parts) planning::check_fingerprint(workload, component, part);

  Plan plan;
  if (const auto policy = root.find("policy")) {
    plan.policy = policy->text();
    if (trim(plan.policy).empty() || Schedule(plan.policy).is_plan())
      throw policy->error("must be a policy, such as prefetch:depth=2");
    planning::refuse_decisions_beside("policy", root, {"placement", "read_ahead"}, parts);
    return plan;
  }
  if (const auto placement = root.find("placement")) {
    planning::refuse_decisions_beside("placement", root, {"arena", "mapped", "staging", "read_ahead"}, parts);
    plan.placed = planning::read_placed_plan(workload, *placement);
    return plan;
  }
  if (const auto arena = root.find("arena")) plan.arena = arena->boolean();
  if (const auto mapped = root.find("mapped")) plan.mapped = mapped->boolean();
  if (const auto staging = root.find("staging")) plan.staging = staging->boolean();
  if (const auto ring = root.find("read_ahead")) {
    plan.read_ahead = planning::size_in(*ring);
    if (!plan.staging && plan.read_ahead > Bytes(0))
      throw ring->error(R"(contradicts "staging": false; keep one of them)");
  }
  for (const ComponentId id : workload.components.ids()) {
    const auto part = parts.contains(id) ? std::optional(parts.at(id)) : std::nullopt;
    plan.components.add(planning::read_component_plan(workload, id, part, plan.arena));
  }
  return plan;
}

Workload plan_workload(std::string_view json, std::string_view origin) {
  const JsonFile file(json, origin);
  file.expect_format(kPlanFormat, kPlanVersion);
  const auto workload = file.root().find("workload");
  if (!workload) {
    throw InputError(
        fmt::format("{}: the plan holds no call order; give the recorded workload along with it", origin));
  }
  return parse_workload(dump_json(workload->to_json(), -1), fmt::format("{}: workload", origin));
}

}  // namespace offsim
