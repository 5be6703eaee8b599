#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "offsim/workloads/workload.hpp"

// Pipelines whose steps span several stages: Wan 2.2 hands over to a second denoiser, a ControlNet or an
// unconditional model takes turns with the denoiser, and a long video is denoised in chunks.
namespace offsim {

bool is_denoiser_name(std::string_view component);

// The repeated stage and, in running order with it, the other stages of denoisers in the same call.
std::vector<std::size_t> denoising_stages(const Workload& workload);

// The passes of those stages together.
std::int64_t denoising_passes(const Workload& workload);

// Whether other components run between the denoiser's steps.
bool takes_turns(const Workload& workload);

// The repeated stage's passes, or those of all the denoiser's turns.
std::int64_t passes_from_first_step(const Workload& workload);

// Makes the denoising stages `steps` steps long together, or each chunk so long. The stage of a denoiser that
// gets no step is removed.
void set_denoising_steps(Workload& workload, std::int64_t steps, std::int64_t passes_per_step);

}  // namespace offsim
