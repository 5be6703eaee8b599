#include "offsim/api/lower.hpp"

#include <fmt/format.h>

#include <set>

#include "offsim/core/text.hpp"
#include "offsim/schedules/plan/plan_file.hpp"

namespace offsim {
inline namespace api {
namespace {

std::set<ModuleId> find_whole_modules(const std::vector<std::string>& names, const Workload& workload) {
  std::set<ModuleId> found;
  for (const std::string& name : names) {
    const std::size_t before = found.size();
    for (const Component& component : workload.components) {
      for (const ModuleId module : component.modules) {
        if (name == component.name + "/" + workload.modules[module].name) found.insert(module);
      }
    }
    if (found.size() == before) {
      throw InputError(fmt::format("--whole {}: no such module, or it is named twice; write it as {}/MODULE",
                                   quote(name), workload.components[ComponentId(0)].name));
    }
  }
  return found;
}

}  // namespace

Lowered lower_for_hooks(const Schedule& schedule, LowerOptions options, Context& context) {
  const Watching watching(context.watch);
  const bool is_plan = schedule.is_plan();
  if (!is_plan && !options.workload) {
    throw InputError(fmt::format(
        "{}: is no plan file, and a policy needs the model's call order; give its recording as the workload",
        schedule.text()));
  }
  const std::string text = is_plan ? schedule.plan_json() : "";
  Workload workload =
      options.workload ? std::move(*options.workload) : plan_workload(text, schedule.plan_origin());
  if (options.steps) set_steps(workload, *options.steps);
  Plan decisions =
      is_plan ? parse_plan(workload, text, schedule.plan_origin()) : Plan{.policy = schedule.text()};
  const std::set<ModuleId> whole = find_whole_modules(options.whole, workload);

  Lowered result{.workload = as_hooks_see(std::move(workload), whole),
                 .policy = decisions.policy,
                 .origin = schedule.plan_origin(),
                 .whole = options.whole};
  if (decisions.placed) result.experts = split_off_experts(result.workload, decisions);
  decisions.is_for_hooks = true;
  if (!whole.empty()) result.refit = refit_buffers(result.workload, decisions);
  result.program = is_plan ? lower_plan(result.workload, decisions) : lower(result.workload, schedule);
  result.hazards = find_hazards(result.workload, result.program);
  drop_activations(result.program);
  return result;
}

}  // namespace api
}  // namespace offsim
