#include "offsim/api/render/reconstructions.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/notebooks_export/text_table.hpp"

namespace offsim {
inline namespace api {
namespace {

constexpr char kReconstructionBasis[] =
    "A reconstruction from the run's own durations, host gaps and dependencies, not a prediction.";

Json fidelity_json(const Fidelity& fidelity) {
  const recorded::Unknowns& unknowns = fidelity.unknowns;
  return {{"recorded_s", to_seconds(fidelity.recorded)},
          {"change", fidelity.change},
          {"operations", fidelity.operations},
          {"operations_without_call", unknowns.without_call},
          {"pinned_operations", unknowns.fixed},
          {"pinned_share", fidelity.fixed_share},
          {"pinned_time_share", fidelity.fixed_time_share},
          {"unnamed_stream_waits", unknowns.stream_waits},
          {"guessed_stream_waits", unknowns.guessed_stream_waits},
          {"inferred_stream_waits", unknowns.inferred_stream_waits},
          {"matched_host_waits", unknowns.matched_host_waits},
          {"polled_host_waits", unknowns.polled_host_waits},
          {"unexplained_wait_s", to_seconds(unknowns.unexplained_waiting)}};
}

std::string reconstruction_text(const Prediction& prediction, const Fidelity& fidelity,
                                const recorded::WhatIf& what_if) {
  std::vector<std::string> changes;
  if (what_if.link_rate) changes.push_back(fmt::format("a {:.3g} GB/s link", *what_if.link_rate / 1e9));
  if (what_if.compute_scale != 1)
    changes.push_back(fmt::format("kernel times x {:g}", what_if.compute_scale));
  const std::string low = format_duration(prediction.low), high = format_duration(prediction.high);
  const std::string range = low == high ? "" : fmt::format(" ({} to {})", low, high);
  const TimeSplit& parts = prediction.timing.split;
  const auto part = [&](const char* name, Nanoseconds time) {
    return TextRow{name, format_duration(time),
                   fmt::format("{:.0f}%", 100 * time.real() / std::max(1.0, prediction.timing.total.real()))};
  };
  return format_table(
             {{"schedule", prediction.schedule + (changes.empty() ? "" : ", with " + join(changes, " and "))},
              {"total", format_duration(prediction.timing.total) + range +
                            " from the first GPU start to the last end"},
              {"recorded", fmt::format("{}; the total differs by {:+.2f}%",
                                       format_duration(fidelity.recorded), 100 * fidelity.change)},
              {"fixed in time",
               fmt::format("{} of {} operations, with {:.0f}% of the GPU time", fidelity.unknowns.fixed,
                           fidelity.operations, 100 * fidelity.fixed_time_share)},
              {"copy time hidden", hidden_text(prediction.timing)}},
             "ll") +
         "\n" +
         format_table({{"time spent on", "time", "share"},
                       part("compute", parts.compute),
                       part("exposed upload", parts.exposed_upload),
                       part("copy-back", parts.copy_back),
                       part("host overhead", parts.host_overhead)},
                      "lrr");
}

}  // namespace

Json reconstructed_json(const Reconstructed& run) {
  Json json = result_json("simulate", run.workload, {.name = run.gpu});
  json["machine"]["link_bytes_per_s"] = run.what_if.link_rate ? Json(*run.what_if.link_rate) : Json();
  json["machine"]["compute_scale"] = run.what_if.compute_scale;
  json["machine"].erase("figures");
  json["basis"] = kReconstructionBasis;
  json.update(prediction_json(run.prediction));
  json["python"] = nullptr;
  json["reconstruction"] = fidelity_json(run.fidelity);
  return json;
}

std::string reconstructed_text(const std::string& path, const Reconstructed& run) {
  return fmt::format("{}, {}\n{}\n\n{}", path, printable(run.source), kReconstructionBasis,
                     reconstruction_text(run.prediction, run.fidelity, run.what_if));
}

}  // namespace api
}  // namespace offsim
