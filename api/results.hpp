#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/api/calibrate.hpp"
#include "offsim/api/export.hpp"
#include "offsim/api/lower.hpp"
#include "offsim/api/plan.hpp"
#include "offsim/api/reconstruct.hpp"
#include "offsim/api/record.hpp"
#include "offsim/api/replay.hpp"
#include "offsim/api/simulate.hpp"
#include "offsim/core/result.hpp"
#include "offsim/profiler/analysis/activity.hpp"

// Turns what a job returns into the Result that every renderer reads.
namespace offsim {
inline namespace api {

// Full adds what only `compare` reads, such as each layer's figures.
enum class Detail : std::uint8_t { Brief, Full };

Result result_of(const Workload& workload);
Result result_of(const Workload& workload, const Machine& machine, const Simulation& simulation,
                 Detail detail = Detail::Full);
Result result_of(const Workload& workload, const Machine& machine, const Sweep& sweep,
                 Detail detail = Detail::Full);
// `file` is where the plan was saved.
Result result_of(const Workload& workload, const Planning& planning,
                 const std::optional<std::string>& file = {}, Detail detail = Detail::Full);
Result result_of(const Workload& workload, const Check& check);
Result result_of(const Workload& workload, const Replayed& replayed, Detail detail = Detail::Full);
Result result_of(const std::string& file, const Reconstructed& run);
Result result_of(const Lowered& lowered);
Result result_of(const std::string& file, const recorded::Recording& recording);
Result result_of(const std::string& input, const std::string& output,
                 const std::optional<ExportedSize>& timeline);
Result result_of(const Calibration& calibration);
// Of a machine that was fitted from the trace `file`.
Result result_of(const std::string& file, const Machine& fitted);

// The workloads, GPUs and schedules, with their options.
Result listing();

// The totals of a run that `command` recorded or imported.
Result summary_of(std::string_view command, const std::string& file, const Timeline& run);
// The same, and where its time went.
Result diagnosis_of(const std::string& file, const recorded::Activity& run);

// Gathers each shape's sweep, so that only one workload is held at a time.
class ShapeSweeps {
 public:
  ShapeSweeps(const Workload& first, const Machine& machine);
  void add(const std::string& label, const Workload& workload, const Sweep& sweep);

  // Shapes do different work, so `frontier`, `recommended` and `baseline` hold within each.
  [[nodiscard]] Result result() const;

 private:
  Json fields_;
  std::multimap<double, Json> rows_by_time_;
  std::set<std::string> skipped_;
};

}  // namespace api
}  // namespace offsim
