#include <array>

#include "offsim/api/results.hpp"
#include "offsim/profiler/analysis/diagnosis.hpp"
#include "offsim/profiler/summary.hpp"

namespace offsim {
inline namespace api {
namespace {

using recorded::CopyGroup;
using recorded::Diagnosis;
using recorded::LayerRow;

constexpr std::size_t kPathItemsInJson = 50;
// In the order of PathPart.
constexpr std::array<const char*, recorded::kPathParts> kPartNames{
    "kernels_s", "uploads_s", "downloads_s", "device_copies_s", "host_s", "latency_s", "unexplained_s"};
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

Json path_json(const recorded::CriticalPath& path) {
  Json json;
  for (std::size_t part = 0; part < kPartNames.size(); ++part)
    json[kPartNames[part]] = to_seconds(path.parts[part]);
  Json& items = json["items"] = Json::array();
  for (const recorded::CriticalPath::Item& item : path.items) {
    if (items.size() == kPathItemsInJson) break;
    items.push_back({{"name", item.name}, {"count", item.count}, {"time_s", to_seconds(item.time)}});
  }
  return json;
}

Json diagnosis_json(const Diagnosis& diagnosis) {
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
  const recorded::Overlap& overlap = diagnosis.overlap;
  const bool has_copies = overlap.copy_time > Nanoseconds();
  return {{"devices", overlap.devices},
          {"gpu_span_s", to_seconds(diagnosis.span)},
          {"busy_share", diagnosis.busy_share()},
          {"step_times", steps},
          {"layer_order", order},
          {"bandwidth", bandwidth},
          {"hidden_copy_s", to_seconds(overlap.hidden_copy_time)},
          {"exposed_copy_s", to_seconds(overlap.copy_time - overlap.hidden_copy_time)},
          {"hidden_copy_share",
           has_copies ? Json(overlap.hidden_copy_time.real() / overlap.copy_time.real()) : Json()},
          {"host_syncs", syncs},
          {"critical_path", path_json(diagnosis.path)},
          {"advice", recorded::advise(diagnosis)}};
}

Json work_totals_json(const recorded::Totals& totals) {
  return {{"kernels", totals.kernels},
          {"kernel_ns", totals.kernel_time.count()},
          {"h2d_bytes", totals.h2d_bytes.count()},
          {"h2d_ns", totals.h2d_time.count()},
          {"d2h_bytes", totals.d2h_bytes.count()},
          {"d2h_ns", totals.d2h_time.count()}};
}

}  // namespace

Result summary_of(std::string_view command, const std::string& file, const Timeline& run) {
  const recorded::Summary summary = recorded::summarize(run);
  Json json = result_json(command);
  json["source"] = run.source;
  json.update(work_totals_json(summary));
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
  json["exit_status"] = or_null(run.exit_status);
  json["layers"] = Json::array();
  for (const recorded::LayerTotals& layer : summary.layers) {
    json["layers"].emplace_back(Json{{"name", or_null(layer.name)}}).update(work_totals_json(layer));
  }
  if (command == "import") {
    json["streams"] = summary.stream_ids;
    json["process_streams"] = summary.streams;
  }
  return {.fields = std::move(json), .file = file};
}

Result result_of(const std::string& file, const recorded::Recording& recording) {
  Result result = summary_of("record", file, recording.run);
  result.fields["journal"] = recording.journal.empty() ? Json() : Json(recording.journal.string());
  return result;
}

Result result_of(const std::string& input, const std::string& output,
                 const std::optional<ExportedSize>& timeline) {
  const auto [tracks, spans] = timeline.value_or(ExportedSize());
  Json json = result_json("export");
  json.update({{"input", input},
               {"output", output},
               {"has_timeline", timeline.has_value()},
               {"tracks", tracks},
               {"spans", spans}});
  return {std::move(json)};
}

Result diagnosis_of(const std::string& file, const recorded::Activity& run) {
  Result result = summary_of("show", file, run.run());
  result.fields.update(diagnosis_json(recorded::diagnose(run)));
  return result;
}

}  // namespace api
}  // namespace offsim
