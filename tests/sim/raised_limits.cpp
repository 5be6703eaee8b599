#include "sim/raised_limits.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>

#include "offsim/sim/plan/planner.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {

Workload table_of(const std::vector<std::pair<std::int64_t, double>>& layers, int steps) {
  std::string table = "name,bytes,compute_ms\n";
  for (std::size_t layer = 0; layer < layers.size(); ++layer)
    table += fmt::format("blocks.{},{}MB,{}\n", layer, layers[layer].first, layers[layer].second);
  Workload workload = parse_layer_table(table, "table.csv");
  set_steps(workload, steps);
  return workload;
}

RaisedLimits draw_raised_limits(std::uint32_t seed, std::int64_t most_layers) {
  constexpr Bytes kMegabyte(1'000'000);
  constexpr int kRaises = 6;
  std::mt19937 random(seed);
  const auto up_to = [&](std::int64_t most) { return 1 + static_cast<std::int64_t>(random() % most); };
  std::vector<std::pair<std::int64_t, double>> layers(3 + up_to(most_layers - 3), {up_to(500), up_to(40)});
  std::int64_t all = 0;
  for (auto& layer : layers) {
    if (seed % 2 == 0) layer = {up_to(500), up_to(40)};
    all += layer.first;
  }
  const std::int64_t largest = std::ranges::max(layers).first;
  RaisedLimits drawn{table_of(layers, static_cast<int>(up_to(12)))};
  Machine machine = preset(seed % 4 < 2 ? "rtx-4090" : "h100");
  set_link(machine, "12GB/s");
  machine.device_memory =
      machine.context + default_margin(machine) + kMegabyte * (50 + largest + up_to(all / 2));
  machine.ram = machine.system_ram + machine.process_ram + kMegabyte * (largest + up_to(all));
  machine.pinned_limit = kMegabyte * (up_to(all));
  drawn.machines.push_back(machine);
  for (int raise = 0; raise < kRaises; ++raise) {
    const std::array limits{&machine.device_memory, &machine.ram, &machine.pinned_limit};
    **limits.at(raise % 3) += kMegabyte * up_to(largest);
    drawn.machines.push_back(machine);
  }
  return drawn;
}

}  // namespace offsim
