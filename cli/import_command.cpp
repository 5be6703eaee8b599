#include "command.hpp"
#include "offsim/api/record.hpp"

namespace offsim::cli {
namespace {

ExitStatus run_import(const Arguments& arguments) {
  const std::string input = *arguments.get("trace");
  const auto output = arguments.get(kOutputOption);
  answer(summary_of("import", output.value_or(input), import_trace(input, output, context())));
  return kAnswered;
}

}  // namespace

Command import_command() {
  return {"import",
          "Read a PyTorch profiler or Nsight Systems trace",
          {{"trace", "Profiler JSON or Nsight SQLite, plain or gzipped, or a .nsys-rep", Arity::Required,
            "FILE", FileUse::Input},
           {kOutputOption, "The run file to write (.json or .json.gz)", Arity::Optional, "FILE",
            FileUse::Output}},
          run_import};
}

}  // namespace offsim::cli
