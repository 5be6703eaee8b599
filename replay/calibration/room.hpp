#pragma once

#include <optional>

#include "offsim/replay/backend.hpp"

// How much memory a calibration may use. The back end holds no block before or after.
namespace offsim {

// Pins pieces of `step` bytes until the system refuses one. None if it allows `most`.
std::optional<Bytes> find_pinned_limit(Backend& backend, Bytes step, Bytes most);

// Halves `largest` until a LinkProbe's blocks fit the device, what can be pinned, and `ram`.
// Throws Unavailable if a 64th of it does not fit.
Bytes fitting_copy(Backend& backend, Bytes largest, std::optional<Bytes> ram);

}  // namespace offsim
