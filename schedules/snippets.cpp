#include <algorithm>
#include <cctype>
#include <map>

#include "offsim/core/text.hpp"
#include "offsim/schedules/casting_code.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/spelling.hpp"

namespace offsim {
namespace {

bool is_identifier(std::string_view name) {
  const auto allowed = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name.front())) == 0 &&
         std::all_of(name.begin(), name.end(), allowed);
}

// A pipeline under accelerate's hooks takes its device from a component without one, unless told not to.
void exclude_unhooked(const Workload& workload, const ParsedSchedule& schedule, PythonCode& code) {
  std::vector<std::string> names;
  for (const Assignment& assignment : schedule.assignments) {
    if (assignment.policy->library != Library::None) continue;
    names.push_back(python_string(workload.components[assignment.component].name));
  }
  if (!names.empty()) code.lines.push_back("pipe._exclude_from_cpu_offload = [" + join(names, ", ") + "]");
}

std::string text_of(const PythonCode& code) {
  std::vector<std::string> lines(code.imports.begin(), code.imports.end());
  std::stable_partition(lines.begin(), lines.end(),
                        [](const std::string& line) { return line.starts_with("import "); });
  if (!lines.empty()) lines.emplace_back();
  lines.insert(lines.end(), code.lines.begin(), code.lines.end());
  return join(lines, "\n") + "\n";
}

}  // namespace

std::string python_string(std::string_view text) {
  std::string literal = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') literal += '\\';
    literal += letter;
  }
  return printable(literal) + "\"";
}

std::string python_module(const Workload& workload, ComponentId component) {
  if (workload.pipeline.empty()) return "model";
  const std::string& name = workload.components[component].name;
  return is_identifier(name) ? "pipe." + name : "getattr(pipe, " + python_string(name) + ")";
}

std::optional<std::string> why_not_runnable(const Workload& workload, const Schedule& schedule) {
  return schedule.is_plan() ? std::nullopt : why_not_runnable(workload, parse_schedule(workload, schedule));
}

std::optional<std::string> why_not_runnable(const Workload& workload, const ParsedSchedule& parsed) {
  for (const Assignment& assignment : parsed.assignments) {
    const Policy& policy = *assignment.policy;
    if (policy.python != nullptr && is_gguf_language_model(workload))
      return "transformers unpacks GGUF weights as it loads them";
    if (policy.cannot_run == nullptr) continue;
    if (auto reason = policy.cannot_run(workload, assignments_under(parsed, policy))) return reason;
  }
  return std::nullopt;
}

std::optional<std::string> flags_for(const Workload& workload, const Schedule& schedule) {
  if (schedule.is_plan()) return std::nullopt;
  const ParsedSchedule parsed = parse_schedule(workload, schedule);
  if (why_not_runnable(workload, parsed)) return std::nullopt;
  std::map<std::string, std::vector<std::string>> components_with;
  for (const Assignment& assignment : parsed.assignments) {
    // No program runs another's offloader.
    if (assignment.policy->flags == nullptr || assignment.policy != parsed.assignments.front().policy)
      return std::nullopt;
    components_with[assignment.policy->flags(workload, assignment.options)].push_back(
        shell_word(workload.components[assignment.component].name));
  }
  if (components_with.size() == 1) return components_with.begin()->first;
  std::vector<std::string> lines;
  lines.reserve(components_with.size());
  for (const auto& entry : components_with) lines.push_back(join(entry.second, ", ") + ": " + entry.first);
  return join(lines, "\n");
}

std::optional<std::string> python_for(const Workload& workload, const Schedule& schedule) {
  if (schedule.is_plan()) return std::nullopt;
  const ParsedSchedule parsed = parse_schedule(workload, schedule);
  if (why_not_runnable(workload, parsed)) return std::nullopt;
  std::vector<const Policy*> policies;
  std::set<Library> libraries;
  for (const Assignment& assignment : parsed.assignments) {
    const Policy* policy = assignment.policy;
    if (policy->python == nullptr) return std::nullopt;
    if (std::find(policies.begin(), policies.end(), policy) == policies.end()) policies.push_back(policy);
    libraries.insert(policy->library);
  }
  if (libraries.contains(Library::Diffusers) && libraries.contains(Library::Accelerate)) return std::nullopt;

  PythonCode code;
  for (const Assignment& assignment : parsed.assignments) {
    const Policy& policy = *assignment.policy;
    if (policy.library != Library::None ||
        policy.runtime.name.empty())  // other runtimes quantise in their own way
      write_layerwise_casting(workload, assignment.component, code);
  }
  if (libraries.contains(Library::Accelerate)) exclude_unhooked(workload, parsed, code);
  for (const Policy* policy : policies) policy->python(workload, assignments_under(parsed, *policy), code);
  return text_of(code);
}

}  // namespace offsim
