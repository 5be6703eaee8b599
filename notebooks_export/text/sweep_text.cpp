#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/text/sections.hpp"
#include "offsim/schedules/options.hpp"

namespace offsim {
namespace {

constexpr std::size_t kScreenLines = 40;
constexpr std::size_t kWidestLabel = 62;  // leaves the figures their room within kTextWidth
constexpr std::size_t kWidestLabelBesideTokens = 42;
constexpr std::size_t kFewRows = 10;

using Rows = std::vector<const Json*>;  // fastest first

bool is_safe_and_fits(const Json* row) { return (*row)["safe"] == true && (*row)["fits"] != false; }

std::size_t lines_in(std::string_view text) {
  return static_cast<std::size_t>(std::ranges::count(text, '\n'));
}

std::string name_in_prose(const Json& row) {
  if (row["label"] == "plan-for-apply") return "offsim's plan for offsim.apply";
  return row["label"] == "plan" ? "offsim's plan" : cell(row, "label");
}

std::string capitalized(std::string text) {
  text.front() = static_cast<char>(std::toupper(static_cast<unsigned char>(text.front())));
  return text;
}

std::string speed_text(const Json& row) {
  if (!generates_text(row))
    return fmt::format("It takes {}, or {} a step.", total_text(row), cell(row, "step_s"));
  return fmt::format("It gives {}, the first after {}.", token_rate_text(row), cell(row, "first_token_s"));
}

std::string needs_text(const Json& row) {
  std::string text = fmt::format("It needs {} on the device and {} of RAM", cell(row, "peak_device_bytes"),
                                 cell(row, "peak_host_bytes"));
  if (row["pinned_bytes"] != 0) text += fmt::format(" ({} pinned)", cell(row, "pinned_bytes"));
  text += fmt::format(", and {} to set up.", cell(row, "setup_s"));
  if (row["mapped_bytes"] > row["peak_host_bytes"])
    text += fmt::format(" It also maps {} of the checkpoint.", cell(row, "mapped_bytes"));
  if (row["fits"] != true) text += fmt::format(" Does it fit? {}.", capitalized(fit_text(row)));
  if (row["safe"] != true) text += fmt::format(" Is it safe? {}.", capitalized(safety_text(row)));
  return paragraph(text);
}

std::vector<Column> figure_columns(const Json& any_row) {
  if (!generates_text(any_row))
    return {{"total_s", "total"},
            {"step_s", "step"},
            {"peak_device_bytes", "device"},
            {"peak_host_bytes", "RAM"}};
  // The CPU computes on mapped weights, so those matter too.
  return {{"total_s", "total"},           {"tokens_per_s", "tokens/s"},
          {"first_token_s", "1st token"}, {"peak_device_bytes", "device"},
          {"peak_host_bytes", "RAM"},     {"mapped_bytes", "mapped"}};
}

// A table with the figures of each row between other cells.
class FigureTable {
 public:
  FigureTable(const Json& any_row, const TextRow& titles_before, const TextRow& titles_after)
      : columns_(figure_columns(any_row)), before_(titles_before.size()), lines_{titles_before} {
    for (const Column& column : columns_) lines_.back().push_back(column.title);
    lines_.back().insert(lines_.back().end(), titles_after.begin(), titles_after.end());
  }

  void add(const TextRow& before, const Json& row, const TextRow& after) {
    TextRow& line = lines_.emplace_back(before);
    for (const Column& column : columns_) line.push_back(cell(row, column.field));
    line.insert(line.end(), after.begin(), after.end());
  }

  [[nodiscard]] std::string text(const char* alignment_after) const {
    return format_table(lines_,
                        std::string(before_, 'l') + std::string(columns_.size(), 'r') + alignment_after);
  }

 private:
  std::vector<Column> columns_;
  std::size_t before_;
  std::vector<TextRow> lines_;
};

std::string fit_word(const Json& row) { return row["fits"].is_null() ? "?" : cell(row, "fits"); }

// Empty where the RAM is enough.
std::string ram_lacking(const Json& row) {
  for (const Json& shortfall : row["shortfalls"]) {
    if (shortfall["pool"] == "ram") return cell(shortfall, "over_bytes");
  }
  return "";
}

std::string short_of_ram_text(const Rows& rows) {
  std::vector<std::string> lacks;
  for (const Json* row : rows) {
    if (const std::string lack = ram_lacking(*row); !lack.empty())
      lacks.push_back(cell(*row, "runtime") + " by " + lack);
  }
  return lacks.empty() ? "" : paragraph("Short of RAM: " + join(lacks, ", ") + ".");
}

std::string all_rows_text(const Rows& rows) {
  FigureTable table(*rows.front(), {""}, {"hidden", "fits", "safe", "runs", "schedule"});
  for (const Json* row : rows) {
    const std::string lack = ram_lacking(*row);
    table.add({(*row)["frontier"] == true ? "*" : ""}, *row,
              {cell(*row, "hidden_copy_share"), lack.empty() ? fit_word(*row) : "no: " + lack + " more RAM",
               safety_text(*row), cell(*row, "runnable"), cell(*row, "label")});
  }
  return table.text("rllll") +
         "\n* No safe row that fits is both faster and smaller on the device.\n"
         "hidden: the share of copy time that runs behind kernels.\n"
         "runs: whether a runtime can run it on this model. If not, it is a schedule to study.\n";
}

bool is_only_to_study(const Json* row) { return (*row)["runnable"] == false; }

// Cut between two settings, where it has several.
std::string label_within(const Json& row, std::size_t widest) {
  constexpr std::string_view kMore = ", ...";
  std::string label = (is_only_to_study(&row) ? "+ " : "") + cell(row, "label");
  const std::size_t cut = label.rfind(", ", widest - kMore.size());
  if (label.size() <= widest) return label;
  return cut == std::string::npos ? shortened(label, widest - 3) : label.substr(0, cut) + std::string(kMore);
}

// Within `most_lines`, if that leaves room for a row. Rows that do not fit give way first, then the slowest.
std::string runtimes_text(const Rows& rows, const Json& recommended, std::size_t most_lines) {
  std::set<std::string> cannot_run;
  Rows shown;
  const bool shows_all = generates_text(*rows.front()) && rows.size() <= kFewRows;
  for (const Json* row : rows) {
    const bool has_runtime = (*row)["runtime"] != "resident" && (*row)["runtime"] != "offsim";
    if (has_runtime && !(*row)["why_not_runnable"].is_null()) cannot_run.insert(cell(*row, "runtime"));
    if ((*row)["best_of_runtime"] == true || shows_all) shown.push_back(row);
  }
  for (const Json* row : shown) cannot_run.erase(cell(*row, "runtime"));
  std::string below = "\n";
  if (std::ranges::any_of(shown, is_only_to_study))
    below += "+ A schedule to study: no runtime can run it on this model, with this weight type.\n";
  if (!cannot_run.empty())
    below += paragraph("Cannot run this model, or its weight type: " +
                       join({cannot_run.begin(), cannot_run.end()}, ", ") + ".");
  const std::size_t other_lines = lines_in(below) + 2;  // with the titles and the last line
  const std::size_t candidates = shown.size();
  const auto worth = [&](const Json* row) {
    return std::tuple(!recommended.is_null() && (*row)["schedule"] == recommended["schedule"],
                      is_safe_and_fits(row), -(*row)["total_s"].get<double>());
  };
  while (shown.size() > 1 && shown.size() + other_lines + lines_in(short_of_ram_text(shown)) > most_lines)
    shown.erase(std::ranges::min_element(shown, {}, worth));
  below += short_of_ram_text(shown);
  const std::size_t left_out = candidates - shown.size();

  const std::string omission = left_out > 0 ? fmt::format(" ({} left out for room)", left_out) : "";
  const std::size_t widest = generates_text(*rows.front()) ? kWidestLabelBesideTokens : kWidestLabel;
  FigureTable table(*rows.front(), {}, {"fits", (shows_all ? "schedule" : "each runtime's best") + omission});
  for (const Json* row : shown) {
    table.add({}, *row, {(*row)["safe"] == true ? fit_word(*row) : "unsafe", label_within(*row, widest)});
  }
  return table.text("ll") + below +
         fmt::format("--runtime NAME prints a runtime's code or flags, and --all prints all {}.\n",
                     counted(rows.size(), "row"));
}

// Where nothing that can be run is safe and fits.
std::string next_best_text(const Rows& rows) {
  if (const auto usable = std::ranges::find_if(rows, is_safe_and_fits); usable != rows.end())
    return answer_text("Fastest that is safe and fits", **usable);
  const auto distance = [](const Json* row) {
    std::int64_t lacking = 0;
    for (const Json& shortfall : (*row)["shortfalls"]) lacking += shortfall["over_bytes"].get<std::int64_t>();
    return std::tuple((*row)["safe"] == false, (*row)["runnable"] == false, lacking);
  };
  Json closest = *std::ranges::min(rows, {}, distance);
  closest["python"] = closest["flags"] = nullptr;
  return answer_text("Nothing is safe and fits. The closest", closest) +
         (generates_text(closest)
              ? "Smaller --weights need less; so do fewer --tokens and --kv-type q8_0.\n"
              : "Smaller --weights need less; so do a smaller shape and, for a VAE, --vae-tiling.\n");
}

std::string one_runtime_text(const Rows& rows, const std::string& name) {
  Rows its;
  std::ranges::copy_if(rows, std::back_inserter(its), [&](const Json* row) {
    return same_name(cell(*row, "runtime"), name) || same_name(cell(*row, "policy"), name) ||
           same_name(cell(*row, "label"), name);
  });
  if (its.empty()) return fmt::format("The sweep has no row of {}.\n", printable(name));
  const Json& best = *std::ranges::min(its, {}, [](const Json* row) {
    return std::tuple(!is_safe_and_fits(row), (*row)["best_of_runtime"] == false,
                      (*row)["runnable"] == false);
  });
  return (is_safe_and_fits(&best) ? answer_text("Best", best) : next_best_text(its)) +
         fmt::format("\nFor simulate: --schedule {}\n", shell_word(cell(best, "schedule")));
}

// How far the answer is from the best schedule that the sweep found, and from any that there could be.
std::string distance_text(const Json& bound, const Rows& rows, const Json& answer) {
  constexpr double kNotablyFaster = 1.03;
  std::string text = fmt::format(
      "That is {} of the most that this computer could do: no schedule passes {} tokens a second, or has the "
      "first sooner than {}.",
      share_text(answer["tokens_per_s"], bound["tokens_per_s"]), cell(bound, "tokens_per_s"),
      cell(bound, "first_token_s"));
  const Json& fastest = **std::ranges::find_if(rows, is_safe_and_fits);
  if (fastest["runnable"] == false &&
      kNotablyFaster * fastest["total_s"].get<double>() < answer["total_s"].get<double>()) {
    text += fmt::format(
        " The least total is that of {}, which no runtime has code for: {} tokens a second, the first after "
        "{}.",
        name_in_prose(fastest), cell(fastest, "tokens_per_s"), cell(fastest, "first_token_s"));
  }
  return paragraph(text);
}

// `answers` has `recommended` and `baseline`, and the compilation if there is one.
std::string one_sweep_text(const Json& answers, const Rows& rows, const TextOptions& options,
                           std::size_t most_lines) {
  if (options.runtime) return one_runtime_text(rows, *options.runtime);
  const Json& best = answers["recommended"];
  std::string text = best.is_null() ? next_best_text(rows) : answer_text("Recommended", best);
  if (!best.is_null() && answers.contains("bound"))
    text += "\n" + distance_text(answers["bound"], rows, best);
  const bool has_stock = !answers["baseline"].is_null();
  if (!best.is_null() && (has_stock || (!options.all_rows && !generates_text(best))))
    text += "\n" + baseline_text(answers["baseline"], best);
  const std::string payoff = compile_payoff_text(answers);
  if (options.all_rows) return text + payoff + "\n" + all_rows_text(rows);
  text += payoff.substr(0, payoff.find('\n', 1) + 1) + "\n";
  return text + runtimes_text(rows, best, most_lines - std::min(most_lines, lines_in(text)));
}

Rows rows_of_shape(const Json& result, const Json& shape) {
  Rows rows;
  for (const Json& row : result["rows"]) {
    if (shape.is_null() || row["shape"] == shape) rows.push_back(&row);
  }
  return rows;
}

std::string shapes_text(const Json& result, const TextOptions& options) {
  std::string text;
  FigureTable table(result["rows"].front(), {"Shape"}, {"stock", "recommended"});
  for (const Json& shape : result["shapes"]) {
    if (options.all_rows || options.runtime) {
      text +=
          fmt::format("{}\n{}\n", cell(shape, "shape"),
                      one_sweep_text(shape, rows_of_shape(result, shape["shape"]), options, kScreenLines));
    }
    const Json& best = shape["recommended"];
    table.add({cell(shape, "shape")}, best,
              {cell(shape["baseline"], "total_s"),
               best.is_null() ? "none is safe, fits and runs" : cell(best, "label")});
  }
  if (options.runtime) return text;
  return text + table.text("rl") + "\nstock: the total of the best diffusers or accelerate setting.\n" +
         (options.all_rows
              ? ""
              : "--runtime NAME prints a runtime's code or flags, and --all prints every row.\n");
}

}  // namespace

std::string answer_text(std::string_view lead, const Json& row) {
  std::string text =
      paragraph(fmt::format("{}: {}. {}", lead, name_in_prose(row), speed_text(row))) + needs_text(row);
  for (const char* field : {"python", "flags"}) {
    if (const Json code = row.value(field, Json()); code.is_string())
      return text + "\n" + code_text(code.get_ref<const std::string&>());
  }
  if (row.value("runnable", true)) return text;
  return text + paragraph(row["why_not_runnable"].is_null()
                              ? "It is a schedule to study: no runtime has code for it."
                              : "It is a schedule to study: " + cell(row, "why_not_runnable") + ".");
}

std::string baseline_text(const Json& baseline, const Json& answer) {
  if (baseline.is_null()) return "No diffusers or accelerate setting is safe and fits.\n";
  if (baseline["schedule"] == answer["schedule"])
    return "That is also the best stock setting of diffusers and accelerate.\n";
  const double total = answer["total_s"];
  return paragraph(fmt::format(
             "Best stock setting: {}. It takes {}{}.", cell(baseline, "label"), cell(baseline, "total_s"),
             total > 0 ? fmt::format(", {:.2f} times as long", baseline["total_s"].get<double>() / total)
                       : "")) +
         needs_text(baseline);
}

std::string sweep_text(const Json& result, const TextOptions& options) {
  const std::string heading = heading_text(result) + "\n";
  if (result.contains("shapes")) return heading + shapes_text(result, options);
  return heading + one_sweep_text(result, rows_of_shape(result, nullptr), options,
                                  kScreenLines - std::min(kScreenLines, lines_in(heading)));
}

}  // namespace offsim
