#include "offsim/sim/sampling.hpp"

#include <algorithm>

#include "offsim/core/parallel.hpp"
#include "offsim/core/statistics.hpp"
#include "offsim/schedules/compiled.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/waste.hpp"
#include "offsim/sim/simulate.hpp"

namespace offsim {

std::vector<SampledRun> sample_runs(const std::function<Workload(std::uint32_t)>& draw,
                                    const Schedule& schedule, const Machine& machine,
                                    std::uint32_t first_seed, std::size_t count) {
  std::vector<SampledRun> runs(count);
  for_each_in_parallel(count, [&](std::size_t index) {
    const auto seed = static_cast<std::uint32_t>(first_seed + index);
    const Workload workload = draw(seed);
    const Program program = lower(workload, schedule);
    const Timing timing = run_engine(workload, program, machine);
    runs[index] = {.seed = seed,
                   .total = timing.total,
                   .step = steady_step(workload, without_compile_time(workload, program, timing.passes)),
                   .uploaded = count_all_passes(program).h2d_bytes,
                   .wasted = wasted_upload_bytes(workload, program),
                   .peak_device = timing.peak_device,
                   .fits = fits(timing, machine),
                   .safe = find_hazards(workload, program).empty()};
  });
  return runs;
}

Spread spread_of(std::vector<double> values) {
  std::ranges::sort(values);
  const std::size_t count = values.size();
  return {.least = values.front(),
          .median = median(values),
          .p95 = values[(95 * count + 99) / 100 - 1],
          .most = values.back()};
}

}  // namespace offsim
