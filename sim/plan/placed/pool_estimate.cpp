#include "offsim/sim/plan/placed/pool_estimate.hpp"

#include <algorithm>
#include <numeric>

#include "offsim/sim/plan/placed/expert_reads.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim::planning {

double extrapolate(std::span<const double> first, std::size_t count) {
  const auto sum = [](std::span<const double> times) {
    return std::accumulate(times.begin(), times.end(), 0.0);
  };
  const std::span<const double> warm = first.subspan(first.size() / 2);
  return sum(first) +
         sum(warm) / static_cast<double>(warm.size()) * static_cast<double>(count - first.size());
}

PoolEstimate::PoolEstimate(const Workload& workload, const Machine& machine, std::size_t passes)
    : workload_(workload),
      machine_(machine),
      sync_(1e9 * machine.sync_cost.value),
      handover_(2e9 * (machine.copy_latency.value + machine.copy_call_cost.value) + sync_),
      costs_(workload.mixture->layers.size()) {
  const std::vector<ExpertLayer>& layers = workload.mixture->layers;
  const std::size_t stage = workload.repeated_stage;
  for (std::size_t pass = 0; pass < std::min(passes, workload.stages[stage].passes.size()); ++pass) {
    auto& chosen = chosen_.emplace_back();
    for (std::size_t layer = 0; layer < layers.size(); ++layer)
      chosen.push_back(chosen_experts(workload, layer, tokens_of(workload, stage, pass)));
  }
  for (std::size_t layer = 0; workload.decoder && layer < layers.size(); ++layer)
    in_prompt_.push_back(chosen_experts(workload, layer, {0, workload.decoder->prompt_tokens}));
  const ExpertReads reads(workload);
  const std::size_t last = chosen_.size() - 1;
  for (const Step& each : workload.passes[workload.stages[stage].passes[last]].steps) {
    const auto* run = std::get_if<step::Run>(&each);
    const std::optional<std::size_t> layer = run != nullptr ? reads.layer_of(*run) : std::nullopt;
    if (!layer) continue;
    const Kernel& kernel = workload.kernels[run->kernel];
    const auto experts = static_cast<double>(std::max<std::size_t>(chosen_[last][*layer].size(), 1));
    costs_[*layer].gpu += kernel_time(kernel, machine).real() / experts;
    costs_[*layer].cpu += cpu_kernel_time(kernel, machine).real() / experts;
  }
}

Bytes PoolEstimate::on_disk(const PlacedPlan& plan) const {
  const ExpertReads reads(workload_);
  Bytes off_device;
  Bytes in_file;
  for (const TensorId tensor : workload_.tensors.ids()) {
    if (plan.decode.placings[tensor] == Placing::Resident || !reads.layer_of(tensor)) continue;
    off_device += workload_.tensors[tensor].bytes;
    if (plan.home_of(tensor) == Place::Disk) in_file += workload_.tensors[tensor].bytes;
  }
  const bool fits_cache =
      plan.homes.empty() && off_device <= ram_budget(machine_).weights.value_or(kUnlimitedRam);
  return fits_cache ? Bytes() : in_file;
}

PoolEstimate::Costs PoolEstimate::costs_in(const PlacedPlan& plan, std::size_t layer, bool reads_disk) const {
  const ExpertLayer& experts = workload_.mixture->layers[layer];
  Costs costs = costs_[layer];
  for (const TensorId tensor : tensors_of(workload_, experts, 0)) {
    const double bytes =
        workload_.tensors[tensor].bytes.real() / (experts.fused.empty() ? 1 : experts.experts);
    const Place home = plan.home_of(tensor);
    const Figure& link =
        home == Place::PinnedPacked ? machine_.pinned_upload_rate : machine_.pageable_upload_rate;
    costs.upload += 1e9 * (seconds_at(link, bytes) + machine_.copy_latency.value);
    costs.ram += 1e9 * seconds_at(machine_.ram_rate, bytes);
    if (home == Place::Disk && reads_disk) costs.disk += 1e9 * seconds_at(machine_.disk_read_rate, bytes);
  }
  return costs;
}

// The hits, the uploads and the CPU's experts start together, and the uploaded ones run last.
double PoolEstimate::time_of_turn(const Costs& costs, const CacheLookup& found) const {
  const auto hits = static_cast<double>(found.hits.size());
  const auto uploads = static_cast<double>(found.admitted.size() + found.passed_over.size());
  const auto on_cpu = static_cast<double>(found.on_cpu.size());
  const double gpu = std::max(hits * costs.gpu, uploads * costs.upload) + uploads * costs.gpu;
  const double waiting = sync_ + (uploads + on_cpu) * costs.disk;
  if (on_cpu == 0) return waiting + gpu;
  return waiting + handover_ + std::max({gpu, on_cpu * costs.cpu, (uploads + on_cpu) * costs.ram});
}

double PoolEstimate::time_of(const PlacedPlan& plan) const {
  const ExpertCacheSettings settings = pool_settings(workload_, plan);
  ExpertCache cache(workload_, settings);
  for (std::int32_t layer = 0; plan.prefill.has(Placing::Cached) && layer < std::ssize(in_prompt_); ++layer) {
    if (settings.layers[layer]) cache.look_up(layer, 0, in_prompt_[layer]);
  }
  const bool reads_disk = on_disk(plan) > Bytes(0);
  std::vector<Costs> costs;
  std::vector<double> of_unpooled;  // each expert
  for (const ExpertLayer& layer : workload_.mixture->layers) {
    const Costs& own = costs.emplace_back(costs_in(plan, costs.size(), reads_disk));
    const bool stays = plan.decode.placings[tensors_of(workload_, layer, 0).front()] == Placing::Resident;
    of_unpooled.push_back(stays ? own.gpu : own.cpu + own.disk + handover_ / std::max(layer.top_k, 1));
  }
  std::vector<double> times;
  for (const auto& chosen : chosen_) {
    const std::int64_t position = tokens_of(workload_, workload_.repeated_stage, times.size()).first;
    double& time = times.emplace_back();
    for (std::int32_t layer = 0; layer < std::ssize(chosen); ++layer) {
      time += settings.layers[layer]
                  ? time_of_turn(costs[layer], cache.look_up(layer, position, chosen[layer]))
                  : of_unpooled[layer] * static_cast<double>(chosen[layer].size());
    }
  }
  return extrapolate(times, workload_.stages[workload_.repeated_stage].passes.size());
}

}  // namespace offsim::planning
