#include "command.hpp"
#include "offsim/api/export.hpp"
#include "offsim/api/timeline_files.hpp"

namespace offsim::cli {
namespace {

ExitStatus run_export(const Arguments& arguments) {
  const std::string input = *arguments.get("run");
  const std::string output = *arguments.get(kOutputOption);
  answer(result_of(input, output, export_file(arguments.document(input), output, context())));
  return kAnswered;
}

}  // namespace

Command export_command() {
  return {
      "export",
      "Write a run for a viewer, or a run or a result as a report",
      {{"run", "A run file from record, import, simulate or replay, a trace, or a --json result",
        Arity::Required, "FILE", FileUse::Results},
       {kOutputOption, "The file to write: " + export_endings(), Arity::Required, "FILE", FileUse::Export}},
      run_export};
}

}  // namespace offsim::cli
