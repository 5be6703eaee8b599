#include "offsim/sim/plan/placed/ranking.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "offsim/schedules/language/placed_pass.hpp"
#include "offsim/sim/plan/placed/expert_reads.hpp"

namespace offsim::planning {
namespace {

struct TensorUsage {
  std::int64_t passes = 0;  // that read more than a few rows of it
  std::size_t order = 0;    // of the first kernel that does
};

Table<TensorId, TensorUsage> survey_reads(const Workload& workload, Ranking& ranking) {
  std::map<PassId, std::int64_t> calls;
  for (const Stage& stage : workload.stages) {
    for (const PassId pass : stage.passes) ++calls[pass];
  }
  Table<TensorId, TensorUsage> usage(workload.tensors.size());
  std::size_t order = 0;
  const auto survey = [&](const step::Run& run, std::int64_t times) {
    Bytes together;
    for (const TensorId tensor : run.reads) together += workload.tensors[tensor].bytes;
    for (const TensorId tensor : run.reads) {
      if (is_look_up(workload.kernels[run.kernel], workload.tensors[tensor])) {
        ranking.is_looked_up[tensor] = true;
        continue;
      }
      ranking.read_together[tensor] = std::max(ranking.read_together[tensor], together);
      if (usage[tensor].passes == 0) usage[tensor].order = order;
      usage[tensor].passes += times;
    }
    ++order;
  };
  for (const auto& [pass, times] : calls) {
    for (const Step& each : workload.passes[pass].steps) {
      if (const auto* run = std::get_if<step::Run>(&each)) survey(*run, times);
    }
  }
  return usage;
}

// Each tensor is in one block at least.
std::vector<TensorBlock> blocks_of_model(const Workload& workload,
                                         const Table<TensorId, TensorUsage>& usage) {
  std::vector<TensorBlock> blocks(1);
  if (!workload.decoder) {
    for (const Module& module : workload.modules) {
      if (!module.tensors.empty()) blocks.push_back(module.tensors);
    }
    std::ranges::stable_sort(blocks.begin() + 1, blocks.end(), {},
                             [&](const TensorBlock& block) { return usage[block.front()].order; });
    return blocks;
  }
  Table<TensorId, bool> is_in_layer(workload.tensors.size(), false);
  for (const DecoderLayer& layer : workload.decoder->layers) {
    TensorBlock& block = blocks.emplace_back();
    for (const DecoderWeight& weight : layer.weights) is_in_layer[block.emplace_back(weight.tensor)] = true;
  }
  std::ranges::copy_if(workload.tensors.ids(), std::back_inserter(blocks.front()),
                       [&](TensorId tensor) { return !is_in_layer[tensor]; });
  return blocks;
}

void rank_experts(const Workload& workload, const ExpertReads& reads, Ranking& ranking) {
  ranking.experts.resize(workload.mixture->layers.size());
  for (const TensorId tensor : workload.tensors.ids()) {
    if (const auto layer = reads.layer_of(tensor)) ranking.experts[*layer].push_back(tensor);
  }
  for (const std::size_t index : spread_order(ranking.experts.size())) {
    const ExpertLayer& layer = workload.mixture->layers[index];
    std::vector<Bytes> sizes;
    for (std::int32_t expert = 0; expert < layer.experts; ++expert)
      sizes.push_back(expert_bytes(workload, layer, expert));
    ranking.one_choice = std::max(ranking.one_choice, std::ranges::max(sizes) * layer.top_k);
    std::ranges::copy(ranking.experts[index], std::back_inserter(ranking.single_experts));
  }
}

}  // namespace

std::vector<std::size_t> spread_order(std::size_t count) {
  // Van der Corput's sequence: an index's binary digits, mirrored at the point.
  const auto mirrored = [](std::size_t index) {
    double value = 0;
    for (double digit = 0.5; index > 0; index /= 2, digit /= 2)
      value += digit * static_cast<double>(index % 2);
    return value;
  };
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, mirrored);
  return order;
}

Ranking rank_weights(const Workload& workload, bool knows_popularity) {
  Ranking ranking{.is_looked_up = Table<TensorId, bool>(workload.tensors.size(), false),
                  .read_together = Table<TensorId, Bytes>(workload.tensors.size())};
  const Table<TensorId, TensorUsage> usage = survey_reads(workload, ranking);
  const ExpertReads reads(workload);
  Table<TensorId, bool> is_ranked(workload.tensors.size(), false);
  for (const TensorBlock& block : blocks_of_model(workload, usage)) {
    TensorBlock dense;
    for (const TensorId tensor : block) {
      if (reads.layer_of(tensor) || is_ranked[tensor]) continue;
      is_ranked[tensor] = true;
      (usage[tensor].passes > 0 ? dense : ranking.idle).push_back(tensor);
    }
    if (!dense.empty() || workload.decoder || ranking.dense.empty())
      ranking.dense.push_back(std::move(dense));
  }
  std::map<std::size_t, TensorBlock> by_kernel;
  for (const TensorBlock& block : ranking.dense) {
    for (const TensorId tensor : block) by_kernel[usage[tensor].order].push_back(tensor);
  }
  for (auto& entry : by_kernel) ranking.kernels.push_back(std::move(entry.second));
  if (!workload.mixture) return ranking;
  rank_experts(workload, reads, ranking);
  if (knows_popularity)
    std::ranges::stable_sort(ranking.single_experts, {},
                             [&](TensorId tensor) { return -usage[tensor].passes; });
  return ranking;
}

}  // namespace offsim::planning
