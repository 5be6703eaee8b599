// Routing as it shows in the kernels that read many experts at once.
#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "offsim/schedules/varying/routing_sites.hpp"
#include "offsim/workloads/language/routes.hpp"

namespace offsim::routing {
namespace {

// The weights' bytes go by the experts that it reads, and all else by the choices of each token.
Kernel with_other_choices(Kernel kernel, Bytes slice, std::int32_t experts, std::int32_t old_top_k,
                          std::int32_t top_k) {
  const bool only_converts = kernel.kind != KernelKind::Matmul;  // as dequantising does
  const double ratio = only_converts ? static_cast<double>(experts) / kernel.experts
                                     : static_cast<double>(top_k) / std::max(1, old_top_k);
  const Bytes rest = std::max(Bytes(0), kernel.bytes - slice * kernel.experts);
  const Bytes bytes = slice * experts + Bytes::rounded(rest.real() * ratio);
  if (kernel.measured && kernel.bytes > Bytes(0))
    kernel.measured = Nanoseconds::rounded(kernel.measured->real() * bytes.real() / kernel.bytes.real());
  kernel.bytes = bytes;
  kernel.flops = std::llround(static_cast<double>(kernel.flops) * ratio);
  kernel.experts = experts;
  if (kernel.kind == KernelKind::Matmul && kernel.shape.size() == 4) {
    // The choices are either the batch or among the rows.
    std::int64_t& choices = kernel.shape[kernel.shape[0] > 1 ? 0 : 1];
    choices = std::max<std::int64_t>(1, std::llround(static_cast<double>(choices) * ratio));
  }
  return kernel;
}

class FusedKernels {
 public:
  FusedKernels(Workload& workload, const std::vector<ExpertLayer>& before)
      : workload_(workload), before_(before), layers_(workload.mixture->layers) {
    for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
      for (const TensorId tensor : layers_[layer].fused) owners_[tensor] = layer;
    }
  }

  void adapt(Pass& pass, TokenSpan tokens) {
    std::map<std::size_t, std::int32_t> distinct;
    std::size_t layer = 0;
    for (Step& each : pass.steps) {
      auto* run = std::get_if<step::Run>(&each);
      if (run == nullptr || workload_.kernels[run->kernel].experts == 0) continue;
      Bytes slice;
      for (const TensorId tensor : run->reads) {
        if (!owners_.contains(tensor)) continue;
        layer = owners_.at(tensor);
        slice += Bytes(workload_.tensors[tensor].bytes.count() / layers_[layer].experts);
      }
      if (!distinct.contains(layer))
        distinct[layer] = experts_read(layer, tokens, workload_.kernels[run->kernel]);
      const auto [entry, added] =
          adapted_.try_emplace({run->kernel, slice, distinct[layer], layers_[layer].top_k});
      if (added) {
        entry->second =
            workload_.kernels.add(with_other_choices(workload_.kernels[run->kernel], slice, distinct[layer],
                                                     before_[layer].top_k, layers_[layer].top_k));
      }
      run->kernel = entry->second;
    }
  }

 private:
  [[nodiscard]] std::int32_t experts_read(std::size_t layer, TokenSpan tokens, const Kernel& kernel) const {
    const Routes& routes = *workload_.mixture->routes;
    if (routes.table() != nullptr && is_prompt_position(workload_, tokens.first))
      return std::max(1, static_cast<std::int32_t>(chosen_experts(workload_, layer, tokens).size()));
    const bool has_unknown_tokens = !workload_.decoder && kernel.experts > before_[layer].top_k;
    if (has_unknown_tokens) return std::max(kernel.experts, layers_[layer].top_k);
    return static_cast<std::int32_t>(
        std::lround(usual_distinct_experts(layers_[layer], tokens.count * routes.sequences())));
  }

  Workload& workload_;
  const std::vector<ExpertLayer>& before_;
  const std::vector<ExpertLayer>& layers_;
  std::map<TensorId, std::size_t> owners_;
  std::map<std::tuple<KernelId, Bytes, std::int32_t, std::int32_t>, KernelId> adapted_;
};

}  // namespace

void adapt_fused_kernels(Workload& workload, const std::vector<ExpertLayer>& before) {
  FusedKernels kernels(workload, before);
  Table<PassId, bool> is_done(workload.passes.size(), false);
  for (std::size_t stage = 0; stage < workload.stages.size(); ++stage) {
    for (std::size_t index = 0; index < workload.stages[stage].passes.size(); ++index) {
      const PassId pass = workload.stages[stage].passes[index];
      if (!is_done[pass]) kernels.adapt(workload.passes[pass], tokens_of(workload, stage, index));
      is_done[pass] = true;
    }
  }
  // Samples from which a run of another length is made.
  const TokenSpan last = tokens_of(workload, workload.repeated_stage, 0);
  for (const PassId pass : workload.passes.ids()) {
    if (!is_done[pass]) kernels.adapt(workload.passes[pass], last);
  }
}

}  // namespace offsim::routing
