#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "offsim/schedules/plan/uses.hpp"
#include "offsim/sim/plan/activations.hpp"
#include "offsim/workloads/machine.hpp"

// What the planner needs to know of one component on one machine. Times are nanoseconds.
namespace offsim::planning {

// How far the host has got, and when the compute stream will have run all that it was given.
struct Clocks {
  double host = 0;
  double compute = 0;
};

// What a run of kernels and syncs does to the clocks, as a 2x2 matrix of longest paths.
struct Stretch {
  static constexpr double kNoPath = -std::numeric_limits<double>::infinity();

  double host = 0;
  double compute = 0;
  double host_to_compute = kNoPath;
  double compute_to_host = kNoPath;

  [[nodiscard]] Clocks after(Clocks now) const {
    return {std::max(now.host + host, now.compute + compute_to_host),
            std::max(now.compute + compute, now.host + host_to_compute)};
  }
  [[nodiscard]] Stretch then(const Stretch& next) const {
    const Clocks from_host = next.after({host, host_to_compute});
    const Clocks from_compute = next.after({compute_to_host, compute});
    return {from_host.host, from_compute.compute, from_host.compute, from_compute.host};
  }
  // The time of each, if it is repeated for ever.
  [[nodiscard]] double period() const {
    return std::max({host, compute, (host_to_compute + compute_to_host) / 2});
  }
};

Stretch stretch_of(const Step& step, const Workload& workload, const Machine& machine);

// The least thing that the planner moves: a module's own tensors that are always read together.
struct Item {
  std::vector<TensorId> tensors;
  Bytes bytes;
  Bytes footprint;         // as a resident
  double position = 0;     // the share of its pass that is over when it is first read
  double uploads = 0;      // over the whole run, if it is streamed
  bool repeats = false;    // some pass reads it again after another item
  std::size_t passes = 0;  // equal for items that the same passes read
};

// Each tensor's index in `items`, or -1.
std::vector<std::int32_t> item_of_each_tensor(const Workload& workload, const std::vector<Item>& items);

// With each item streamed on its own.
std::vector<Use> streamed_uses(std::span<const Reading> readings, const std::vector<Item>& items);

// Only the markers that border on a read are kept, and the first and the last.
struct PassProfile {
  std::vector<Reading> readings;   // of items
  std::vector<Stretch> stretches;  // before each marker, then after the last
  bool sampled = false;
};

// The start of a stage. Each pass also stands for some of the later ones, which are not estimated.
struct Sample {
  std::vector<std::size_t> passes;  // in Profile::passes; one more than is timed, if the stage goes on
  std::vector<double> weights;
};

inline constexpr std::size_t kFewItems = 64;  // such a component is cheap to search

struct Profile {
  ComponentId component;
  std::vector<Item> items;      // by position
  std::vector<TensorId> fixed;  // always resident: empty, or read where no hook can bring them
  Bytes fixed_footprint;
  Bytes footprint;  // of the items
  Bytes largest;
  Bytes least_buffer;  // with every item streamed
  std::vector<PassProfile> passes;
  std::vector<Sample> samples;
  std::int64_t stages = 0;
  std::int64_t calls = 0;  // passes in all its stages
  double pass_time = 0;    // the mean, with every weight resident
  double pass_bytes = 0;   // the mean upload, with none
  Activations activations;
};

Profile profile_of(const Workload& workload, ComponentId component, const Machine& machine);

// The same with neighbours merged into items of up to `size`, so that the search's time is bounded.
Profile coarsened(const Profile& fine, Bytes size);

}  // namespace offsim::planning
