#include "offsim/sim/plan/placed/weight_homes.hpp"

#include <algorithm>
#include <tuple>

#include "offsim/schedules/loading.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim::planning {
namespace {

enum class ReadRate : std::uint8_t { EachStep, WhenChosen, WhenMissed, InPrompt, Never };

Table<TensorId, ReadRate> rates_of_reading(const Ranking& ranking, const PlacedPlan& plan) {
  Table<TensorId, ReadRate> rates(plan.decode.placings.size(), ReadRate::EachStep);
  for (const TensorId tensor : ranking.single_experts) {
    if (plan.decode.placings[tensor] == Placing::Streamed && plan.decode.ahead) continue;
    rates[tensor] =
        plan.decode.placings[tensor] == Placing::Cached ? ReadRate::WhenMissed : ReadRate::WhenChosen;
  }
  for (const TensorId tensor : rates.ids()) {
    if (plan.decode.placings[tensor] == Placing::Resident) rates[tensor] = ReadRate::InPrompt;
  }
  for (const TensorId tensor : ranking.idle) rates[tensor] = ReadRate::Never;
  return rates;
}

// Removes and returns those that do not fit, in the order given.
std::vector<TensorId> take_excess(const Workload& workload, std::vector<TensorId>& tensors, Bytes room) {
  std::vector<TensorId> excess;
  for (const TensorId tensor : std::exchange(tensors, {})) {
    const bool fits = workload.tensors[tensor].bytes <= room;
    if (fits) room -= workload.tensors[tensor].bytes;
    (fits ? tensors : excess).push_back(tensor);
  }
  return excess;
}

}  // namespace

void choose_weight_homes(const Workload& workload, const Ranking& ranking, RamBudget budget, Bytes buffers,
                         PlacedPlan& plan) {
  const Table<TensorId, ReadRate> rates = rates_of_reading(ranking, plan);
  const auto& prefill = plan.prefill.placings;
  const auto& decode = plan.decode.placings;
  std::vector<TensorId> held;
  std::ranges::copy_if(workload.tensors.ids(), std::back_inserter(held), [&](TensorId tensor) {
    return prefill[tensor] != Placing::Resident || decode[tensor] != Placing::Resident;
  });
  // Weights that loading copies are in RAM already, and making them pinned needs room for one more.
  const bool is_mapped = has_checkpoint(workload) &&
                         (plan.micro_batch || can_stay_in_files(workload, workload.components.front()));
  std::ranges::stable_sort(held, {}, [&](TensorId tensor) {
    return std::tuple(rates[tensor], decode[tensor] == Placing::Cpu && rates[tensor] == ReadRate::EachStep,
                      prefill[tensor] == Placing::Resident, -workload.tensors[tensor].bytes.count());
  });
  Bytes room = budget.weights.value_or(kUnlimitedRam) - buffers;
  if (!is_mapped && !held.empty()) {
    const Bytes largest = std::ranges::max(workload.tensors, {}, &Tensor::bytes).bytes;
    if (totals(workload).weight_bytes + largest > room) room = Bytes();
  }
  const std::vector<TensorId> on_disk = take_excess(workload, held, room);

  std::ranges::stable_sort(held, {}, [&](TensorId tensor) {
    const bool stays_on_host = decode[tensor] == Placing::Cpu;
    return std::tuple(stays_on_host && prefill[tensor] != Placing::Streamed,
                      stays_on_host || rates[tensor] >= ReadRate::InPrompt);
  });
  const Bytes pinnable = budget.pinned.value_or(kUnlimitedRam) - buffers;
  plan.pinned = pinnable >= Bytes(0);
  for (const TensorId tensor : take_excess(workload, held, pinnable)) {
    if (is_mapped || plan.pinned) plan.homes[tensor] = is_mapped ? Place::Pageable : Place::Disk;
  }
  for (const TensorId tensor : on_disk) {
    if (plan.pinned) plan.homes[tensor] = Place::Disk;
  }
}

}  // namespace offsim::planning
