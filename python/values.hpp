#pragma once

#include <nanobind/nanobind.h>

#include <string>

// Text from the user crosses as bytes, since file and layer names need not be UTF-8. offsim/_core.pyi has the
// types.
namespace offsim::bindings {

namespace nb = nanobind;

inline nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
inline std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Workload, Schedule and Values, and the functions that make them.
void bind_values(nb::module_& core);

}  // namespace offsim::bindings
