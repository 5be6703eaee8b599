#pragma once

#include <cstdint>
#include <vector>

#include "command.hpp"
#include "offsim/schedules/other_paths.hpp"
#include "offsim/workloads/workload.hpp"

// The options that make passes differ: step caching and expert routing.
namespace offsim::cli {

std::vector<Option> varying_options();

bool varies_passes(const Arguments& arguments);
bool draws_at_random(const Arguments& arguments);
std::uint32_t read_seed(const Arguments& arguments);
OtherPaths read_other_paths(const Arguments& arguments, const Workload& undrawn,
                            const std::function<void(Workload&)>& finish);
void apply_varying_options(const Arguments& arguments, Workload& workload, std::uint32_t seed);

// The two halves of read_workload, for a command that draws many times. The second prints nothing, so any
// thread may call it.
Workload read_workload_to_draw(const Arguments& arguments);
Workload draw_workload(const Arguments& arguments, Workload workload, std::uint32_t seed);

}  // namespace offsim::cli
