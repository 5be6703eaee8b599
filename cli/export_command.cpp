#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "offsim/api/export.hpp"
#include "offsim/api/timeline_files.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "options.hpp"

namespace offsim::cli {
namespace {

ExitStatus run_export(const Arguments& arguments) {
  const std::string input = *arguments.get("run");
  const std::string output = *arguments.get(kOutputOption);
  const std::optional<ExportedSize> timeline = export_file(input, output, context());
  const auto [tracks, spans] = timeline.value_or(ExportedSize());
  if (arguments.wants_json()) {
    Json json = result_json("export");
    json.update({{"output", output}, {"tracks", tracks}, {"spans", spans}});
    print_json(json);
  } else {
    print(timeline ? fmt::format("{}: {} spans on {} tracks\n", output, spans, tracks)
                   : fmt::format("{}: from the result {}\n", output, input));
  }
  return kAnswered;
}

}  // namespace

Command export_command() {
  return {
      "export",
      "Write a run for a viewer, or a run or a result as a report",
      {{"run", "A run file from record, import, simulate or replay, a trace, or a --json result",
        Arity::Required, "FILE", FileUse::Input},
       {kOutputOption, "The file to write: " + export_endings(), Arity::Required, "FILE", FileUse::Export}},
      run_export};
}

}  // namespace offsim::cli
