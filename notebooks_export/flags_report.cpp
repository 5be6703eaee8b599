#include "offsim/notebooks_export/flags_report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/text_table.hpp"

namespace offsim {
void add_flags(Json& result, const Sweep& sweep) {
  for (std::size_t index = 0; index < sweep.rows.size(); ++index) {
    const SweepRow& row = sweep.rows[index];
    result["rows"][index]["flags"] = row.flags ? Json(*row.flags) : Json();
    result["rows"][index]["tuned"] = row.tuned;
  }
  if (sweep.recommended) result["recommended"] = result["rows"][*sweep.recommended];
  result["margin_bytes"] = sweep.margin.count();
}

std::string flags_text(const Sweep& sweep) {
  std::vector<TextRow> rows;
  std::set<std::string> shown;
  std::vector<std::string> failed;
  for (const SweepRow& row : sweep.rows) {
    if (!row.flags) continue;
    if (!is_usable(row.prediction)) {
      if (row.tuned) failed.push_back(row.prediction.policy);
    } else if (shown.insert(row.prediction.policy).second) {
      TextRow heading{row.prediction.policy, format_duration(row.prediction.timing.total)};
      for (const std::string& line : split(*row.flags, '\n')) {
        rows.push_back({heading[0], heading[1], line});
        heading = {"", ""};
      }
    }
  }
  std::string text;
  if (!rows.empty()) {
    text =
        fmt::format("\nFlags for each runtime's fastest row{}:\n{}",
                    sweep.margin > Bytes(0) ? ", tuned to leave " + format_bytes(sweep.margin) + " free" : "",
                    format_table(rows, "lrl"));
  }
  if (std::ranges::any_of(sweep.rows,
                          [](const SweepRow& row) { return row.prediction.schedule == kPlanRow; }))
    text += "\nFor the row \"plan\", run `offsim plan` with the same arguments and -o plan.json.\n";
  if (!failed.empty())
    text += "\nNo setting was found that is safe and fits for " + join(failed, ", ") + ".\n";
  return text;
}

}  // namespace offsim
