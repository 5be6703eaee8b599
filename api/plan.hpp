#pragma once

#include <optional>
#include <string>

#include "offsim/api/context.hpp"
#include "offsim/notebooks_export/plan_report.hpp"

namespace offsim {
inline namespace api {

struct PlanOptions {
  std::optional<Bytes> margin;
  // Use the least memory that reaches this step, or this multiple of the step without offloading.
  std::optional<Nanoseconds> target_step;
  std::optional<double> target_factor;
  std::size_t frontier_points = 9;
};

struct Planning {
  Machine machine;  // with the memory that a target needs
  PlanReport report;
  Program program;      // of the plan, if there is one
  std::string failure;  // why there is no plan or the target is missed; else empty
  std::string file;     // the text of the plan file, unless it failed
};

Planning plan(const Workload& workload, const Machine& machine, const PlanOptions& options, Context& context);

}  // namespace api
}  // namespace offsim
