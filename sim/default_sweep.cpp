#include <fmt/format.h>

#include <set>

#include "offsim/schedules/language/expert_cache.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/sim/sweep.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/language/decoder.hpp"

namespace offsim {
namespace {

constexpr std::string_view kStreamedLeaves =
    "diffusers:offload_type=leaf_level,use_stream=true,record_stream=true";
constexpr std::string_view kStreamedBlocks =
    "diffusers:offload_type=block_level,use_stream=true,record_stream=true";

// Components below this share of the weights cost little to keep on the device.
constexpr double kSmallComponent = 0.02;

// In a pipeline, the best setting often differs by component.
void add_mixtures(const Workload& workload, std::vector<std::string>& patterns) {
  std::set<ComponentId> denoisers;
  for (const std::size_t stage : denoising_stages(workload))
    denoisers.insert(workload.stages[stage].component);
  const double all_bytes = totals(workload).weight_bytes.real();
  std::string small_resident;
  for (const ComponentId id : workload.components.ids()) {
    if (denoisers.contains(id) || totals(workload, id).weight_bytes.real() >= kSmallComponent * all_bytes)
      continue;
    small_resident += fmt::format(";{}=resident", workload.components[id].name);
  }
  patterns.push_back(fmt::format("{}{}", kStreamedLeaves, small_resident));
  for (const std::string_view own : {std::string_view("resident"), kStreamedBlocks}) {
    std::string& pattern = patterns.emplace_back(kStreamedLeaves);
    for (const ComponentId id : denoisers)
      pattern += fmt::format(";{}={}", workload.components[id].name, own);
  }
  // Where RAM cannot hold everything pinned, it may still hold the denoisers.
  for (const std::string_view own : {kStreamedLeaves, kStreamedBlocks}) {
    std::string& pattern = patterns.emplace_back(fmt::format("{},low_cpu_mem_usage=true", kStreamedLeaves));
    for (const ComponentId id : denoisers)
      pattern += fmt::format(";{}={}", workload.components[id].name, own);
  }
}

std::vector<std::string> pytorch_patterns(const Workload& workload) {
  const std::string streamed = "diffusers:offload_type=block_level|leaf_level,use_stream=true";
  std::vector<std::string> patterns{
      "resident",
      "accelerate-model",
      "accelerate-sequential",
      "diffusers:offload_type=block_level,num_blocks_per_group=1|2|4",
      "diffusers:offload_type=leaf_level",
      streamed + ",record_stream=false|true",
      streamed + ",record_stream=true,low_cpu_mem_usage=true",
      streamed + ",record_stream=true,disk=true",
      "prefetch:group=1|2|4",
      "prefetch:depth=2,wrap=true,flat=true",
  };
  if (workload.components.size() > 1) add_mixtures(workload, patterns);
  return patterns;
}

}  // namespace

std::vector<std::string> default_patterns(const Workload& workload) {
  std::vector<std::string> patterns = has_ggml_passes(workload)
                                          ? std::vector<std::string>{"resident", "llama-cpp"}
                                          : pytorch_patterns(workload);
  if (suits_expert_cache(workload)) patterns.emplace_back("expert-cache");  // which fills the free memory
  return patterns;
}

std::vector<const Policy*> policies_to_tune(const Workload& workload, const Machine& machine) {
  std::vector<const Policy*> policies;
  for (const Policy& policy : all_policies()) {
    if (policy.dials != nullptr && applies_to(policy, workload, machine)) policies.push_back(&policy);
  }
  return policies;
}

}  // namespace offsim
