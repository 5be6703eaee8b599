#pragma once

#include <string>

#include "offsim/core/json.hpp"
#include "offsim/profiler/analysis/diagnosis.hpp"

// What `show` prints for a run.
namespace offsim {
inline namespace api {

Json diagnosis_json(const recorded::Diagnosis& diagnosis);
std::string diagnosis_text(const recorded::Diagnosis& diagnosis);

}  // namespace api
}  // namespace offsim
