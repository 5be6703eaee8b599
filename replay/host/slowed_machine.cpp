#include "offsim/replay/host/slowed_machine.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "offsim/workloads/kernel_cost.hpp"

namespace offsim::host {
namespace {

// A copy's memcpy takes at most this share of its paced time, so it keeps up and disturbs little.
constexpr double kCopyShare = 0.25;
// Reading weights takes about this share of a kernel at most; its speed depends on the caches.
constexpr double kReadingShare = 0.5;
// A schedule may wait once for each weight, and waking a thread takes tens of microseconds.
constexpr double kSecondsPerWeight = 250e-6;
constexpr double kShortestRunSeconds = 0.05;

constexpr std::array kLinkRates{&Machine::pinned_upload_rate, &Machine::pinned_download_rate,
                                &Machine::pageable_upload_rate, &Machine::pageable_download_rate};

// One kernel over the whole run.
struct Demand {
  double calls = 0;
  double weights = 0;
  double weight_bytes = 0;
  double target_seconds = 0;  // of one call on the target
  double least_seconds = 0;   // of one call here, with no product of activations
};

Table<KernelId, Demand> find_demands(const Workload& workload, const Machine& target, const Rates& rates) {
  Table<PassId, double> calls(workload.passes.size());
  for (const Stage& stage : workload.stages) {
    for (const PassId pass : stage.passes) ++calls[pass];
  }
  Table<KernelId, Demand> demands(workload.kernels.size());
  for (const PassId pass : workload.passes.ids()) {
    for (const Step& each : workload.passes[pass].steps) {
      const auto* run = std::get_if<step::Run>(&each);
      if (run == nullptr) continue;
      Demand& demand = demands[run->kernel];
      demand.calls += calls[pass];
      for (const TensorId tensor : run->reads) {
        demand.weights += calls[pass];
        demand.weight_bytes += calls[pass] * workload.tensors[tensor].bytes.real();
      }
    }
  }
  for (const KernelId kernel : workload.kernels.ids()) {
    Demand& demand = demands[kernel];
    const double reading = demand.weights * rates.weight_cost + demand.weight_bytes / rates.weight_rate;
    demand.least_seconds = rates.kernel_cost + reading / std::max(1.0, demand.calls);
    demand.target_seconds = to_seconds(kernel_time(workload.kernels[kernel], target));
  }
  return demands;
}

double choose_stretch(const Table<KernelId, Demand>& demands, const Machine& target, const Rates& rates) {
  double compute = 0;
  double copy = 0;
  double weights = 0;
  for (const Demand& demand : demands) {
    compute += demand.calls * demand.target_seconds;
    copy += seconds_at(target.pinned_upload_rate, demand.weight_bytes);
    weights += demand.weights;
  }
  double stretch = 1;
  for (const auto rate : kLinkRates)
    stretch = std::max(stretch, (target.*rate).value / rates.copy_rate / kCopyShare);
  if (compute + copy == 0) return stretch;
  stretch = std::max(stretch, std::max(kShortestRunSeconds, weights * kSecondsPerWeight) / (compute + copy));

  // No stretch is enough for a kernel that takes no time, so a little excess is let through.
  const double allowed = std::max(0.05 * compute, 0.005 * copy);
  const auto excess = [&] {
    double seconds = 0;
    for (const Demand& demand : demands) {
      seconds += demand.calls *
                 std::max(0.0, demand.least_seconds / kReadingShare / stretch - demand.target_seconds);
    }
    return seconds;
  };
  while (excess() > allowed) stretch *= 1.05;
  return stretch;
}

Machine describe_host(const Machine& target, const Rates& rates, double stretch) {
  const auto measured = [](double value) { return exact(value, Basis::Measured, "the host back end"); };
  Machine machine{.name = "host",
                  .description = fmt::format("this computer imitating {}", target.name),
                  .copy_engines = target.copy_engines};
  for (const auto rate : kLinkRates) {
    const double paced = (target.*rate).value / stretch;
    machine.*rate = exact(paced > 0 ? paced : rates.copy_rate * kCopyShare, Basis::Given, "paced");
  }
  machine.launch_cost = machine.copy_call_cost = machine.event_cost = measured(rates.enqueue_cost);
  machine.sync_cost = measured(rates.wake_cost);
  machine.host_copy_rate = measured(rates.copy_rate);
  machine.disk_read_rate = measured(rates.disk_read_rate);
  machine.disk_write_rate = measured(rates.disk_write_rate);
  return machine;
}

}  // namespace

SlowedMachine slow_down(const Workload& workload, const Machine& target, const Rates& rates) {
  const Table<KernelId, Demand> demands = find_demands(workload, target, rates);
  const double stretch = choose_stretch(demands, target, rates);
  SlowedMachine slowed{.model = {.machine = describe_host(target, rates, stretch), .stretch = stretch}};
  for (const Demand& demand : demands) {
    const double spare = std::max(0.0, demand.target_seconds * stretch - demand.least_seconds);
    const double products = std::round(spare / rates.product_cost);
    slowed.model.kernel_times.push_back(from_seconds(demand.least_seconds + products * rates.product_cost));
    slowed.activation_products.add(static_cast<std::int64_t>(products));
  }
  slowed.model.notes.push_back(fmt::format(
      "This is a host replay, not a GPU result: time is stretched {:.1f} times so that this computer "
      "keeps the ratio of compute to copy of {}.",
      stretch, target.name));
  return slowed;
}

}  // namespace offsim::host
