#pragma once

#include <string>

#include "offsim/core/json.hpp"

// The workloads, GPUs and schedules, with their options.
namespace offsim {
inline namespace api {

Json listing_json();
std::string listing_text();

}  // namespace api
}  // namespace offsim
