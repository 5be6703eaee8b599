#include "offsim/schedules/policy.hpp"

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/decoder.hpp"

namespace offsim {

namespace {

// A deque, since schedules point at its entries.
std::deque<Policy>& registered_policies() {
  static std::deque<Policy> policies = [] {
    const std::vector<Policy> built_in = built_in_policies();
    return std::deque<Policy>(built_in.begin(), built_in.end());
  }();
  return policies;
}

}  // namespace

bool applies_to(const Policy& policy, const Workload& workload, const Machine& machine) {
  return policy.applies_to != nullptr ? policy.applies_to(workload, machine) : !has_ggml_passes(workload);
}

void register_policy(Policy policy) {
  const auto is_namesake = [&](const Policy& other) { return same_name(other.name, policy.name); };
  if (policy.name.empty() || policy.name.find_first_of(" :;,=|.") != std::string::npos)
    throw InputError("a policy cannot be called " + quote(policy.name) + "; use letters, digits and hyphens");
  if (std::ranges::any_of(all_policies(), is_namesake) || same_name(policy.name, "plan"))
    throw InputError("there is a schedule called " + quote(policy.name) + " already; choose another name");
  if (!policy.hooks) throw InputError("the policy " + policy.name + " has no hooks");
  registered_policies().push_back(std::move(policy));
}

const std::deque<Policy>& all_policies() { return registered_policies(); }

const Policy& find_policy(std::string_view name) {
  std::vector<std::string> valid;
  for (const Policy& policy : all_policies()) {
    if (same_name(policy.name, name)) return policy;
    valid.push_back(policy.name);
  }
  if (same_name(name, "plan"))
    throw InputError("plan stands alone, or is given as a file: write one with `offsim plan -o plan.json`");
  throw unknown_name("schedule", name, valid);
}

std::vector<PolicyInfo> list_policies() {
  std::vector<PolicyInfo> infos;
  for (const Policy& policy : all_policies()) {
    infos.push_back({policy.name, policy.help, {}});
    for (const OptionSpec& spec : policy.options) infos.back().options.push_back(describe_option(spec));
  }
  return infos;
}

}  // namespace offsim
