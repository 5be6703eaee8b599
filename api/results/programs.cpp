#include "offsim/api/results.hpp"
#include "offsim/api/results/outcome.hpp"
#include "offsim/schedules/program_json.hpp"

namespace offsim {
inline namespace api {

Result result_of(const Lowered& lowered) {
  Json json = result_json("lower");
  json.update({{"plan", lowered.origin},
               {"workload", lowered.workload.name},
               {"policy", lowered.policy.empty() ? Json() : Json(lowered.policy)},
               {"whole", lowered.whole},
               {"buffer_growth_bytes", lowered.refit.buffer_growth.count()},
               {"newly_streamed_bytes", lowered.refit.newly_streamed.count()},
               {"hazards", hazard_rows(lowered.hazards)}});
  json.update(program_json(lowered.workload, lowered.program));
  if (const LiveExperts& experts = lowered.experts; !experts.tensors.empty()) {
    json["experts"] = {{"pool_bytes", experts.pool.count()}, {"pinned", experts.pinned}};
    for (const TensorId tensor : experts.tensors) json["experts"]["tensors"].push_back(tensor.index);
  }
  return {std::move(json)};
}

}  // namespace api
}  // namespace offsim
