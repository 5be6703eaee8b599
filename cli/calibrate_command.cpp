#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/text_table.hpp"
#include "offsim/profiler/analysis/fit_machine.hpp"
#include "offsim/replay/backends.hpp"
#include "offsim/replay/calibration/calibrate.hpp"
#include "run_inputs.hpp"
#include "run_summary.hpp"

namespace offsim::cli {
namespace {

constexpr char kMachineOutput[] = "-o,--output";

std::string cost_text(const Figure& cost) { return format_duration(from_seconds(cost.value)); }

TextRow row_of(const Measurement& measurement) {
  const LineFit& fit = measurement.fit;
  const bool bytes = measurement.unit == "B";
  const double unit = bytes ? 1e9 : 1e12;
  const bool has_rate = fit.rate.value > 0;
  return {measurement.name,
          fit.cost.value > 0 ? cost_text(fit.cost) : "",
          has_rate ? fmt::format("{:.1f} {}/s", fit.rate.value / unit, bytes ? "GB" : "TFLOP") : "",
          has_rate ? fmt::format("{:.1f} to {:.1f}", fit.rate.slow / unit, fit.rate.fast / unit) : "",
          fmt::format("{:.1f}%", 100 * fit.median_residual),
          fmt::format("{:.1f}%", 100 * fit.worst_residual),
          fmt::format("{} of {}", fit.outliers, measurement.samples.size())};
}

std::string calibration_text(const Calibration& calibration) {
  std::vector<TextRow> rows{{"", "each", "rate", "range", "median residual", "worst", "outliers"}};
  for (const Measurement& measurement : calibration.measurements) rows.push_back(row_of(measurement));
  return fmt::format(
      "Measured on {}\n\n{}\n"
      "Bare CUDA calls take: launch {}, copy {}, event {}, sync {}.\n"
      "An upload and a download together take {:.0f}% of their times alone.\n"
      "A running upload changes kernel times by {:+.1f}%.\n"
      "PyTorch's own costs come from the {} preset. So do the rates of its attention, convolution and\n"
      "strided kernels, scaled by the measured rates.\n",
      calibration.machine.name, format_table(rows, "lrrrrrr"), cost_text(calibration.launch_cost),
      cost_text(calibration.copy_call_cost), cost_text(calibration.event_cost),
      cost_text(calibration.machine.sync_cost), 100 * calibration.both_directions_ratio,
      100 * (calibration.kernel_slowdown - 1), calibration.preset);
}

void write_machine(const Arguments& arguments, const Machine& machine) {
  if (const auto path = arguments.get(kMachineOutput)) {
    write_file(*path, machine_to_json(machine));
    print_note(fmt::format("wrote {}; use it with --machine {}", *path, shell_word(*path)));
  }
}

ExitStatus calibrate_from_trace(const Arguments& arguments, const std::string& path) {
  const recorded::Run run = read_run_input(path);
  const Machine machine = fitted_machine(recorded::Activity(run), arguments.get("--gpu"));
  write_machine(arguments, machine);
  if (!recorded::is_fitted(machine.pinned_upload_rate)) {
    print_note(
        "the trace has no pinned upload of 1 MiB or more, so that rate is not measured; --link sets it");
  }
  std::vector<std::string> fitted;
  std::vector<TextRow> rows{{"figure", "value", "slow", "fast", "from"}};
  for (const NamedFigure& named : named_figures()) {
    const Figure& figure = machine.*named.member;
    if (!recorded::is_fitted(figure)) continue;
    const auto text = [&](double value) {
      return named.key.ends_with("per_s") ? fmt::format("{:.1f} GB/s", value / 1e9)
                                          : format_duration(from_seconds(value));
    };
    fitted.emplace_back(named.key);
    rows.push_back({fitted.back(), text(figure.value), text(figure.slow), text(figure.fast), figure.source});
  }
  if (arguments.wants_json()) {
    Json json = result_json("calibrate");
    json.update({{"from", path}, {"fitted", fitted}, {"machine", Json::parse(machine_to_json(machine))}});
    print_json(json);
  } else {
    print(fmt::format(
        "{}, {}\n\n{}", printable(machine.name), machine.description,
        fitted.empty() ? "The trace is too short to measure any figure.\n" : format_table(rows, "lrrrl")));
  }
  return kAnswered;
}

ExitStatus run_calibrate(const Arguments& arguments) {
  if (const auto trace = arguments.get("--from")) return calibrate_from_trace(arguments, *trace);
  if (arguments.has("--gpu"))
    throw InputError("--gpu goes with --from; without it, calibrate measures this machine's GPU");
  const Calibration calibration = calibrate(*open_backend("cuda"));
  for (const std::string& note : calibration.notes) print_note(note);
  write_machine(arguments, calibration.machine);
  if (arguments.wants_json()) {
    Json json = result_json("calibrate");
    json.update(calibration_json(calibration));
    print_json(json);
  } else {
    print(calibration_text(calibration));
  }
  return kAnswered;
}

}  // namespace

Command calibrate_command() {
  return {
      "calibrate",
      "Measure this GPU, its link and its host, or fit them from a trace",
      {{kMachineOutput, "Write a machine file, for --machine", Arity::Optional, "FILE", FileUse::Output},
       {"--from", "Fit from a trace or a run file; needs no GPU", Arity::Optional, "TRACE", FileUse::Input},
       {"--gpu", "With --from: the preset for what the trace does not show (default: its GPU's)",
        Arity::Optional, "NAME"}},
      run_calibrate};
}

}  // namespace offsim::cli
