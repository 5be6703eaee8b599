#pragma once

#include <string>

#include "offsim/api/reconstruct.hpp"
#include "offsim/core/json.hpp"

// What simulate prints for as-recorded.
namespace offsim {
inline namespace api {

Json reconstructed_json(const Reconstructed& run);
std::string reconstructed_text(const std::string& path, const Reconstructed& run);

}  // namespace api
}  // namespace offsim
