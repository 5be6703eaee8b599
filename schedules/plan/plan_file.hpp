#pragma once

#include <string>
#include <string_view>

#include "offsim/schedules/plan/plan.hpp"

// The `offsim-plan` file. docs/plan-files.md describes it.
namespace offsim {

inline constexpr std::string_view kPlanFormat = "offsim-plan";
inline constexpr int kPlanVersion = 1;

// Sixteen hex digits: 64-bit FNV-1a of the lines "<tensor name> <bytes>\n", sorted by their bytes.
std::string fingerprint(const Workload& workload, ComponentId component);

// Refuses a plan for another model. `origin` names the text in errors.
Plan parse_plan(const Workload& workload, std::string_view json, std::string_view origin);

// The model and call order that a written plan carries, without times or activations. With it, a plan
// can be lowered where there is only the file and the live model.
Workload plan_workload(std::string_view json, std::string_view origin);

// `made_for` is a sentence for the reader on what the plan assumes.
std::string plan_to_json(const Workload& workload, const Plan& plan, std::string_view made_for);

}  // namespace offsim
