#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "offsim/core/json.hpp"
#include "offsim/notebooks_export/text_table.hpp"
#include "offsim/sim/sweep.hpp"

// What sweep prints.
namespace offsim {
inline namespace api {

Json sweep_result_json(const Workload& workload, const Machine& machine, const Sweep& sweep);
std::string sweep_result_text(const Workload& workload, const Machine& machine, const Sweep& sweep);

// Gathers each shape's answer, so that only one workload is held at a time.
class ShapeAnswers {
 public:
  void add(const std::string& label, const Workload& workload, const Machine& machine, const Sweep& result);

  // Shapes do different work, so `frontier` and `recommended` hold within each.
  [[nodiscard]] Json json() const;
  [[nodiscard]] std::string text() const { return tables_ + format_table(summary_, "lrrrrl"); }

 private:
  std::multimap<double, Json> rows_by_time_;
  std::vector<Json> shapes_;
  std::set<std::string> skipped_;
  std::string tables_;
  std::vector<TextRow> summary_{{"Shape", "total", "step", "device", "host", "recommended"}};
};

}  // namespace api
}  // namespace offsim
