#include <fmt/format.h>

#include "offsim/api/options/options.hpp"
#include "offsim/api/timeline_files.hpp"

namespace offsim {
inline namespace api {

Option trace_option() {
  return {"--trace", "Write the timeline: " + export_endings(), Arity::Optional, "FILE", FileUse::Export};
}

Option report_option() {
  return {"--report", fmt::format("Write {}", kReportEndings), Arity::Optional, "FILE", FileUse::Export};
}

Option run_file_option() {
  return {kOutputOption, "Save the timeline as a run file, for export and show", Arity::Optional, "FILE",
          FileUse::Output};
}

Outputs read_outputs(const Arguments& arguments, bool has_run_file, Context& context) {
  return {{arguments.get("--trace"), arguments.get("--report"),
           has_run_file ? arguments.get(kOutputOption) : std::nullopt},
          context};
}

}  // namespace api
}  // namespace offsim
