#include "command.hpp"
#include "offsim/api/record.hpp"

namespace offsim::cli {
namespace {

ExitStatus run_record(const Arguments& arguments) {
  const std::string output = *arguments.get(kOutputOption);
  const auto journal = arguments.get("--from-journal");
  if (journal.has_value() == arguments.has("command")) {
    throw InputError(
        "give either a command, as in `offsim record -o run.json -- python infer.py`, or --from-journal");
  }
  const recorded::RecordOptions options{arguments.all("command"), output, arguments.has("--keep-journal"),
                                        arguments.wants_json()};
  const recorded::Recording recording =
      journal ? recover_journal(*journal, output, context()) : record_program(options, context());
  answer(result_of(output, recording));
  const bool command_failed = arguments.has("command") && recording.run.exit_status != 0;
  return command_failed ? kCheckFailed : kAnswered;
}

}  // namespace

Command record_command() {
  return {
      "record",
      "Record a program's kernels, copies, waits and NVTX ranges on a GPU",
      {{"command", "The program and its arguments, after --", Arity::Many, "WORD", FileUse::ProgramWord},
       {kOutputOption, "The run file to write (.json or .json.gz)", Arity::Required, "FILE", FileUse::Output},
       {"--keep-journal", "Keep the raw records beside the run file", Arity::Flag},
       {"--from-journal", "Convert a journal that was kept, and run nothing", Arity::Optional, "FOLDER",
        FileUse::Folder}},
      run_record};
}

}  // namespace offsim::cli
