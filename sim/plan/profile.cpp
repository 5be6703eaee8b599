#include "offsim/sim/plan/profile.hpp"

#include <map>
#include <numeric>

#include "offsim/workloads/kernel_cost.hpp"

namespace offsim::planning {
namespace {

using ReadPlaces = std::vector<std::pair<std::size_t, std::int32_t>>;  // pass and gap

// A pass whose readings are still of tensors.
PassProfile outline_of(const Pass& pass, const Workload& workload, const Machine& machine) {
  const PassReadings found = readings_of(workload, pass);
  std::vector<bool> reads(found.markers + 1, false);
  for (const Reading& reading : found.readings) reads[reading.gap] = true;

  PassProfile profile{.stretches = {Stretch()}};
  std::vector<std::int32_t> renumbered{0};  // each gap
  Markers markers(workload);
  for (const Step& each : pass.steps) {
    if (!markers.take(each)) {
      profile.stretches.back() = profile.stretches.back().then(stretch_of(each, workload, machine));
      continue;
    }
    const auto marker = static_cast<std::int32_t>(renumbered.size()) - 1;
    if (marker == 0 || marker + 1 == found.markers || reads[marker] || reads[marker + 1])
      profile.stretches.emplace_back();
    renumbered.push_back(static_cast<std::int32_t>(profile.stretches.size()) - 1);
  }
  for (const Reading& reading : found.readings)
    profile.readings.push_back({renumbered[reading.gap], reading.item});
  return profile;
}

// For each stretch, the share of the pass before it.
std::vector<double> positions_in(const PassProfile& pass) {
  std::vector<double> times{0};
  Clocks clocks;
  for (const Stretch& stretch : pass.stretches) {
    clocks = stretch.after(clocks);
    times.push_back(std::max(clocks.host, clocks.compute));
  }
  const double total = std::max(times.back(), 1.0);
  for (double& time : times) time /= total;
  return times;
}

Bytes footprint_of(const Tensor& tensor, const Machine& machine) {
  return machine.caching_allocators ? slot_size(tensor.bytes) : tensor.bytes;
}

void find_items(const Workload& workload, const Machine& machine, Profile& profile) {
  const Component& component = workload.components[profile.component];
  std::map<TensorId, ReadPlaces> places;
  std::vector<std::vector<double>> positions;
  for (const PassProfile& pass : profile.passes) {
    for (const Reading& reading : pass.readings) {
      ReadPlaces& own = places[TensorId(reading.item)];
      const std::pair place(positions.size(), reading.gap);
      if (own.empty() || own.back() != place) own.push_back(place);
    }
    positions.push_back(positions_in(pass));
  }
  std::vector<TensorId> fixed = read_outside_modules(workload, profile.component);
  for (const TensorId tensor : component.tensors) {
    if (workload.tensors[tensor].bytes == Bytes(0)) fixed.push_back(tensor);
  }
  for (const TensorId tensor : fixed) {
    if (places.erase(tensor) == 0) continue;
    profile.fixed.push_back(tensor);
    profile.fixed_footprint += footprint_of(workload.tensors[tensor], machine);
  }

  std::map<TensorId, ModuleId> owners;
  for (const ModuleId module : component.modules) {
    for (const TensorId tensor : workload.modules[module].tensors) owners.emplace(tensor, module);
  }
  std::map<std::pair<ReadPlaces, ModuleId>, Item> items;
  for (const auto& [tensor, own] : places) {
    Item& item = items[{own, owners[tensor]}];
    item.tensors.push_back(tensor);
    item.bytes += workload.tensors[tensor].bytes;
    item.footprint += footprint_of(workload.tensors[tensor], machine);
  }
  std::map<std::vector<std::size_t>, std::size_t> pass_sets;
  for (auto& [key, item] : items) {
    std::vector<std::size_t> passes;
    for (const auto& place : key.first) passes.push_back(place.first);
    passes.erase(std::unique(passes.begin(), passes.end()), passes.end());
    item.passes = pass_sets.try_emplace(passes, pass_sets.size()).first->second;
    item.position = positions[passes.front()][key.first.front().second];
    profile.footprint += item.footprint;
    profile.largest = std::max(profile.largest, item.footprint);
    profile.items.push_back(std::move(item));
  }
  std::ranges::stable_sort(profile.items, {}, &Item::position);
}

Bytes least_buffer_of(const Profile& profile, bool arena) {
  std::vector<std::vector<Use>> passes;
  passes.reserve(profile.passes.size());
  for (const PassProfile& pass : profile.passes)
    passes.push_back(streamed_uses(pass.readings, profile.items));
  return least_buffer_for(std::move(passes), arena);
}

// Keeps only the markers at which an item is needed or released, and the first and the last.
PassProfile with_fewer_markers(const PassProfile& fine, const std::vector<Item>& items) {
  const std::vector<Use> uses = streamed_uses(fine.readings, items);
  std::vector<bool> matters(fine.stretches.size() - 1, false);
  if (!matters.empty()) matters.front() = matters.back() = true;
  for (const Use& use : uses) matters[use.need] = matters[use.release] = true;
  PassProfile pass{.stretches = {fine.stretches.front()}, .sampled = fine.sampled};
  std::vector<std::int32_t> renumbered{0};  // each gap
  for (std::size_t marker = 0; marker < matters.size(); ++marker) {
    if (matters[marker]) pass.stretches.emplace_back();
    pass.stretches.back() = pass.stretches.back().then(fine.stretches[marker + 1]);
    renumbered.push_back(static_cast<std::int32_t>(pass.stretches.size()) - 1);
  }
  for (const Reading& reading : fine.readings) {
    const Reading own{renumbered[reading.gap], reading.item};
    if (pass.readings.empty() || pass.readings.back().gap != own.gap || pass.readings.back().item != own.item)
      pass.readings.push_back(own);
  }
  return pass;
}

// Turns readings of tensors into readings of items, and counts what streaming each would upload.
void read_items(const Workload& workload, const std::vector<double>& calls, Profile& profile) {
  const std::vector<std::int32_t> item_of = item_of_each_tensor(workload, profile.items);
  for (std::size_t index = 0; index < profile.passes.size(); ++index) {
    PassProfile& pass = profile.passes[index];
    std::vector<std::int32_t> latest_gap(profile.items.size(), -1);
    for (const Reading& reading : std::exchange(pass.readings, {})) {
      const std::int32_t item = item_of[reading.item];
      if (item >= 0 && std::exchange(latest_gap[item], reading.gap) != reading.gap)
        pass.readings.push_back({reading.gap, item});
    }
    const double share = calls[index] / static_cast<double>(std::max<std::int64_t>(profile.calls, 1));
    for (const Use& use : streamed_uses(pass.readings, profile.items)) {
      Item& item = profile.items[use.group];
      item.uploads += calls[index];
      item.repeats = item.repeats || use.occurrence > 0;
      profile.pass_bytes += share * item.bytes.real();
    }
    Stretch whole;
    for (const Stretch& stretch : pass.stretches) whole = whole.then(stretch);
    profile.pass_time += share * whole.period();
  }
}

// Small models are cheap to estimate, and their few layers make longer cycles, so more passes are taken.
Sample sample_of(const std::vector<std::size_t>& passes, const Profile& profile, std::size_t period) {
  constexpr std::size_t kPassesOfSmallModel = 8;
  constexpr std::size_t kMostPasses = 12;
  std::size_t count = std::max(2 * period + 1, profile.items.size() <= kFewItems ? kPassesOfSmallModel : 0);
  std::vector<bool> seen(profile.passes.size(), false);
  for (std::size_t index = 0; index < std::min(passes.size(), kMostPasses); ++index) {
    if (!seen[passes[index]]) count = std::max(count, index + 2);
    seen[passes[index]] = true;
  }
  count = std::min({count, passes.size(), kMostPasses});

  const bool goes_on = count < passes.size();
  Sample sample{.passes = {passes.begin(), passes.begin() + static_cast<std::ptrdiff_t>(count + goes_on)},
                .weights = std::vector<double>(count, 1)};
  std::map<std::size_t, double> later;
  for (std::size_t index = count; index < passes.size(); ++index) ++later[passes[index]];
  for (const auto& [pass, times] : later) {
    std::vector<std::size_t> stand_ins;  // like passes, warm ones first; else any
    for (std::size_t index = count; index-- > 0;) {
      if (passes[index] == pass && (stand_ins.empty() || 2 * index >= count)) stand_ins.push_back(index);
    }
    if (stand_ins.empty()) {
      stand_ins.resize(count - 1);
      std::iota(stand_ins.begin(), stand_ins.end(), 1);
    }
    for (const std::size_t index : stand_ins)
      sample.weights[index] += times / static_cast<double>(stand_ins.size());
  }
  return sample;
}

}  // namespace

std::vector<std::int32_t> item_of_each_tensor(const Workload& workload, const std::vector<Item>& items) {
  std::vector<std::int32_t> item_of(workload.tensors.size(), -1);
  for (std::int32_t index = 0; index < std::ssize(items); ++index) {
    for (const TensorId tensor : items[index].tensors) item_of[tensor.index] = index;
  }
  return item_of;
}

std::vector<Use> streamed_uses(std::span<const Reading> readings, const std::vector<Item>& items) {
  std::vector<std::int32_t> itself(items.size());
  std::iota(itself.begin(), itself.end(), 0);
  std::vector<SizedGroup> groups;
  groups.reserve(items.size());
  for (const Item& item : items) groups.push_back({item.bytes});
  return find_uses(readings, itself, groups);
}

Stretch stretch_of(const Step& step, const Workload& workload, const Machine& machine) {
  if (const auto* run = std::get_if<step::Run>(&step)) {
    const double launch = from_seconds(machine.launch_cost.value).real();
    const double time = kernel_time(workload.kernels[run->kernel], machine).real();
    return {.host = launch, .compute = time, .host_to_compute = launch + time};
  }
  if (!std::holds_alternative<step::Sync>(step)) return {};
  const double sync = from_seconds(machine.sync_cost.value).real();
  return {.host = sync, .compute_to_host = sync};
}

Profile profile_of(const Workload& workload, ComponentId component, const Machine& machine) {
  // A stage's output would stay in a block, and keep it from the next stage.
  Profile profile{.component = component,
                  .activations = memory_for(requests_of(workload, component, machine), machine,
                                            workload.stages.size() == 1)};
  Table<PassId, std::size_t> local(workload.passes.size());
  for (const PassId pass : every_pass_of(workload, component)) {
    local[pass] = profile.passes.size();
    profile.passes.push_back(outline_of(workload.passes[pass], workload, machine));
  }
  find_items(workload, machine, profile);

  std::vector<double> calls(profile.passes.size());
  std::map<std::vector<std::size_t>, double> stages;  // equal ones are estimated once
  for (const Stage& stage : workload.stages) {
    if (stage.component != component) continue;
    std::vector<std::size_t> passes;
    passes.reserve(stage.passes.size());
    for (const PassId pass : stage.passes) ++calls[passes.emplace_back(local[pass])];
    ++stages[passes];
    ++profile.stages;
    profile.calls += std::ssize(passes);
  }
  read_items(workload, calls, profile);
  profile.least_buffer = least_buffer_of(profile, machine.caching_allocators);
  const bool repeated = workload.stages[workload.repeated_stage].component == component;
  for (const auto& [passes, times] : stages) {
    Sample& sample = profile.samples.emplace_back(sample_of(passes, profile, repeated ? workload.period : 1));
    for (double& weight : sample.weights) weight *= times;
    for (const std::size_t pass : sample.passes) profile.passes[pass].sampled = true;
  }
  return profile;
}

Profile coarsened(const Profile& fine, Bytes size) {
  Profile coarse = fine;
  coarse.items.clear();
  std::vector<std::int32_t> merged_into;
  merged_into.reserve(fine.items.size());
  for (const Item& item : fine.items) {
    Item* last = coarse.items.empty() ? nullptr : &coarse.items.back();
    if (last == nullptr || last->repeats || item.repeats || last->passes != item.passes ||
        last->footprint + item.footprint > size) {
      coarse.items.push_back(item);
    } else {
      last->tensors.insert(last->tensors.end(), item.tensors.begin(), item.tensors.end());
      last->bytes += item.bytes;
      last->footprint += item.footprint;
    }
    coarse.largest = std::max(coarse.largest, coarse.items.back().footprint);
    merged_into.push_back(static_cast<std::int32_t>(coarse.items.size()) - 1);
  }
  for (PassProfile& pass : coarse.passes) {
    for (Reading& reading : pass.readings) reading.item = merged_into[reading.item];
    pass = with_fewer_markers(pass, coarse.items);
  }
  coarse.least_buffer = least_buffer_of(coarse, true);
  return coarse;
}

}  // namespace offsim::planning
