#pragma once

#include <optional>
#include <string>

#include "offsim/workloads/catalog.hpp"

namespace offsim {
inline namespace api {

// The workload of a catalog name, a config file, a folder of configs or hf:OWNER/NAME, each of which may be
// followed by /COMPONENT. What is not embedded is recorded by Python. None if `name` is anything else.
// As after parse_recording, the weights are not yet quantised.
std::optional<Workload> workload_in_shape(const std::string& name, const ShapeSettings& shape);

// Whether `name` is a catalog name or a config, and not known to be anything but a language model.
bool may_generate_text(const std::string& name);

}  // namespace api
}  // namespace offsim
