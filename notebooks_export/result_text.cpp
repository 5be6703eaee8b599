#include "offsim/notebooks_export/result_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/text_table.hpp"

namespace offsim {
namespace {

std::string percent(double share) { return fmt::format("{:.0f}%", 100 * share); }

std::string range_text(const Prediction& prediction) {
  return fmt::format("{} to {}", format_duration(prediction.low), format_duration(prediction.high));
}

std::string stages_text(const Prediction& prediction) {
  std::vector<TextRow> rows{{"stage", "time", "device peak", "reserved", "allocated", "host peak", "pinned"}};
  for (const StageTime& stage : prediction.stages) {
    if (stage.call != 0 && stage.call != prediction.stages.back().call) continue;
    rows.push_back({stage.name, format_duration(stage.time), format_bytes(stage.peak_device),
                    format_bytes(stage.peak_device - prediction.context), format_bytes(stage.peak_allocated),
                    format_bytes(stage.peak_host), format_bytes(stage.peak_pinned)});
  }
  return format_table(rows, "lrrrrrr");
}

std::string split_text(const Timing& timing) {
  const TimeSplit& split = timing.split;
  const std::pair<const char*, Nanoseconds> parts[] = {
      {"compute", split.compute},     {"exposed upload", split.exposed_upload},
      {"copy-back", split.copy_back}, {"pinning", split.pinning},
      {"disk", split.disk},           {"host overhead", split.host_overhead}};
  std::vector<TextRow> rows{{"time spent on", "time", "share"}};
  for (const auto& [name, time] : parts) {
    rows.push_back({name, format_duration(time), percent(time.real() / std::max(1.0, timing.total.real()))});
  }
  return format_table(rows, "lrr");
}

std::string recommendation_text(const Sweep& sweep, const Machine& machine) {
  if (!sweep.recommended) {
    const SweepRow* least = nullptr;
    for (const SweepRow& row : sweep.rows) {
      if (!row.python || !row.prediction.hazards.empty()) continue;
      if (!least || row.prediction.timing.peak_device < least->prediction.timing.peak_device) least = &row;
    }
    if (!least) return "No row is a safe diffusers or accelerate setting.\n";
    return fmt::format(
        "No safe diffusers or accelerate setting above fits. The smallest on the device is\n{}\nFits: {}\n",
        least->prediction.schedule, fit_text(least->prediction, machine));
  }
  const SweepRow& best = sweep.rows[*sweep.recommended];
  const Timing& timing = best.prediction.timing;
  return fmt::format(
      "Fastest safe setting that fits and that diffusers or accelerate can run:\n{}\n"
      "{} after {} of set-up; {} on the device, {} of RAM{}.\n\n{}\n",
      best.prediction.schedule, total_text(best.prediction), format_duration(timing.setup),
      format_bytes(timing.peak_device), format_bytes(timing.peak_host),
      machine.ram ? "" : " (--ram sets a limit)", trim(*best.python));
}

}  // namespace

std::string hidden_text(const Timing& timing) {
  const auto share = hidden_share(timing);
  return share ? percent(*share) : "-";
}

std::string total_text(const Prediction& prediction) {
  const std::string total = format_duration(prediction.timing.total);
  return prediction.low == prediction.high ? total : fmt::format("{} ({})", total, range_text(prediction));
}

std::string shortfall_text(const Shortfall& shortfall) {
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

std::string fit_text(const Prediction& prediction, const Machine& /*machine*/) {
  std::vector<std::string> faults;
  for (const Shortfall& shortfall : prediction.shortfalls) faults.push_back(shortfall_text(shortfall));
  return faults.empty() ? "yes" : "no: " + join(faults, "; ") + " (timed as if memory were unlimited)";
}

std::string safety_text(const std::vector<Hazard>& hazards) {
  std::set<std::string> kinds;
  for (const Hazard& hazard : hazards) kinds.emplace(name_of(hazard.kind));
  return kinds.empty() ? "yes" : "no: " + join({kinds.begin(), kinds.end()}, ", ");
}

std::string heading_text(const Workload& workload, const Machine& machine) {
  const Stage& stage = workload.stages[workload.repeated_stage];
  const std::size_t steps = stage.passes.size();
  return fmt::format("{}, {} step{}{}, on {} with {} of device memory and a {:.3g} GB/s link\n{}\n",
                     printable(workload.name), steps, steps == 1 ? "" : "s",
                     workload.stages.size() > 1 ? " of " + printable(stage.name) : "",
                     printable(machine.name),
                     machine.device_memory ? format_bytes(*machine.device_memory) : "any amount",
                     machine.pinned_upload_rate.value / 1e9, printable(describe_basis(machine)));
}

std::string prediction_text(const Prediction& prediction, const Machine& machine) {
  const Timing& timing = prediction.timing;
  std::vector<TextRow> rows{{"schedule", prediction.schedule}, {"total", total_text(prediction)}};
  if (const auto later_call = mean_later_call(prediction)) {
    rows.push_back({"first call", format_duration(prediction.calls.front())});
    rows.push_back({"later calls", format_duration(*later_call) + " each"});
  }
  rows.insert(rows.end(),
              {{"step", format_duration(prediction.step)},
               {"set-up", fmt::format("{}, outside the total; {} of RAM at its peak",
                                      format_duration(timing.setup), format_bytes(timing.setup_peak_host))},
               {"device peak",
                fmt::format("{}, of which {} reserved and {} allocated", format_bytes(timing.peak_device),
                            format_bytes(timing.peak_device - prediction.context),
                            format_bytes(timing.peak_allocated))},
               {"host peak", fmt::format("{}, with {} pinned", format_bytes(timing.peak_host),
                                         format_bytes(timing.peak_pinned))},
               {"copy time hidden", hidden_text(timing)},
               {"fits", fit_text(prediction, machine)},
               {"safe", safety_text(prediction.hazards)}});
  std::string text = format_table(rows, "ll") + "\n" + split_text(timing);
  if (prediction.stages.size() > 1) text += "\n" + stages_text(prediction);
  if (!prediction.hazards.empty()) text += "\n" + hazards_text(prediction.hazards);
  return text;
}

std::string sweep_text(const Sweep& sweep, const Machine& machine) {
  std::vector<TextRow> rows{{"", "total", "step", "device", "host", "hidden", "fits", "safe", "schedule"}};
  for (const SweepRow& row : sweep.rows) {
    const Prediction& prediction = row.prediction;
    const Timing& timing = prediction.timing;
    rows.push_back({row.on_frontier ? "*" : "", format_duration(timing.total),
                    format_duration(prediction.step), format_bytes(timing.peak_device),
                    format_bytes(timing.peak_host), hidden_text(timing), prediction.fits ? "yes" : "no",
                    safety_text(prediction.hazards), prediction.schedule});
  }
  return format_table(rows, "lrrrrrlll") +
         "\n* No safe row that fits is both faster and smaller on the device.\n"
         "hidden: the share of copy time that runs behind kernels.\n\n" +
         recommendation_text(sweep, machine);
}

std::string hazards_text(const std::vector<Hazard>& hazards) {
  constexpr std::size_t kShownOfEachKind = 3;
  if (hazards.empty()) return "No hazards.\n";
  std::string text = fmt::format("{} hazard{}:\n", hazards.size(), hazards.size() == 1 ? "" : "s");
  std::map<HazardKind, std::size_t> seen;
  for (const Hazard& hazard : hazards) {
    if (++seen[hazard.kind] > kShownOfEachKind) continue;
    text +=
        fmt::format("  {} in pass {}: {}\n", name_of(hazard.kind), hazard.pass, printable(hazard.message));
  }
  for (const auto& [kind, count] : seen) {
    if (count <= kShownOfEachKind) continue;
    text += fmt::format("  and {} more {}; --json lists all\n", count - kShownOfEachKind, name_of(kind));
  }
  return text;
}

std::string counts_text(const Workload& workload, const std::vector<Counts>& passes) {
  constexpr std::size_t kMostRows = 40;
  const auto cells = [](const Counts& counts) {
    return TextRow{format_bytes(counts.h2d_bytes),         format_bytes(counts.d2h_bytes),
                   std::to_string(counts.blocking_copies), std::to_string(counts.copy_waits),
                   std::to_string(counts.compute_waits),   std::to_string(counts.model_syncs)};
  };
  std::vector<TextRow> rows{{"each of passes", "uploads", "copies back", "blocking copies", "copy waits",
                             "compute waits", "model syncs"}};
  std::size_t first = 0;
  for (const Stage& stage : workload.stages) {
    const std::size_t end = first + stage.passes.size();
    while (first < end && rows.size() <= kMostRows) {
      TextRow row = cells(passes[first]);
      std::size_t last = first;
      while (last + 1 < end && cells(passes[last + 1]) == row) ++last;
      row.insert(row.begin(), fmt::format("{}{} ({})", first + 1,
                                          last > first ? fmt::format("-{}", last + 1) : "", stage.name));
      rows.push_back(std::move(row));
      first = last + 1;
    }
  }
  return format_table(rows, "lrrrrrr") + (first < passes.size() ? "--json lists the later passes\n" : "");
}

}  // namespace offsim
