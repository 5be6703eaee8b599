#pragma once

#include <string>

#include "offsim/core/json.hpp"

// The workloads, GPUs and schedules, with their options.
namespace offsim::inline api {

Json listing_json();
std::string listing_text();

}  // namespace offsim::inline api
