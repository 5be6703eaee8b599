#pragma once

#include <string_view>
#include <vector>

#include "offsim/core/result.hpp"
#include "offsim/sim/sweep.hpp"

// The fields that several results share.
namespace offsim {
inline namespace api {

// result_json, and what was run on what.
Json heading_fields(std::string_view command, const Workload& workload, const Machine& machine);

// All of a prediction but its passes.
Json outcome_fields(const Prediction& prediction);
Json row_fields(const SweepRow& row);
// `rows`, `recommended`, `baseline`, `skipped` and `margin_bytes`.
Json sweep_fields(const Sweep& sweep);
Json hazard_rows(const std::vector<Hazard>& hazards);

// `times` may be empty.
LongTable pass_rows(std::vector<Counts> counts, std::vector<Nanoseconds> times);

}  // namespace api
}  // namespace offsim
