#include "offsim/schedules/passes_to_check.hpp"

#include <algorithm>

namespace offsim {
namespace {

constexpr std::size_t kLongestCycle = 1024;  // passes; a longer cycle is checked in full

// How many passes from `now` only continue a cycle that has already gone round `turns` times.
std::size_t passes_to_skip(const std::vector<BodyId>& bodies, std::size_t now, std::size_t turns) {
  for (std::size_t cycle = 1; cycle <= std::min(kLongestCycle, now / turns); ++cycle) {
    std::size_t start = now;
    while (start + (turns - 1) * cycle > now && bodies[start - 1] == bodies[start - 1 - cycle]) --start;
    if (start + (turns - 1) * cycle > now) continue;
    std::size_t end = now;
    while (end < bodies.size() && bodies[end] == bodies[end - cycle]) ++end;
    if (end - now >= cycle) return (end - now) / cycle * cycle;
  }
  return 0;
}

}  // namespace

std::vector<NumberedPass> passes_to_check(const Program& program) {
  // A race within a cycle shows by its second turn. An order that spans the cycle passes through
  // each stream and the host at most once, and a hop takes at most two turns. More turns add nothing.
  const std::size_t turns = 2 * (program.streams.size() + 1);

  std::vector<NumberedPass> passes;
  std::int64_t earlier_passes = 0;
  for (std::size_t stage = 0; stage < program.stages.size(); ++stage) {
    std::vector<BodyId> bodies;
    for (const Repeat& repeat : program.stages[stage]) bodies.insert(bodies.end(), repeat.times, repeat.body);
    for (std::size_t index = 0; index < bodies.size();) {
      const std::size_t skipped = passes_to_skip(bodies, index, turns);
      if (skipped == 0)
        passes.push_back({stage, bodies[index], earlier_passes + static_cast<std::int64_t>(index) + 1});
      index += std::max<std::size_t>(skipped, 1);
    }
    earlier_passes += static_cast<std::int64_t>(bodies.size());
  }
  return passes;
}

}  // namespace offsim
