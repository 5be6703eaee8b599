#include "offsim/profiler/record.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "offsim/core/error.hpp"
#include "offsim/core/plugins.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/assemble.hpp"
#include "offsim/profiler/child_process.hpp"
#include "offsim/profiler/driver_probe.hpp"
#include "offsim/profiler/run_file.hpp"

namespace offsim::recorded {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInjectionVariables[] = {"CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH"};
constexpr char kLibrary[] = "liboffsim_inject.so";
constexpr char kHeadFile[] = "head.json";  // a run without records: what the journals do not know

void refuse_other_profiler() {
  for (const char* variable : kInjectionVariables) {
    const char* value = std::getenv(variable);
    if (value == nullptr || *value == 0) continue;
    throw Unavailable(
        fmt::format("another profiler is attached ({} is {}), and CUDA serves only one; run without it",
                    variable, quote(value)));
  }
}

fs::path injection_library() {
  const fs::path folder = fs::read_symlink("/proc/self/exe").parent_path();
  const fs::path usual = plugin_folder() / kLibrary;
  for (const fs::path& path : {usual, folder / kLibrary}) {
    if (fs::exists(path)) return path;
  }
  throw Unavailable(
      fmt::format("{} is missing; build offsim with CUDA Toolkit 13 or newer, with CUPTI", usual.string()));
}

std::string describe(std::vector<std::string> gpus) {
  gpus.erase(std::unique(gpus.begin(), gpus.end()), gpus.end());
  return "recorded on " + join(gpus, ", ");
}

// Beside the output, which also proves before a long run that the output can be written.
fs::path make_journal_folder(const fs::path& output) {
  std::error_code ignored;
  if (!output.has_filename() || fs::is_directory(output, ignored)) {
    throw InputError(fmt::format("{} is not a file name; give one such as run.json", quote(output.string())));
  }
  const fs::path stem =
      fs::is_other(output, ignored) ? fs::temp_directory_path() / "offsim" : fs::absolute(output);
  std::string name = stem.string() + ".journal-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw InputError(fmt::format("{}: cannot write: {}", output.string(), std::strerror(errno)));
  }
  return name;
}

void discard(const fs::path& folder) {
  std::error_code ignored;  // what is left over does no harm
  fs::remove_all(folder, ignored);
}

Timeline convert(const fs::path& folder, const Timeline& head) {
  const std::vector<journal::Journal> journals = journal::read_journals(folder);
  Timeline run = assemble_run(journals);
  for (const journal::Journal& journal : journals) {
    if (!run.has_gpu_work() && !journal.cannot_record.empty()) {
      throw Unavailable("nothing was recorded: " + journal.cannot_record);
    }
  }
  run.source = head.source;
  run.command = head.command;
  run.exit_status = head.exit_status;
  return run;
}

Timeline convert_and_write(const fs::path& folder, const Timeline& head, const fs::path& output) {
  try {
    write_run(folder / kHeadFile, head);
    Timeline run = convert(folder, head);
    write_run(output, run);
    return run;
  } catch (const Unavailable&) {
    discard(folder);  // it holds no GPU work
    throw;
  } catch (const std::exception& error) {
    throw InputError(fmt::format("{}; the recording is kept: convert it with --from-journal {}", error.what(),
                                 folder.string()));
  }
}

}  // namespace

Recording record(const RecordOptions& options) {
  refuse_other_profiler();  // first, because starting the driver would load that profiler here
  Timeline head;
  head.source = describe(visible_gpu_names());
  head.command = options.command;
  const fs::path library = injection_library();
  const fs::path folder = make_journal_folder(options.output);

  ChildProcess child{options.command, {{journal::kFolderVariable, folder}}, options.output_to_stderr};
  for (const char* variable : kInjectionVariables) child.variables[variable] = library;
  try {
    write_run(folder / kHeadFile, head);
    head.exit_status = run_to_end(child);
  } catch (const InputError&) {
    discard(folder);  // the command did not start
    throw;
  }

  Recording recording{convert_and_write(folder, head, options.output),
                      options.keep_journal ? folder : fs::path()};
  if (!options.keep_journal) discard(folder);
  return recording;
}

Timeline recover(const fs::path& journal) { return convert(journal, read_run(journal / kHeadFile)); }

}  // namespace offsim::recorded
