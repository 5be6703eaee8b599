#pragma once

#include <string>
#include <vector>

#include "offsim/api/replay.hpp"

// What replay prints.
namespace offsim {
inline namespace api {

Json replayed_json(const Workload& workload, const Replayed& replayed);
std::string replayed_text(const Workload& workload, const Replayed& replayed);
// What the text says and the JSON does not.
std::vector<std::string> notes_beside_json(const Replayed& replayed);

}  // namespace api
}  // namespace offsim
