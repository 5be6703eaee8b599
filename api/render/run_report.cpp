#include "offsim/api/render/run_report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/text_table.hpp"

namespace offsim {
inline namespace api {
namespace {

using recorded::CopyGroup;
using recorded::Diagnosis;
using recorded::LayerRow;

constexpr std::size_t kMostOrderRows = 40;
constexpr std::size_t kStepsInText = 8;
constexpr std::size_t kPathItemsInText = 5;
constexpr std::size_t kPathItemsInJson = 50;
constexpr std::size_t kWidestName = 60;

struct PartName {
  const char* key;
  const char* text;
};
// In the order of PathPart.
constexpr std::array<PartName, recorded::kPathParts> kPartNames{
    {{"kernels_s", "kernels"},
     {"uploads_s", "uploads"},
     {"downloads_s", "downloads"},
     {"device_copies_s", "device copies and fills"},
     {"host_s", "host work"},
     {"latency_s", "launch and wake-up latency"},
     {"unexplained_s", "waits of unknown cause"}}};
// In the order of WaitKind.
constexpr std::array kWaitNames{"nothing", "stream",       "event",           "device",
                                "copy",    "launch queue", "device, to free", "work, by polling"};

const char* direction_name(const CopyGroup& group) {
  return group.kind == SpanKind::Upload ? "upload" : group.kind == SpanKind::Download ? "download" : "device";
}

const char* memory_name(const CopyGroup& group) {
  if (group.kind == SpanKind::DeviceCopy) return "device";
  if (group.host_memory == recorded::Memory::Pinned) return "pinned";
  if (group.host_memory == recorded::Memory::Managed) return "managed";
  return group.host_memory == recorded::Memory::Pageable ? "pageable" : "unknown";
}

std::string share_text(Nanoseconds part, Nanoseconds whole) {
  return fmt::format("{:.0f}%", 100 * part.real() / std::max(1.0, whole.real()));
}

std::string short_name(const std::string& name) {
  if (name.size() <= kWidestName) return printable(name);
  std::size_t cut = kWidestName;
  while (cut > 0 && (static_cast<unsigned char>(name[cut]) & 0xC0U) == 0x80U) --cut;  // within a UTF-8 letter
  return printable(name.substr(0, cut)) + "...";
}

// As many levels as fit.
std::string layer_order_text(const std::vector<LayerRow>& layers) {
  if (layers.empty()) return "No module or NVTX range holds GPU work, so the layer order is unknown.\n";
  const auto count_to = [&](int depth) {
    return static_cast<std::size_t>(
        std::ranges::count_if(layers, [&](const LayerRow& row) { return row.depth <= depth; }));
  };
  int depth = 0;
  // A few wrappers say nothing, so the level below them is shown even if it must be cut.
  constexpr std::size_t kFewWrappers = 4;
  while (count_to(depth) < layers.size() &&
         (count_to(depth + 1) <= kMostOrderRows || count_to(depth) <= kFewWrappers))
    ++depth;
  std::vector<TextRow> rows{{"layer, in order", "calls", "kernels", "time", "uploaded", "time"}};
  for (const LayerRow& row : layers) {
    if (row.depth > depth || rows.size() > kMostOrderRows) continue;
    rows.push_back({std::string(2 * static_cast<std::size_t>(row.depth), ' ') + short_name(row.name),
                    std::to_string(row.calls), std::to_string(row.kernels), format_duration(row.kernel_time),
                    format_bytes(row.h2d_bytes), format_duration(row.h2d_time)});
  }
  const std::size_t hidden = layers.size() + 1 - rows.size();
  return format_table(rows, "lrrrrr") + (hidden > 0 ? fmt::format("--json lists {} more.\n", hidden) : "");
}

std::string steps_text(const std::vector<recorded::StepRow>& steps) {
  if (steps.empty()) return "";
  std::vector<TextRow> rows{{"step", "until its GPU work ends", "on the host"}};
  for (const recorded::StepRow& step : steps) {
    if (rows.size() > kStepsInText) break;
    rows.push_back({short_name(step.name), format_duration(step.time), format_duration(step.host_time)});
  }
  const std::size_t hidden = steps.size() + 1 - rows.size();
  return format_table(rows, "lrr") + (hidden > 0 ? fmt::format("--json lists {} more.\n\n", hidden) : "\n");
}

std::string copies_text(const Diagnosis& diagnosis) {
  if (diagnosis.copies.empty()) return "There are no copies.\n";
  const auto rate_text = [](std::optional<double> rate) {
    return rate ? fmt::format("{:.1f} GB/s", *rate / 1e9) : "-";
  };
  std::vector<TextRow> rows{{"copies", "host memory", "count", "size", "time", "rate", "from 1 MiB"}};
  for (const CopyGroup& group : diagnosis.copies) {
    rows.push_back({direction_name(group), group.kind == SpanKind::DeviceCopy ? "-" : memory_name(group),
                    std::to_string(group.count),
                    group.bytes > Bytes(0) ? format_bytes(group.bytes) : "unknown",
                    format_duration(group.time), rate_text(group.rate), rate_text(group.large_rate)});
  }
  std::string table = format_table(rows, "llrrrrr");
  if (diagnosis.copy_time == Nanoseconds()) return table;
  return table +
         fmt::format("Of {} of uploads and downloads, {} ({}) is hidden behind kernels and {} is exposed.\n",
                     format_duration(diagnosis.copy_time), format_duration(diagnosis.hidden_copy_time),
                     share_text(diagnosis.hidden_copy_time, diagnosis.copy_time),
                     format_duration(diagnosis.copy_time - diagnosis.hidden_copy_time));
}

std::string syncs_text(const std::vector<recorded::HostSyncs>& all) {
  if (all.empty()) return "The host never waits for the GPU.\n";
  std::vector<TextRow> rows{{"host syncs", "wait for", "count", "time"}};
  for (const recorded::HostSyncs& syncs : all) {
    rows.push_back({short_name(syncs.call), kWaitNames[static_cast<std::size_t>(syncs.kind)],
                    std::to_string(syncs.count), format_duration(syncs.time)});
  }
  return format_table(rows, "llrr");
}

std::string path_text(const Diagnosis& diagnosis) {
  std::vector<TextRow> parts{{"critical path", "time", "share"}};
  for (std::size_t part = 0; part < kPartNames.size(); ++part) {
    const Nanoseconds time = diagnosis.path.parts[part];
    if (time > Nanoseconds())
      parts.push_back({kPartNames[part].text, format_duration(time), share_text(time, diagnosis.span)});
  }
  std::vector<TextRow> items{{"longest on that path", "count", "time", "share"}};
  for (const recorded::CriticalPath::Item& item : diagnosis.path.items) {
    if (items.size() > kPathItemsInText) break;
    items.push_back({short_name(item.name), std::to_string(item.count), format_duration(item.time),
                     share_text(item.time, diagnosis.span)});
  }
  return format_table(parts, "lrr") + "\n" + format_table(items, "lrrr");
}

Json path_json(const recorded::CriticalPath& path) {
  Json json;
  for (std::size_t part = 0; part < kPartNames.size(); ++part)
    json[kPartNames[part].key] = to_seconds(path.parts[part]);
  Json& items = json["items"] = Json::array();
  for (const recorded::CriticalPath::Item& item : path.items) {
    if (items.size() == kPathItemsInJson) break;
    items.push_back({{"name", item.name}, {"count", item.count}, {"time_s", to_seconds(item.time)}});
  }
  return json;
}

}  // namespace

Json diagnosis_json(const Diagnosis& diagnosis) {
  const auto or_null = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
  Json order = Json::array(), bandwidth = Json::array(), syncs = Json::array(), steps = Json::array();
  for (const recorded::StepRow& step : diagnosis.steps) {
    steps.push_back(
        {{"name", step.name}, {"time_s", to_seconds(step.time)}, {"host_s", to_seconds(step.host_time)}});
  }
  for (const LayerRow& row : diagnosis.layers) {
    order.push_back({{"name", row.name},
                     {"depth", row.depth},
                     {"calls", row.calls},
                     {"kernels", row.kernels},
                     {"kernel_s", to_seconds(row.kernel_time)},
                     {"h2d_bytes", row.h2d_bytes.count()},
                     {"h2d_s", to_seconds(row.h2d_time)}});
  }
  for (const CopyGroup& group : diagnosis.copies) {
    bandwidth.push_back({{"direction", direction_name(group)},
                         {"memory", memory_name(group)},
                         {"count", group.count},
                         {"bytes", group.bytes.count()},
                         {"time_s", to_seconds(group.time)},
                         {"bytes_per_s", or_null(group.rate)},
                         {"large_bytes_per_s", or_null(group.large_rate)}});
  }
  for (const recorded::HostSyncs& each : diagnosis.syncs) {
    syncs.push_back({{"call", each.call},
                     {"waits_for", kWaitNames[static_cast<std::size_t>(each.kind)]},
                     {"count", each.count},
                     {"time_s", to_seconds(each.time)}});
  }
  const bool has_copies = diagnosis.copy_time > Nanoseconds();
  return {{"devices", diagnosis.devices},
          {"busy_share", diagnosis.busy_share()},
          {"step_times", steps},
          {"layer_order", order},
          {"bandwidth", bandwidth},
          {"hidden_copy_s", to_seconds(diagnosis.hidden_copy_time)},
          {"exposed_copy_s", to_seconds(diagnosis.copy_time - diagnosis.hidden_copy_time)},
          {"hidden_copy_share",
           has_copies ? Json(diagnosis.hidden_copy_time.real() / diagnosis.copy_time.real()) : Json()},
          {"host_syncs", syncs},
          {"critical_path", path_json(diagnosis.path)},
          {"advice", recorded::advise(diagnosis)}};
}

std::string diagnosis_text(const Diagnosis& diagnosis) {
  std::string text = fmt::format(
      "{} from the first GPU start to the last end; {} busy {:.0f}% of it{}.\n\n",
      format_duration(diagnosis.span),
      diagnosis.devices == 1 ? "the GPU is" : fmt::format("{} GPUs are", diagnosis.devices),
      100 * diagnosis.busy_share(), diagnosis.devices == 1 ? "" : ", and copies are summed over them");
  text += steps_text(diagnosis.steps) + layer_order_text(diagnosis.layers) + "\n" + copies_text(diagnosis) +
          "\n" + syncs_text(diagnosis.syncs) + "\n" + path_text(diagnosis) + "\nAdvice\n";
  const std::vector<std::string> advice = recorded::advise(diagnosis);
  for (const std::string& each : advice) text += "- " + each + "\n";
  return advice.empty() ? text + "- No single cause stands out.\n" : text;
}

}  // namespace api
}  // namespace offsim
