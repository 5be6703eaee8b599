#pragma once

#include <string>
#include <string_view>

#include "offsim/workloads/machine.hpp"

namespace offsim {

inline constexpr int kMostCpuCores = 4096;

// Modules and their 64-bit channels, as in `ddr5-6000x2`, or a sustained rate. The error starts with `what`.
Figure parse_ram_rate(std::string_view text, std::string_view what);

// Uploads are then no faster than `rate`, and assumed cores are enough to reach it.
void set_ram_rate(Machine& machine, const Figure& rate);

// Raises an assumed number of cores until they can read at the RAM's rate.
void assume_enough_cores(Machine& machine);

// One sentence on what the CPU's kernels rest on.
std::string describe_cpu(const Machine& machine);

}  // namespace offsim
