#pragma once

#include "offsim/profiler/child_process.hpp"

namespace offsim {
inline namespace api {

// The start of a command line for the Python that has the offsim package: OFFSIM_PYTHON, else a checkout's
// own.
ChildProcess python_process();

}  // namespace api
}  // namespace offsim
