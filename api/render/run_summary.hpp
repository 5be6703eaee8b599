#pragma once

#include <string>
#include <string_view>

#include "offsim/core/json.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/summary.hpp"

// What record, import and export share.
namespace offsim {
inline namespace api {

Json summary_json(std::string_view command, const Timeline& run, const recorded::Summary& summary);
std::string summary_text(const std::string& output, const Timeline& run, const recorded::Summary& summary);

}  // namespace api
}  // namespace offsim
