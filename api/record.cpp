#include "offsim/api/record.hpp"

#include <fmt/format.h>

#include "offsim/api/runs.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/profiler/measured_run.hpp"
#include "offsim/profiler/run_file.hpp"

namespace offsim {
inline namespace api {
namespace {

void note_recording(const recorded::Recording& recording, Context& context) {
  const Timeline& run = recording.run;
  if (run.exit_status.value_or(0) != 0)
    context.note(fmt::format("the command ended with status {}", *run.exit_status));
  note_gaps(run, context);
  if (!run.has_gpu_work()) {
    context.note("no GPU work was recorded");
  } else if (run.ranges.empty()) {
    context.note(
        "the program has no NVTX ranges, so no layers are known; in PyTorch use offsim.annotate(model)");
  }
  if (!recording.journal.empty()) context.note("the journal is kept in " + recording.journal.string());
}

}  // namespace

recorded::Recording record_program(const recorded::RecordOptions& options, Context& context) {
  const Watching watching(context.watch);
  recorded::Recording recording = recorded::record(options);
  note_recording(recording, context);
  return recording;
}

recorded::Recording recover_journal(const std::string& journal, const std::string& output, Context& context) {
  const Watching watching(context.watch);
  recorded::Recording recording{recorded::recover(journal), journal};
  recorded::write_run(output, recording.run);
  note_recording(recording, context);
  return recording;
}

Timeline import_trace(const std::string& path, const std::optional<std::string>& output, Context& context) {
  const Watching watching(context.watch);
  Timeline run = recorded::load_run(path);
  if (!run.has_gpu_work()) throw InputError(path + ": CPU-only: a run file with no GPU work");
  if (output) recorded::write_run(*output, run);
  note_gaps(run, context);
  return recorded::measured_run(std::move(run));
}

}  // namespace api
}  // namespace offsim
