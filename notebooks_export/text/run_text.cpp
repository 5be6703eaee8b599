#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/text/sections.hpp"

namespace offsim {
namespace {

constexpr std::size_t kMostLayerRows = 20;
constexpr std::size_t kMostOrderRows = 40;
constexpr std::size_t kStepsInText = 8;
constexpr std::size_t kPathItemsInText = 5;
constexpr std::size_t kWidestName = 60;

Json with_short_names(Json rows, const char* field) {
  for (Json& row : rows) row[field] = shortened(row[field].get_ref<const std::string&>(), kWidestName);
  return rows;
}

// As many levels as fit.
std::string layer_order_text(const Json& layers) {
  if (layers.empty()) return "No module or NVTX range holds GPU work, so the layer order is unknown.\n";
  const auto count_to = [&](int depth) {
    return static_cast<std::size_t>(
        std::count_if(layers.begin(), layers.end(), [&](const Json& row) { return row["depth"] <= depth; }));
  };
  int depth = 0;
  // A few wrappers say nothing, so the level below them is shown even if it must be cut.
  constexpr std::size_t kFewWrappers = 4;
  while (count_to(depth) < layers.size() &&
         (count_to(depth + 1) <= kMostOrderRows || count_to(depth) <= kFewWrappers))
    ++depth;
  Json shown = Json::array();
  for (const Json& row : layers) {
    if (row["depth"] > depth || shown.size() == kMostOrderRows) continue;
    shown.emplace_back(row)["name"] = std::string(2 * row["depth"].get<std::size_t>(), ' ') +
                                      shortened(row["name"].get_ref<const std::string&>(), kWidestName);
  }
  const std::size_t hidden = layers.size() - shown.size();
  return table_text(shown, {{"name", "layer, in order"},
                            {"calls", "calls"},
                            {"kernels", "kernels"},
                            {"kernel_s", "time"},
                            {"h2d_bytes", "uploaded"},
                            {"h2d_s", "time"}}) +
         (hidden > 0 ? fmt::format("--json lists {} more.\n", hidden) : "");
}

std::string steps_text(const Json& steps) {
  if (steps.empty()) return "";
  return table_text(with_short_names(steps, "name"),
                    {{"name", "step"}, {"time_s", "until its GPU work ends"}, {"host_s", "on the host"}},
                    kStepsInText) +
         "\n";
}

std::string copies_text(const Json& result) {
  if (result["bandwidth"].empty()) return "There are no copies.\n";
  std::vector<TextRow> rows{{"copies", "host memory", "count", "size", "time", "rate", "from 1 MiB"}};
  for (const Json& group : result["bandwidth"]) {
    rows.push_back({cell(group, "direction"), group["memory"] == "device" ? "-" : cell(group, "memory"),
                    cell(group, "count"), group["bytes"] > 0 ? cell(group, "bytes") : "unknown",
                    cell(group, "time_s"), cell(group, "bytes_per_s"), cell(group, "large_bytes_per_s")});
  }
  std::string table = format_table(rows, "llrrrrr");
  if (result["hidden_copy_share"].is_null()) return table;
  return table +
         fmt::format(
             "Of {} of uploads and downloads, {} ({}) is hidden behind kernels and {} is exposed.\n",
             format_duration(from_seconds(result["hidden_copy_s"]) + from_seconds(result["exposed_copy_s"])),
             cell(result, "hidden_copy_s"), cell(result, "hidden_copy_share"),
             cell(result, "exposed_copy_s"));
}

std::string syncs_text(const Json& syncs) {
  if (syncs.empty()) return "The host never waits for the GPU.\n";
  return table_text(
      with_short_names(syncs, "call"),
      {{"call", "host syncs"}, {"waits_for", "wait for"}, {"count", "count"}, {"time_s", "time"}});
}

std::string path_text(const Json& path, double span) {
  std::vector<TextRow> parts{{"critical path", "time", "share"}};
  for (const Column& part : {Column{"kernels_s", "kernels"},
                             {"uploads_s", "uploads"},
                             {"downloads_s", "downloads"},
                             {"device_copies_s", "device copies and fills"},
                             {"host_s", "host work"},
                             {"latency_s", "launch and wake-up latency"},
                             {"unexplained_s", "waits of unknown cause"}}) {
    if (path[part.field] > 0)
      parts.push_back({part.title, cell(path, part.field), share_text(path[part.field], span)});
  }
  std::vector<TextRow> items{{"longest on that path", "count", "time", "share"}};
  for (const Json& item : with_short_names(path["items"], "name")) {
    if (items.size() > kPathItemsInText) break;
    items.push_back(
        {cell(item, "name"), cell(item, "count"), cell(item, "time_s"), share_text(item["time_s"], span)});
  }
  return format_table(parts, "lrr") + "\n" + format_table(items, "lrrr");
}

}  // namespace

std::string run_text(const Json& result, std::string_view file) {
  std::string text =
      fmt::format("{}: {}, {}; {} of GPU activity on {}\n", printable(file), cell(result, "source"),
                  result["complete"] == true ? "complete" : "incomplete", cell(result, "span_ns"),
                  counted(result.value("process_streams", result["streams"]), "stream"));
  const Json& layers = result["layers"];
  if (layers.empty()) return text;
  const std::size_t shown = std::min(layers.size(), kMostLayerRows);
  Json rows(layers.begin(), layers.begin() + static_cast<std::ptrdiff_t>(shown));
  for (Json& row : rows) {
    if (row["name"].is_null()) row["name"] = "(no layer)";
  }
  rows.emplace_back(result)["name"] = "total";
  text += "\n" + table_text(rows, {{"name", "layer"},
                                   {"kernels", "kernels"},
                                   {"kernel_ns", "time"},
                                   {"h2d_bytes", "uploaded"},
                                   {"h2d_ns", "time"},
                                   {"d2h_bytes", "downloaded"},
                                   {"d2h_ns", "time"}});
  if (shown == layers.size()) return text;
  return text +
         fmt::format("The total includes {} more layers, which --json lists.\n", layers.size() - shown);
}

std::string diagnosis_text(const Json& result, std::string_view file) {
  const bool has_one_gpu = result["devices"] == 1;
  std::string text = fmt::format(
      "{}, {}\n{} from the first GPU start to the last end; {} busy {} of "
      "it{}.\n\n{}{}\n{}\n{}\n{}\nAdvice\n",
      printable(file), cell(result, "source"), cell(result, "gpu_span_s"),
      has_one_gpu ? "the GPU is" : cell(result, "devices") + " GPUs are", cell(result, "busy_share"),
      has_one_gpu ? "" : ", and copies are summed over them", steps_text(result["step_times"]),
      layer_order_text(result["layer_order"]), copies_text(result), syncs_text(result["host_syncs"]),
      path_text(result["critical_path"], result["gpu_span_s"]));
  for (const Json& sentence : result["advice"]) text += paragraph("- " + sentence.get<std::string>());
  return result["advice"].empty() ? text + "- No single cause stands out.\n" : text;
}

}  // namespace offsim
