#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/text/sections.hpp"

namespace offsim {
namespace {

std::string stages_text(const Json& stages) {
  Json shown = Json::array();
  for (const Json& stage : stages) {
    if (stage["call"] == 1 || stage["call"] == stages.back()["call"]) shown.push_back(stage);
  }
  return table_text(shown, {{"name", "stage"},
                            {"time_s", "time"},
                            {"peak_device_bytes", "device peak"},
                            {"peak_reserved_bytes", "reserved"},
                            {"peak_allocated_bytes", "allocated"},
                            {"peak_host_bytes", "host peak"},
                            {"pinned_bytes", "pinned"}});
}

std::string split_text(const Json& outcome) {
  const Json& split = outcome["time_split"];
  std::vector<TextRow> rows{{"time spent on", "time", "share"}};
  for (const Column& part : {Column{"compute_s", "compute"},
                             {"cpu_compute_s", "CPU compute"},
                             {"exposed_upload_s", "exposed upload"},
                             {"copy_back_s", "copy-back"},
                             {"pinning_s", "pinning"},
                             {"disk_s", "disk"},
                             {"host_overhead_s", "host overhead"}}) {
    const bool is_unseen_in_a_run = part.field == "pinning_s" || part.field == "disk_s";
    if (is_unseen_in_a_run && outcome.contains("reconstruction")) continue;
    if (part.field == "cpu_compute_s" && split[part.field] == 0) continue;
    rows.push_back({part.title, cell(split, part.field), share_text(split[part.field], outcome["total_s"])});
  }
  return format_table(rows, "lrr");
}

// As "  3 of them are unsafe, such as --seed 7".
std::string failing_runs_text(const Json& runs, const char* field, std::string_view fault) {
  const auto fails = [&](const Json& run) { return run[field] == false; };
  const auto first = std::find_if(runs.begin(), runs.end(), fails);
  if (first == runs.end()) return "";
  return fmt::format("  {} of them {}, such as --seed {}\n", std::count_if(first, runs.end(), fails), fault,
                     cell(*first, "seed"));
}

std::string waste_text(const Json& result) {
  constexpr double kShareWorthSaying = 0.01;
  const double wasted = result["wasted_prefetch_bytes"], uploaded = result["counts"]["h2d_bytes"];
  if (uploaded == 0 || (result["passes_vary"] == false && wasted < kShareWorthSaying * uploaded)) return "";
  return fmt::format("\nWasted prefetch: {} of the {} uploaded is never read\n",
                     cell(result, "wasted_prefetch_bytes"), cell(result["counts"], "h2d_bytes"));
}

std::string sampling_text(const Json& sampling) {
  const Json& runs = sampling["runs"];
  if (runs.size() < 2) return "";
  std::vector<TextRow> rows{{"", "least", "median", "95th percentile", "most"}};
  for (const Column& figure : {Column{"total_s", "total"},
                               {"step_s", "step"},
                               {"h2d_bytes", "uploaded"},
                               {"wasted_prefetch_bytes", "never read"},
                               {"peak_device_bytes", "device peak"}}) {
    TextRow& row = rows.emplace_back(TextRow{"  " + figure.title});
    for (const Json& amount : sampling[figure.field])
      row.push_back(cell({{figure.field, amount}}, figure.field));
  }
  return fmt::format("\nOver {} drawn runs, of which the one above is the first (seeds {} to {})\n",
                     runs.size(), cell(runs.front(), "seed"), cell(runs.back(), "seed")) +
         format_table(rows, "lrrrr") + failing_runs_text(runs, "fits", "do not fit") +
         failing_runs_text(runs, "safe", "are unsafe");
}

}  // namespace

std::string what_ran(const Json& result) {
  const Json& machine = result["machine"];
  std::string length = counted(result["steps"], "step");
  if (result.contains("prompt_tokens")) {
    length = fmt::format("{} generated after a prompt of {}", counted(result["steps"], "token"),
                         cell(result, "prompt_tokens"));
  } else if (!result["repeated_stage"].is_null()) {
    length += " of " + cell(result, "repeated_stage");
  }
  if (result.value("batch", Json()) > 1)
    length += fmt::format(" for each of {} sequences", cell(result, "batch"));
  if (result.value("call_count", Json()) > 1)
    length += fmt::format(", in each of {} calls", cell(result, "call_count"));
  return fmt::format(
      "{}, {}, on {} with {} of device memory and a {:.3g} GB/s link", cell(result, "workload"), length,
      cell(machine, "name"),
      machine["device_memory_bytes"].is_null() ? "any amount" : cell(machine, "device_memory_bytes"),
      machine["link_bytes_per_s"].get<double>() / 1e9);
}

std::string heading_text(const Json& result) {
  // In the result's own run, or in one of its rows.
  const auto uses_cpu = [](const Json& outcome) {
    return outcome.is_object() && outcome.contains("time_split") &&
           outcome["time_split"].value("cpu_compute_s", 0.0) > 0;
  };
  const bool shows_cpu =
      uses_cpu(result) || std::any_of(result.begin(), result.end(), [&](const Json& field) {
        return field.is_array() ? std::any_of(field.begin(), field.end(), uses_cpu) : uses_cpu(field);
      });
  return paragraph(what_ran(result)) +
         paragraph(cell(result, "basis") + (shows_cpu ? " " + cell(result, "cpu_basis") : ""));
}

std::string total_text(const Json& outcome) {
  const std::string low = format_duration(from_seconds(outcome["range_s"][0]));
  const std::string high = format_duration(from_seconds(outcome["range_s"][1]));
  return cell(outcome, "total_s") + (low == high ? "" : fmt::format(" ({} to {})", low, high));
}

bool generates_text(const Json& outcome) {
  return outcome.contains("tokens_per_s") && !outcome["tokens_per_s"].is_null();
}

std::string token_rate_text(const Json& outcome) {
  const std::string low = rate_text(outcome["range_tokens_per_s"][0]);
  const std::string high = rate_text(outcome["range_tokens_per_s"][1]);
  return cell(outcome, "tokens_per_s") + " tokens a second" +
         (low == high ? "" : fmt::format(" ({} to {})", low, high));
}

std::string fit_text(const Json& outcome) {
  if (outcome["fits"].is_null()) return "unknown: the input does not show all the memory that the run needs";
  std::vector<std::string> faults;
  for (const Json& shortfall : outcome["shortfalls"]) faults.push_back(cell(shortfall, "message"));
  return faults.empty() ? "yes" : "no: " + join(faults, "; ") + " (timed as if memory were unlimited)";
}

std::string safety_text(const Json& outcome) {
  std::set<std::string> kinds;
  for (const Json& hazard : outcome["hazards"]) kinds.insert(cell(hazard, "kind"));
  return kinds.empty() ? "yes" : "no: " + join({kinds.begin(), kinds.end()}, ", ");
}

std::string outcome_text(const Json& outcome) {
  const auto of = [&](const char* field) { return cell(outcome, field); };
  std::vector<TextRow> rows{{"schedule", of("schedule")}, {"total", total_text(outcome)}};
  if (!outcome["later_call_s"].is_null())
    rows.insert(rows.end(),
                {{"first call", of("first_call_s")}, {"later calls", of("later_call_s") + " each"}});
  if (generates_text(outcome)) {
    const std::string prompt = outcome["prompt_tokens_per_s"].is_null()
                                   ? ""
                                   : fmt::format(", at {} tokens a second", of("prompt_tokens_per_s"));
    rows.insert(rows.end(), {{"decoding", token_rate_text(outcome)},
                             {"first token", of("first_token_s") + prompt},
                             {"key-value cache", of("kv_bytes")}});
  }
  if (!outcome.value("expert_hit_rate", Json()).is_null())
    rows.push_back({"expert hits", of("expert_hit_rate")});
  const std::string mapped = outcome["mapped_bytes"] == 0
                                 ? ""
                                 : fmt::format("; {} more is mapped from checkpoints", of("mapped_bytes"));
  rows.insert(
      rows.end(),
      {{"step", of("step_s")},
       {"set-up", fmt::format("{}, outside the total; {} of RAM at its peak", of("setup_s"),
                              of("setup_peak_host_bytes"))},
       {"device peak", fmt::format("{}, of which {} reserved and {} allocated", of("peak_device_bytes"),
                                   of("peak_reserved_bytes"), of("peak_allocated_bytes"))},
       {"host peak", fmt::format("{}, with {} pinned{}", of("peak_host_bytes"), of("pinned_bytes"), mapped)},
       {"copy time hidden", of("hidden_copy_share")},
       {"fits", fit_text(outcome)},
       {"safe", safety_text(outcome)}});
  if (!outcome.value("why_not_runnable", Json()).is_null())
    rows.push_back({"runnable", "no: " + of("why_not_runnable")});
  std::string text = format_table(rows, "ll") + "\n" + split_text(outcome);
  if (outcome["stages"].size() > 1) text += "\n" + stages_text(outcome["stages"]);
  return outcome["hazards"].empty() ? text : text + "\n" + hazards_text(outcome);
}

std::string hazards_text(const Json& outcome) {
  constexpr std::size_t kShownOfEachKind = 3;
  const Json& hazards = outcome["hazards"];
  if (hazards.empty()) return "No hazards.\n";
  std::string text = counted(hazards.size(), "hazard") + ":\n";
  std::map<std::string, std::size_t> seen;
  for (const Json& hazard : hazards) {
    if (++seen[cell(hazard, "kind")] > kShownOfEachKind) continue;
    text += fmt::format("  {} in pass {}: {}\n", cell(hazard, "kind"), cell(hazard, "pass"),
                        cell(hazard, "message"));
  }
  for (const auto& [kind, count] : seen) {
    if (count > kShownOfEachKind)
      text += fmt::format("  and {} more {}; --json lists all\n", count - kShownOfEachKind, kind);
  }
  return text;
}

std::string simulation_text(const Json& result) {
  return heading_text(result) + "\n" + outcome_text(result) + compile_payoff_text(result) +
         waste_text(result) + (result.contains("sampling") ? sampling_text(result["sampling"]) : "");
}

std::string reconstruction_text(const Json& result, std::string_view file) {
  const Json& machine = result["machine"];
  const Json& fidelity = result["reconstruction"];
  std::vector<std::string> changes;
  if (const Json& rate = machine["link_bytes_per_s"]; !rate.is_null())
    changes.push_back(fmt::format("a {:.3g} GB/s link", rate.get<double>() / 1e9));
  if (const double scale = machine["compute_scale"]; scale != 1)
    changes.push_back(fmt::format("kernel times x {:g}", scale));
  const std::vector<TextRow> rows{
      {"schedule", cell(result, "schedule") + (changes.empty() ? "" : ", with " + join(changes, " and "))},
      {"total", total_text(result) + " from the first GPU start to the last end"},
      {"recorded", fmt::format("{}; the total differs by {:+.2f}%", cell(fidelity, "recorded_s"),
                               100 * fidelity["change"].get<double>())},
      {"fixed in time",
       fmt::format("{} of {} operations, with {} of the GPU time", cell(fidelity, "pinned_operations"),
                   cell(fidelity, "operations"), cell(fidelity, "pinned_time_share"))},
      {"copy time hidden", cell(result, "hidden_copy_share")}};
  return fmt::format("{}, {}\n{}\n\n{}\n{}", printable(file), cell(result, "source"), cell(result, "basis"),
                     format_table(rows, "ll"), split_text(result));
}

}  // namespace offsim
