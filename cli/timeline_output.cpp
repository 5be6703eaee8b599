#include "timeline_output.hpp"

#include <fmt/format.h>

#include <array>
#include <filesystem>

#include "offsim/core/file_streams.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/chrome_trace.hpp"
#include "offsim/notebooks_export/nsight.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/profiler/nsys.hpp"
#include "offsim/profiler/run_file.hpp"
#include "report_output.hpp"
#include "run_summary.hpp"

namespace offsim::cli {
namespace {

constexpr char kSavedRunOption[] = "-o,--output";

void write_nsys_report(const std::filesystem::path& path, const Timeline& timeline) {
  const TemporaryFolder folder;
  const std::size_t count = write_deferred_ranges(folder / "ranges", timeline);
  if (!make_nsys_report(folder / "ranges", count, path))
    print_note(fmt::format("nsys could not read {} back, so it may lack spans", path.string()));
}

struct Exporter {
  std::string_view ending, reader;
  bool may_be_gzipped;
  void (*write)(const std::filesystem::path&, const Timeline&);
  void (*check)(const std::filesystem::path&) = nullptr;
};

constexpr std::array kExporters{
    Exporter{".json", "Perfetto", true, write_chrome_trace},
    Exporter{".sqlite", "nsys stats", true, write_nsight_database},
    Exporter{".nsys-rep", "Nsight Systems", false, write_nsys_report, check_can_make_nsys_report},
};

const Exporter& exporter_for(const std::string& path) {
  const std::string name = lowercase(path);
  for (const Exporter& exporter : kExporters) {
    if (name.ends_with(exporter.ending)) return exporter;
    if (exporter.may_be_gzipped && name.ends_with(fmt::format("{}.gz", exporter.ending))) return exporter;
  }
  throw InputError(fmt::format("{}: no exporter writes this ending; use {}", path, export_endings()));
}

// Importing an export is the one way from a Timeline to a Run.
void write_run_file(const std::string& path, const Timeline& timeline) {
  const TemporaryFolder folder;
  write_chrome_trace(folder / "timeline.json", timeline);
  recorded::write_run(path, recorded::load_run(folder / "timeline.json"));
}

}  // namespace

std::string export_endings() {
  std::vector<std::string> endings;
  endings.reserve(kExporters.size());
  for (const Exporter& exporter : kExporters)
    endings.push_back(fmt::format("{} ({})", exporter.ending, exporter.reader));
  return join(endings, ", ") + ", " + kReportEndings;
}

void check_export_path(const std::string& path) {
  const Exporter& exporter = exporter_for(path);
  if (exporter.check != nullptr) exporter.check(path);
}

void export_timeline(const std::string& path, const Timeline& timeline) {
  exporter_for(path).write(path, timeline);
}

Option run_file_option() {
  return {kSavedRunOption, "Save the timeline as a run file, for export and show", Arity::Optional, "FILE",
          FileUse::Output};
}

TimelineOutput::TimelineOutput(const Arguments& arguments)
    : trace_(arguments.get("--trace")), run_file_(arguments.get(kSavedRunOption)) {
  if (trace_ && is_report_path(*trace_)) trace_.reset();
  if (trace_) check_export_path(*trace_);
}

void TimelineOutput::write(const Timeline& timeline) const {
  if (run_file_) write_run_file(*run_file_, timeline);
  if (trace_) export_timeline(*trace_, timeline);
}

}  // namespace offsim::cli
