#pragma once

#include <string>

#include "offsim/replay/calibration/calibrate.hpp"

// What calibrate prints.
namespace offsim {
inline namespace api {

std::string calibration_text(const Calibration& calibration);

// Of a machine that was fitted from the trace at `path`.
Json fitted_machine_json(const Machine& machine, const std::string& path);
std::string fitted_machine_text(const Machine& machine);

}  // namespace api
}  // namespace offsim
