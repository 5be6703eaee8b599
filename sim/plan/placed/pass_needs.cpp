#include "offsim/sim/plan/placed/pass_needs.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "offsim/sim/plan/placed/expert_reads.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/language/ggml_graph.hpp"

namespace offsim::planning {
namespace {

void raise_to_pass(PassMemory& peak, const Pass& pass, const Table<KernelId, Kernel>& kernels, Bytes handover,
                   const Machine& machine) {
  std::unordered_map<std::int32_t, step::Allocate> slots;
  PassMemory live{handover, handover};
  const auto change = [&](const step::Allocate& block, std::int64_t sign) {
    live.with_caches += block.bytes * sign;
    if (block.cache == kNoCache) live.activations += block.bytes * sign;
  };
  for (const Step& each : pass.steps) {
    if (const auto* block = std::get_if<step::Allocate>(&each)) change(slots[block->slot] = *block, 1);
    if (const auto* free = std::get_if<step::Free>(&each)) change(slots[free->slot], -1);
    const auto* run = std::get_if<step::Run>(&each);
    const Bytes workspace = run != nullptr ? kernel_workspace(kernels[run->kernel], machine) : Bytes();
    peak = {std::max(peak.activations, live.activations + workspace),
            std::max(peak.with_caches, live.with_caches + workspace)};
  }
}

StepPace pace_of(const Pass& pass, const Table<KernelId, Kernel>& kernels, const ExpertReads& reads,
                 const Machine& machine) {
  StepPace pace;
  for (const Step& each : pass.steps) {
    const auto* run = std::get_if<step::Run>(&each);
    if (run == nullptr || reads.layer_of(*run)) continue;
    const double cpu = cpu_kernel_time(kernels[run->kernel], machine).real();
    pace.gpu += kernel_time(kernels[run->kernel], machine).real();
    if (run->cache != kNoCache) pace.caches_on_cpu += cpu;
    if (!run->reads.empty()) pace.dense_on_cpu += cpu;
  }
  return pace;
}

}  // namespace

PassNeeds needs_of_passes(const Workload& workload, const Machine& machine,
                          std::optional<std::int64_t> micro_batch) {
  const Decoder* decoder = workload.decoder.get();
  const ExpertReads reads(workload);
  PassNeeds needs;
  for (std::size_t stage = 0; stage < workload.stages.size(); ++stage) {
    const std::vector<PassId>& passes = workload.stages[stage].passes;
    const bool is_prompt = is_prefill(workload, stage);
    const auto measure = [&](const Pass& pass, const Table<KernelId, Kernel>& kernels, std::int64_t tokens,
                             bool is_last) {
      const Bytes handover =
          decoder != nullptr ? Bytes(sizeof(float)) * decoder->hidden * decoder->batch * tokens : Bytes();
      needs.handover = std::max(needs.handover, handover);
      raise_to_pass(is_prompt ? needs.prefill : needs.decode, pass, kernels, handover, machine);
      if (!is_prompt && is_last) needs.pace = pace_of(pass, kernels, reads, machine);
    };
    const std::int64_t tokens = tokens_of(workload, stage, 0).count;
    if (!micro_batch) {
      for (const PassId pass : std::set(passes.begin(), passes.end()))
        measure(workload.passes[pass], workload.kernels, tokens, pass == passes.back());
    } else if (workload.stages[stage].call == 0) {
      const GgmlBatch batch{std::clamp<std::int64_t>(*micro_batch / decoder->batch, 1, tokens),
                            tokens_of(workload, stage, passes.size() - 1).end()};
      Table<KernelId, Kernel> kernels;
      const Pass pass = ggml_pass(workload, batch, [&](const Kernel& kernel) { return kernels.add(kernel); });
      measure(pass, kernels, batch.tokens, true);
    }
  }
  return needs;
}

}  // namespace offsim::planning
