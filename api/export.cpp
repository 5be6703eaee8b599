#include "offsim/api/export.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "offsim/api/outputs.hpp"
#include "offsim/api/results.hpp"
#include "offsim/api/results/outcome.hpp"
#include "offsim/api/runs.hpp"
#include "offsim/api/timeline_files.hpp"
#include "offsim/core/encoding.hpp"
#include "offsim/core/file_streams.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/result.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/report/report.hpp"
#include "offsim/profiler/analysis/run_workload.hpp"
#include "offsim/profiler/complete.hpp"
#include "offsim/profiler/load_run.hpp"

namespace offsim {
inline namespace api {
namespace {

// What `sweep RUN` prints.
void add_estimates_from_run(Report& report, const recorded::Activity& activity, const std::string& input,
                            Context& context) {
  const Workload workload = recorded::workload_from_uploads(activity, input);
  const Machine machine = fitted_machine(activity, std::nullopt, context);
  const Json heading = heading_fields("sweep", workload, machine);
  report.summary["steps"] = heading["steps"];
  report.summary["machine"] = machine.name;
  report.summary["link_bytes_per_s"] = heading["machine"]["link_bytes_per_s"];
  if (machine.device_memory) report.summary["device_memory_bytes"] = machine.device_memory->count();
  report.add_note("What the run does not show of its machine is taken from a preset.");
  report.summary["basis"] =
      "Other schedules are simulated from this run's kernels and uploads. A run shows neither activations "
      "nor the weights that stayed on the device, so they need more device memory than is given here. For "
      "full figures, sweep the model itself.";
  add_comparison(report, workload, machine);
}

void add_diagnosis(Report& report, Timeline run, const std::string& input, Context& context) {
  recorded::add_syncs_of_exported_waits(run);
  try {
    const recorded::Activity activity(run);
    Json diagnosis = diagnosis_of(input, activity).fields;
    for (const Json& sentence : diagnosis["advice"]) report.add_row("advice", {{"advice", sentence}});
    for (Json& layer : diagnosis["layer_order"]) report.add_row("layers", std::move(layer));
    add_estimates_from_run(report, activity, input, context);
  } catch (const InputError& error) {
    report.add_note(fmt::format("There is no comparison with other schedules: {}", error.what()));
  }
}

// Empty unless the file holds a JSON object that is no run or trace.
std::string other_json_in(const std::string& path) {
  if (std::error_code absent; !std::filesystem::is_regular_file(path, absent)) return "";
  if (recorded::is_run_or_trace(path)) return "";
  if (!trim(decode_text(InputStream(path).next().substr(0, 64))).starts_with('{')) return "";
  return decode_text(read_file(path));
}

// False, with nothing written, unless `bytes` are what --json printed.
bool export_result_report(const std::string& bytes, const std::string& input, const std::string& output,
                          Context& context) {
  if (bytes.find("\"offsim-plan\"") != std::string::npos) {
    throw InputError(
        fmt::format("{}: a plan file holds no times; use offsim simulate W --schedule {} --trace {}", input,
                    shell_word(input), shell_word(output)));
  }
  if (bytes.find("\"offsim-result\"") == std::string::npos) return false;
  if (!is_report_path(output))
    throw InputError(fmt::format("{}: a result holds no timeline; export it as {}", input, kReportEndings));
  const JsonFile file(bytes, input);
  file.expect_format(kResultFormat, kResultVersion);
  Report report = report_of_result(file.root());
  report.add_note(
      fmt::format("A result file holds no timeline{}; the --report option of {} gives a full report.",
                  report.tables.contains("budgets") ? "" : " and no lower bound",
                  report.summary["command"].get<std::string>()));
  write_report(output, report, context);
  return true;
}

ExportedSize size_of(const TraceLayout& layout) { return {layout.tracks.size(), layout.rows.size()}; }

ExportedSize export_run_report(const std::string& input, const Timeline& run, const std::string& output,
                               Context& context) {
  const std::string name = std::filesystem::path(input).filename().string();
  Report report;
  report.summary = {{"command", "export"}, {"workload", name}};
  add_timeline(report, run);
  if (!run.is_complete()) report.add_note("This recording is incomplete.");
  for (const std::string& problem : run.problems) report.add_note(problem);
  for (const std::string& note : run.notes) report.add_note(note);
  // A replay's file holds two runs, which a diagnosis would take for one.
  if (run.has_gpu_work() && !report.tables.contains("kernels")) add_diagnosis(report, run, name, context);
  write_report(output, report, context);
  return report.timeline ? size_of(*report.timeline) : ExportedSize();
}

}  // namespace

std::optional<ExportedSize> export_file(const Document& document, const std::string& output,
                                        Context& context) {
  const std::string input = document.path.string();
  const Watching watching(context.watch);
  if (!is_report_path(output)) check_export_path(output);
  if (export_result_report(document.text ? *document.text : other_json_in(input), input, output, context))
    return std::nullopt;
  if (document.text) throw InputError(input + ": holds no times; export a result, a run file or a trace");
  const Timeline run = read_run(input, context);
  if (is_report_path(output)) return export_run_report(input, run, output, context);
  const TraceLayout layout(run);
  export_timeline(output, layout, context);
  return size_of(layout);
}

}  // namespace api
}  // namespace offsim
