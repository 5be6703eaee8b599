#include "offsim/schedules/policies/sglang_hosting.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>

namespace offsim::sglang {
namespace {

constexpr Bytes kLeastLeftFree = kGiB * 4;
constexpr double kShareLeftFree = 0.05;
constexpr std::int64_t kStagingSlots = 2;

Bytes hosted_bytes(const HostedModel& model) {
  Bytes sum;
  for (const std::size_t block : model.by_worth) sum += model.blocks.units[block].bytes;
  return sum;
}

}  // namespace

Bytes room_for_copies(Bytes free_ram) {
  return free_ram - std::max(kLeastLeftFree, Bytes::rounded(kShareLeftFree * free_ram.real()));
}

Bytes staging_for(const Workload& workload, const Division& blocks, std::size_t first, std::size_t count) {
  Bytes largest;
  for (std::size_t block = first; block < first + count; ++block) {
    std::uint64_t sum = 0;
    for (const TensorId tensor : blocks.units[block].tensors)
      sum += std::bit_ceil(static_cast<std::uint64_t>(workload.tensors[tensor].bytes.count()));
    largest = std::max(largest, Bytes(static_cast<std::int64_t>(sum)));
  }
  return largest * kStagingSlots;
}

std::vector<std::vector<bool>> blocks_left_in_files(const std::vector<HostedModel>& models, Bytes free_ram,
                                                    bool pins) {
  std::vector<std::vector<bool>> in_files;
  Bytes wanted;
  Bytes staging;
  Bytes unavoidable;
  for (const HostedModel& model : models) {
    in_files.emplace_back(model.blocks.units.size(), false);
    wanted += hosted_bytes(model);
    if (model.can_be_mapped) {
      staging += model.staging;
    } else {
      unavoidable += hosted_bytes(model);
    }
  }
  if (wanted <= room_for_copies(free_ram)) return in_files;

  std::vector<std::size_t> order(models.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t index) {
    return std::pair(models[index].is_denoiser, hosted_bytes(models[index]));
  });
  Bytes room = std::min(room_for_copies(free_ram), free_ram - staging) - unavoidable;
  for (const std::size_t index : order) {
    const HostedModel& model = models[index];
    if (!model.can_be_mapped) continue;
    const bool may_copy = pins || hosted_bytes(model) <= room;
    for (const std::size_t block : model.by_worth) {
      const Bytes size = model.blocks.units[block].bytes;
      if (may_copy && size <= room) {
        room -= size;
      } else {
        in_files[index][block] = true;
      }
    }
  }
  return in_files;
}

}  // namespace offsim::sglang
