#include <fmt/format.h>

#include <algorithm>

#include "offsim/notebooks_export/text/sections.hpp"

namespace offsim {
namespace {

// Passes of one stage that do the same, counted from 1.
struct EqualPasses {
  std::size_t first = 0, last = 0;
  const Json* stage = nullptr;
  TextRow cells;
};

std::string counts_text(const Result& result) {
  constexpr std::size_t kMostRows = 40;
  std::vector<EqualPasses> runs;
  auto next_stage = result.fields["stages"].begin();
  const Json* stage = nullptr;
  std::size_t done = 0, left_in_stage = 0;
  result.long_table.value().for_each_row([&](const Json& row, std::size_t repeats) {
    if (runs.size() > kMostRows) return;
    TextRow cells;
    for (const char* field :
         {"h2d_bytes", "d2h_bytes", "blocking_copies", "copy_waits", "compute_waits", "model_syncs"})
      cells.push_back(cell(row, field));
    while (repeats > 0 && runs.size() <= kMostRows) {
      if (left_in_stage == 0) {
        stage = &*next_stage++;
        left_in_stage = (*stage)["passes"];
      }
      if (runs.empty() || runs.back().stage != stage || runs.back().cells != cells)
        runs.push_back({.first = done + 1, .stage = stage, .cells = cells});
      const std::size_t taken = std::min(repeats, left_in_stage);
      runs.back().last = done += taken;
      repeats -= taken;
      left_in_stage -= taken;
    }
  });
  const bool is_cut = runs.size() > kMostRows;
  if (is_cut) runs.pop_back();
  std::vector<TextRow> rows{{"each of passes", "uploads", "copies back", "blocking copies", "copy waits",
                             "compute waits", "model syncs"}};
  for (const EqualPasses& run : runs) {
    TextRow& row = rows.emplace_back(run.cells);
    row.insert(row.begin(),
               fmt::format("{}{} ({})", run.first, run.last > run.first ? fmt::format("-{}", run.last) : "",
                           cell(*run.stage, "name")));
  }
  return format_table(rows, "lrrrrrr") + (is_cut ? "--json lists the later passes\n" : "");
}

}  // namespace

std::string check_text(const Result& result) {
  return fmt::format("{} with {}\n\n{}\n{}", cell(result.fields, "workload"), cell(result.fields, "schedule"),
                     counts_text(result), hazards_text(result.fields));
}

}  // namespace offsim
