#pragma once

#include "offsim/sim/plan/bound.hpp"

// The bound for language models and mixtures of experts, whose scope is AnyProcessor. docs/planner.md derives
// it.
namespace offsim {

// The best that the machine could do with a workload that has a Decoder.
struct GenerationBound {
  Nanoseconds step;  // the mean over the decoding
  Nanoseconds first_token;
  double tokens_per_s = 0;  // of all sequences together; 0 where nothing takes time
};

GenerationBound generation_bound(const Workload& workload, const Machine& machine);

// On the mean of these passes of the stage.
StepBound bound_on_any_processor(const Workload& workload, const Machine& machine, std::size_t stage,
                                 std::size_t first, std::size_t count);

// The least mean step of a decoding for a schedule that knows only how often this run chooses each fused
// expert, and what the last token chose. It is an estimate and no bound, since such a schedule can be lucky.
Nanoseconds step_without_foresight(const Workload& workload, const Machine& machine);

}  // namespace offsim
