#pragma once

#include <functional>

#include "offsim/api/load.hpp"

// The part of loading that decides which experts run and which steps hit.
namespace offsim {
inline namespace api {

// Reads the file that --routing names, if any. Without --steps, its steps become the request's.
void read_routing_file(WorkloadRequest& request);

// Gives a workload that has no prompt a stage for the file's. It must come before set_calls.
void add_prompt_stage(const WorkloadRequest& request, Workload& workload);

// `finish` does all that follows the drawing, for each draw.
Workload with_draws(WorkloadRequest request, Workload workload, const std::function<void(Workload&)>& finish);

}  // namespace api
}  // namespace offsim
