#include "offsim/api/render/run_summary.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "offsim/notebooks_export/result_json.hpp"
#include "offsim/notebooks_export/text_table.hpp"

namespace offsim {
inline namespace api {
namespace {

constexpr std::size_t kMostLayerRows = 20;

Json totals_json(const recorded::Totals& totals) {
  return {{"kernels", totals.kernels},
          {"kernel_ns", totals.kernel_time.count()},
          {"h2d_bytes", totals.h2d_bytes.count()},
          {"h2d_ns", totals.h2d_time.count()},
          {"d2h_bytes", totals.d2h_bytes.count()},
          {"d2h_ns", totals.d2h_time.count()}};
}

TextRow totals_row(const std::string& name, const recorded::Totals& totals) {
  return {name,
          std::to_string(totals.kernels),
          format_duration(totals.kernel_time),
          format_bytes(totals.h2d_bytes),
          format_duration(totals.h2d_time),
          format_bytes(totals.d2h_bytes),
          format_duration(totals.d2h_time)};
}

}  // namespace

Json summary_json(std::string_view command, const Timeline& run, const recorded::Summary& summary) {
  Json json = result_json(std::string(command));
  json["source"] = run.source;
  json.update(totals_json(summary));
  json["copies"] = run.copies.size();
  json["fills"] = run.fills.size();
  json["api_calls"] = run.calls.size();
  json["streams"] = summary.streams;
  json["span_ns"] = summary.span.count();
  json["complete"] = run.is_complete();
  json["dropped_records"] = run.dropped_records;
  json["untimed_records"] = run.untimed_records;
  json["problems"] = run.problems;
  json["notes"] = run.notes;
  json["exit_status"] = run.exit_status ? Json(*run.exit_status) : Json();
  json["layers"] = Json::array();
  for (const recorded::LayerTotals& layer : summary.layers) {
    json["layers"]
        .emplace_back(Json{{"name", layer.name ? Json(*layer.name) : Json()}})
        .update(totals_json(layer));
  }
  return json;
}

std::string summary_text(const std::string& output, const Timeline& run, const recorded::Summary& summary) {
  std::string text =
      fmt::format("{}: {}, {}; {} of GPU activity on {} stream{}\n", output, printable(run.source),
                  run.is_complete() ? "complete" : "incomplete", format_duration(summary.span),
                  summary.streams, summary.streams == 1 ? "" : "s");
  if (summary.layers.empty()) return text;
  std::vector<TextRow> rows{{"layer", "kernels", "time", "uploaded", "time", "downloaded", "time"}};
  for (const recorded::LayerTotals& layer : summary.layers) {
    if (rows.size() > kMostLayerRows) break;
    rows.push_back(totals_row(layer.name.value_or("(no layer)"), layer));
  }
  const std::size_t hidden = summary.layers.size() + 1 - rows.size();
  rows.push_back(totals_row("total", summary));
  text += "\n" + format_table(rows, "lrrrrrr");
  return hidden == 0 ? text
                     : text + fmt::format(
                                  "The total includes {} more layers, "
                                  "which --json lists.\n",
                                  hidden);
}

}  // namespace api
}  // namespace offsim
