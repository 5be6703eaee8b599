#include "offsim/api/results/outcome.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "offsim/core/text.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/language/decoder.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"
#include "offsim/workloads/machines/ram_rate.hpp"

namespace offsim {
inline namespace api {
namespace {

std::string shortfall_message(const Shortfall& shortfall) {
  const std::string least = format_bytes(shortfall.at_least);
  const std::string most = format_bytes(shortfall.over);
  const std::string limit = format_bytes(shortfall.limit);
  const std::string pool = shortfall.pool == MemoryPool::Device ? "device's " + limit
                           : shortfall.pool == MemoryPool::Ram  ? limit + " of RAM"
                                                                : limit + " of pinned memory";
  return fmt::format("{} over the {}, from stage {}{}", least == most ? most : least + " to " + most, pool,
                     shortfall.stage,
                     shortfall.peak_stage == shortfall.stage ? "" : " and most in " + shortfall.peak_stage);
}

Json shortfalls_json(const std::vector<Shortfall>& shortfalls) {
  Json list = Json::array();
  for (const Shortfall& shortfall : shortfalls) {
    list.push_back({{"pool", name_of(shortfall.pool)},
                    {"stage", shortfall.stage},
                    {"limit_bytes", shortfall.limit.count()},
                    {"over_bytes", shortfall.over.count()},
                    {"at_least_bytes", shortfall.at_least.count()},
                    {"peak_stage", shortfall.peak_stage},
                    {"message", shortfall_message(shortfall)}});
  }
  return list;
}

Json counts_json(const Counts& counts) {
  return {{"h2d_bytes", counts.h2d_bytes.count()},
          {"d2h_bytes", counts.d2h_bytes.count()},
          {"h2d_copies", counts.h2d_copies},
          {"d2h_copies", counts.d2h_copies},
          {"blocking_copies", counts.blocking_copies},
          {"copy_waits", counts.copy_waits},
          {"compute_waits", counts.compute_waits},
          {"model_syncs", counts.model_syncs},
          {"pin_bytes", counts.pin_bytes.count()},
          {"disk_read_bytes", counts.disk_read_bytes.count()},
          {"peak_weight_bytes", counts.peak_weight_bytes.count()}};
}

// All null unless the model generates text.
Json generation_json(const std::optional<Generation>& generation) {
  const Generation figures = generation.value_or(Generation());
  Json fields{
      {"tokens_per_s", figures.tokens_per_s},
      {"range_tokens_per_s", {figures.least_tokens_per_s, figures.most_tokens_per_s}},
      {"prompt_tokens_per_s", figures.prompt_tokens_per_s > 0 ? Json(figures.prompt_tokens_per_s) : Json()},
      {"first_token_s", to_seconds(figures.first_token)},
      {"kv_bytes", figures.cache.count()}};
  if (!generation) std::fill(fields.begin(), fields.end(), nullptr);
  return fields;
}

// The type of most of the repeated stage's weights.
std::string weight_type(const Workload& workload) {
  const Component& component = workload.components[workload.stages[workload.repeated_stage].component];
  if (!component.quantization.type.empty()) return component.quantization.type;
  std::map<std::string_view, Bytes> sizes;
  for (const TensorId id : component.tensors) sizes[workload.tensors[id].dtype] += workload.tensors[id].bytes;
  const auto most = std::ranges::max_element(sizes, {}, [](const auto& entry) { return entry.second; });
  return most == sizes.end() ? "" : std::string(most->first);
}

}  // namespace

Json heading_fields(std::string_view command, const Workload& workload, const Machine& machine) {
  Json json = result_json(command);
  json["workload"] = workload.name;
  json["steps"] = denoising_passes(workload);
  json["call_count"] = workload.stages.back().call + 1;
  std::vector<std::string> repeated;
  for (const std::size_t stage : denoising_stages(workload)) {
    const std::string& name = workload.stages[stage].name;
    if (std::ranges::count(repeated, name) == 0) repeated.push_back(name);
  }
  json["repeated_stage"] = workload.stages.size() > 1 ? Json(join(repeated, " and ")) : Json();
  json["settings"] = workload.settings;
  json["weight_type"] = weight_type(workload);
  if (workload.decoder && !workload.decoder->has_encoder) {
    json["prompt_tokens"] = workload.decoder->prompt_tokens;
    json["batch"] = workload.decoder->batch;
  }
  json["machine"] = {{"name", machine.name},
                     {"link_bytes_per_s", machine.pinned_upload_rate.value},
                     {"device_memory_bytes", or_null(machine.device_memory)},
                     {"ram_bytes", or_null(machine.ram)},
                     {"ram_bytes_per_s", machine.ram_rate.value},
                     {"cpu_cores", machine.cpu_cores > 0 ? Json(machine.cpu_cores) : Json()},
                     {"system_ram_bytes", machine.system_ram.count()},
                     {"pinned_limit_bytes", or_null(ram_budget(machine).pinned)},
                     {"page_cache", name_of(machine.page_cache)},
                     {"compute_scale", machine.compute_scale.value}};
  for (const NamedFigure& named : named_figures()) {
    json["machine"]["figures"][std::string(named.key)] = (machine.*named.member).value;
  }
  json["basis"] = describe_basis(machine);
  json["cpu_basis"] = describe_cpu(machine);
  return json;
}

Json outcome_fields(const Prediction& prediction) {
  const Timing& timing = prediction.timing;
  const TimeSplit& split = timing.split;
  Json stages = Json::array();
  for (const StageTime& stage : prediction.stages) {
    stages.push_back({{"name", stage.name},
                      {"call", stage.call + 1},
                      {"time_s", to_seconds(stage.time)},
                      {"peak_device_bytes", stage.peak_device.count()},
                      {"peak_reserved_bytes", (stage.peak_device - prediction.context).count()},
                      {"peak_allocated_bytes", stage.peak_allocated.count()},
                      {"peak_host_bytes", stage.peak_host.count()},
                      {"pinned_bytes", stage.peak_pinned.count()}});
  }
  Json fields{
      {"schedule", prediction.schedule},
      {"total_s", to_seconds(timing.total)},
      {"range_s", {to_seconds(prediction.low), to_seconds(prediction.high)}},
      {"setup_s", to_seconds(timing.setup)},
      {"step_s", to_seconds(prediction.step)},
      {"first_call_s", to_seconds(prediction.calls.empty() ? timing.total : prediction.calls.front())},
      {"later_call_s", or_null(mean_later_call(prediction))},
      {"fits", prediction.fit_is_known ? Json(prediction.fits) : Json()},
      {"safe", prediction.hazards.empty()},
      {"peak_device_bytes", timing.peak_device.count()},
      {"context_bytes", prediction.context.count()},
      {"peak_reserved_bytes", (timing.peak_device - prediction.context).count()},
      {"peak_deferred_bytes", timing.peak_deferred.count()},
      {"peak_allocated_bytes", timing.peak_allocated.count()},
      {"peak_host_bytes", timing.peak_host.count()},
      {"pinned_bytes", timing.peak_pinned.count()},
      {"mapped_bytes", timing.peak_mapped.count()},
      {"peak_resident_bytes", timing.peak_resident.count()},
      {"setup_peak_device_bytes", timing.setup_peak_device.count()},
      {"setup_peak_host_bytes", timing.setup_peak_host.count()},
      {"shortfalls", shortfalls_json(prediction.shortfalls)},
      {"hidden_copy_share", or_null(hidden_share(timing))},
      {"time_split",
       {{"compute_s", to_seconds(split.compute)},
        {"cpu_compute_s", to_seconds(split.cpu_compute)},
        {"exposed_upload_s", to_seconds(split.exposed_upload)},
        {"copy_back_s", to_seconds(split.copy_back)},
        {"pinning_s", to_seconds(split.pinning)},
        {"disk_s", to_seconds(split.disk)},
        {"host_overhead_s", to_seconds(split.host_overhead)}}},
      {"counts", counts_json(prediction.counts)},
      {"looked_ahead", prediction.looked_ahead},
      {"notes", prediction.notes},
      {"hazards", hazard_rows(prediction.hazards)},
      {"stages", stages},
      {"expert_hit_rate", or_null(prediction.expert_hit_rate)}};
  fields.update(generation_json(prediction.generation));
  return fields;
}

Json row_fields(const SweepRow& row) {
  Json fields = outcome_fields(row.prediction);
  fields.update({{"policy", row.prediction.policy},
                 {"label", row.label},
                 {"runtime", row.runtime},
                 {"runnable", row.is_runnable()},
                 {"why_not_runnable", or_null(row.why_not_runnable)},
                 {"best_of_runtime", row.best_of_runtime},
                 {"frontier", row.on_frontier},
                 {"tuned", row.tuned},
                 {"python", or_null(row.python)},
                 {"flags", or_null(row.flags)}});
  return fields;
}

Json sweep_fields(const Sweep& sweep) {
  Json rows = Json::array();
  for (const SweepRow& row : sweep.rows) rows.push_back(row_fields(row));
  Json fields{{"recommended", sweep.recommended ? rows[*sweep.recommended] : Json()},
              {"baseline", sweep.baseline ? rows[*sweep.baseline] : Json()}};
  fields["rows"] = std::move(rows);
  fields["skipped"] = sweep.skipped;
  fields["margin_bytes"] = sweep.margin.count();
  return fields;
}

Json hazard_rows(const std::vector<Hazard>& hazards) {
  Json list = Json::array();
  for (const Hazard& hazard : hazards) {
    list.push_back({{"kind", name_of(hazard.kind)},
                    {"component", hazard.component},
                    {"tensor", hazard.tensor},
                    {"module", hazard.module},
                    {"pass", hazard.pass},
                    {"message", hazard.message}});
  }
  return list;
}

LongTable pass_rows(std::vector<Counts> counts, std::vector<Nanoseconds> times) {
  auto for_each_row = [counts = std::move(counts),
                       times = std::move(times)](const LongTable::VisitRow& visit) {
    const auto are_equal = [&](std::size_t one, std::size_t other) {
      return counts[one] == counts[other] && (times.empty() || times[one] == times[other]);
    };
    for (std::size_t first = 0, end = 0; first < counts.size(); first = end) {
      while (end < counts.size() && are_equal(first, end)) ++end;
      Json row = times.empty() ? Json::object() : Json{{"time_s", to_seconds(times[first])}};
      row.update(counts_json(counts[first]));
      visit(row, end - first);
    }
  };
  return {"passes", std::move(for_each_row)};
}

}  // namespace api
}  // namespace offsim
