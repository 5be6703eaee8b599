#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/text/sections.hpp"
#include "offsim/schedules/options.hpp"

namespace offsim {
namespace {

// Layers with the same choices share a row, as in "0-3, 8" or, where they are scattered, "12 of 0-44".
Json rows_of_alike_layers(const Json& layers) {
  constexpr std::size_t kMostRanges = 3;
  const auto is_number = [&](std::size_t index) { return cell(layers[index], "name").front() <= '9'; };
  std::vector<std::pair<Json, std::vector<std::size_t>>> kinds;
  for (std::size_t index = 0; index < layers.size(); ++index) {
    Json choices = layers[index];
    if (is_number(index)) choices["name"] = "";
    auto kind = std::ranges::find_if(kinds, [&](const auto& each) { return each.first == choices; });
    if (kind == kinds.end()) kind = kinds.emplace(kind, choices, std::vector<std::size_t>());
    kind->second.push_back(index);
  }
  Json rows = Json::array();
  for (auto& [row, members] : kinds) {
    const auto range = [&](std::size_t first, std::size_t last) {
      return cell(layers[first], "name") + (first == last ? "" : "-" + cell(layers[last], "name"));
    };
    std::vector<std::string> ranges;
    for (std::size_t first = 0, end = 1; first < members.size(); first = end++) {
      while (end < members.size() && members[end] == members[end - 1] + 1) ++end;
      ranges.push_back(range(members[first], members[end - 1]));
    }
    row["name"] = ranges.size() <= kMostRanges
                      ? join(ranges, ", ")
                      : fmt::format("{} of {}", members.size(), range(members.front(), members.back()));
    rows.push_back(std::move(row));
  }
  return rows;
}

std::string placed_layers_text(const Json& placement) {
  std::string text;
  if (!placement["micro_batch"].is_null())
    text += fmt::format("The kernels are llama.cpp's, and the prompt runs in batches of {} tokens. ",
                        cell(placement, "micro_batch"));
  if (placement["pool_bytes"] > 0) {
    text += fmt::format("Cached experts share a pool of {} (eviction {})", cell(placement, "pool_bytes"),
                        cell(placement, "eviction"));
    text += placement["cpu_share"] > 0 ? fmt::format(", and the CPU computes {} of its misses. ",
                                                     percent_text(placement["cpu_share"], 0))
                                       : ". ";
  }
  if (placement.value("pageable_bytes", std::int64_t{0}) > 0)
    text += fmt::format("{} of weights wait in pageable memory. ", cell(placement, "pageable_bytes"));
  if (placement.value("disk_bytes", std::int64_t{0}) > 0)
    text += fmt::format("{} of weights stay in the model's file. ", cell(placement, "disk_bytes"));
  return table_text(rows_of_alike_layers(placement["layers"]), {{"name", "layers"},
                                                                {"prefill_dense", "prompt: dense"},
                                                                {"prefill_experts", "prompt: experts"},
                                                                {"decode_dense", "decoding: dense"},
                                                                {"decode_experts", "decoding: experts"},
                                                                {"cache", "KV cache"}}) +
         (text.empty() ? "" : paragraph(std::string(trim(text))));
}

std::string placement_text(const Json& plan) {
  if (const Json placement = plan.value("placement", Json()); !placement.is_null())
    return placed_layers_text(placement);
  if (!plan["policy"].is_null())
    return fmt::format("The fastest schedule found is the policy {}\n", cell(plan, "policy"));
  Json rows = plan["components"];
  std::string notes;
  if (plan.value("read_ahead_bytes", std::int64_t{0}) > 0)
    notes = fmt::format("A reader thread stages weights that are not pinned, up to {} ahead. ",
                        cell(plan, "read_ahead_bytes"));
  for (Json& row : rows) {
    if (row.value("pooled", false)) {
      notes += fmt::format("Weights and activations of {} share one pool. ", cell(row, "name"));
      row["buffer_bytes"] = 0;
    }
    if (row.value("turn_period", 1) > 1)
      notes += fmt::format("Streamed layers of {} take turns staying in the buffer. ", cell(row, "name"));
    for (const auto& field : row.items()) {
      if (field.key().ends_with("_bytes") && field.value() == 0) field.value() = nullptr;
    }
  }
  return table_text(rows, {{"name", "component"},
                           {"resident_bytes", "resident"},
                           {"stage_resident_bytes", "for its stage"},
                           {"streamed_bytes", "streamed"},
                           {"groups", "groups"},
                           {"buffer_bytes", "buffer"},
                           {"pageable_bytes", "pageable"},
                           {"disk_bytes", "on disk"}}) +
         (notes.empty() ? "" : paragraph(std::string(trim(notes))));
}

std::string bound_text(const Json& plan) {
  const Json& bound = plan["bound"];
  const bool has_cpu = bound["scope"] == "any-processor";
  std::string text;
  if (!plan["target_step_s"].is_null() && !plan.contains("reason") && !plan["memory_bytes"].is_null()) {
    text += fmt::format(
        "The least memory found for a step of {} is --memory {} ({}).\n", cell(plan, "target_step_s"),
        spell_size(Bytes(plan["memory_bytes"].get<std::int64_t>())), cell(plan, "memory_bytes"));
  }
  std::string host = bound["disk_s"] > 0 ? ", disk " + cell(bound, "disk_s") : "";
  if (const double copies = bound.value("host_s", 0.0); copies > bound["disk_s"].get<double>())
    host = (host.empty() ? ", host copies " : ", disk and host copies ") + cell(bound, "host_s");
  text += fmt::format("A step takes {}, {} above the lower bound of {} (compute {}, {} {}{}).\n",
                      cell(plan, "step_s"), percent_text(plan["gap"], 1), cell(plan, "bound_s"),
                      cell(bound, "compute_s"), has_cpu ? "RAM" : "link", cell(bound, "link_s"), host);
  if (has_cpu) text += paragraph(cell(bound, "covers"));
  if (plan["memory_bytes"].is_null()) return text;
  if (plan["margin_bytes"] == 0) return text + "The plan keeps no safety margin (--margin sets one).\n";
  return text + fmt::format("The plan keeps a safety margin: it also fits with {} less (--margin).\n",
                            cell(plan, "margin_bytes"));
}

std::string stock_text(const Json& plan) {
  const Json& stock = plan["baseline"];
  const bool uses_margin = !stock.is_null() && !plan["memory_bytes"].is_null() &&
                           stock["peak_device_bytes"] > plan["memory_bytes"].get<std::int64_t>() -
                                                            plan["margin_bytes"].get<std::int64_t>();
  const Json instead = plan.value("runnable_instead", Json());
  std::string other = instead.is_null() ? "" : answer_text("Fastest that you can run", instead) + "\n";
  if (stock.is_null() && plan.contains("tokens_per_s") && !plan["tokens_per_s"].is_null()) return other;
  return other + baseline_text(stock, plan) +
         (uses_margin ? "Unlike the plan, it does not leave the safety margin free.\n" : "");
}

std::string budgets_text(const Json& frontier) {
  std::vector<TextRow> rows{{"--memory", "total", "step", "bound", "gap"}};
  const bool has_tokens = frontier.front().contains("tokens_per_s");
  if (has_tokens) rows.front().emplace_back("tokens/s");
  for (const Json& point : frontier) {
    rows.push_back({cell(point, "memory_bytes"), cell(point, "total_s"), cell(point, "step_s"),
                    cell(point, "bound_s"), percent_text(point["gap"], 1)});
    if (has_tokens) rows.back().push_back(fmt::format("{:.1f}", point["tokens_per_s"].get<double>()));
  }
  return "\nWith other budgets:\n" + format_table(rows, has_tokens ? "rrrrrr" : "rrrrr");
}

}  // namespace

std::string plan_text(const Json& result) {
  std::string text = heading_text(result) + "\n";
  const bool has_plan = result["feasible"];
  if (result.contains("reason"))
    text += "N" + cell(result, "reason").substr(1) + (has_plan ? ".\n\n" : ".\n");
  if (has_plan) {
    const bool is_beaten = !result["baseline"].is_null() && result["baseline"]["total_s"] < result["total_s"];
    text += fmt::format("{}\n{}\n{}\n{}\n{}",
                        answer_text(is_beaten ? "Fastest with the safety margin" : "Fastest", result),
                        stock_text(result), bound_text(result), placement_text(result), outcome_text(result));
  }
  return result["frontier"].empty() ? text : text + budgets_text(result["frontier"]);
}

}  // namespace offsim
