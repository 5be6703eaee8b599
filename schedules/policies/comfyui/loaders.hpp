#pragma once

#include "offsim/schedules/policy.hpp"

namespace offsim::comfyui {

// Dynamic VRAM, or the loading by estimates that it replaced.
Hooks hooks(const Target& target);

}  // namespace offsim::comfyui
