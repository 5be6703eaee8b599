#pragma once

#include <memory>
#include <string>

#include "offsim/compare/compare.hpp"
#include "offsim/core/result.hpp"

namespace offsim::gate {

// These two list what is not unchanged, the most serious first. The text leaves the warnings to its caller.
std::string comparison_text(const Comparison& comparison);
std::string comparison_markdown(const Comparison& comparison);

// One test case for each finding. An inconclusive one is skipped, and if none was judged, one more fails.
std::string comparison_junit(const Comparison& comparison);
Result comparison_result(const std::shared_ptr<const Comparison>& shared);

}  // namespace offsim::gate
