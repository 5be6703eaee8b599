#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/workload.hpp"

// One schedule over many draws of a workload whose passes are random.
namespace offsim {

struct SampledRun {
  std::uint32_t seed = 0;
  Nanoseconds total;
  Nanoseconds step;
  Bytes uploaded;
  Bytes wasted;
  Bytes peak_device;
  bool fits = true;
  bool safe = true;
};

// Seeds count up from `first_seed`. Uses every core, so `draw` is called from several threads.
std::vector<SampledRun> sample_runs(const std::function<Workload(std::uint32_t)>& draw,
                                    const Schedule& schedule, const Machine& machine,
                                    std::uint32_t first_seed, std::size_t count);

struct Spread {
  double least = 0;
  double median = 0;
  double p95 = 0;  // the least value that 95% do not exceed
  double most = 0;
};

Spread spread_of(std::vector<double> values);  // at least one

}  // namespace offsim
