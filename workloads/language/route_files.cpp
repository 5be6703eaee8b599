#include "offsim/workloads/language/route_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "offsim/core/csv.hpp"
#include "offsim/core/encoding.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {
namespace route_files {
namespace {

constexpr std::size_t kMostChoices = 100'000'000;  // 2 GB while they are read
constexpr std::int64_t kLargestStep = 2'000'000'000;
constexpr std::size_t kMostRoutedLayers = 4096;  // llama.cpp takes 512

struct Choice {
  bool is_decoded = true;
  std::int32_t step = 0;
  std::int32_t layer = 0;
  std::int32_t expert = 0;

  auto operator<=>(const Choice&) const = default;
  [[nodiscard]] auto token() const { return std::pair(is_decoded, step); }
};

void refuse_too_many_layers(std::size_t layers, const std::string& origin) {
  if (layers > kMostRoutedLayers)
    throw InputError(fmt::format("{}: passes the limit of {} layers", origin, kMostRoutedLayers));
}

// Steps and layers count in their order, whatever their numbers. llama.cpp runs a prompt's last layer for its
// last token alone, so only a decoded token must have every layer.
RouteTable table_of_choices(std::vector<Choice> choices, const std::string& origin) {
  std::ranges::sort(choices);
  std::set<std::int32_t> layers;
  for (const Choice& choice : choices) layers.insert(choice.layer);
  refuse_too_many_layers(layers.size(), origin);
  RouteTable table{.origin = origin, .layers = std::vector<RouteTable::Layer>(layers.size())};
  std::size_t gaps = 0;
  for (auto choice = choices.begin(); choice != choices.end();) {
    const Choice first = *choice;
    ++(first.is_decoded ? table.steps : table.prompt);
    if (std::max(table.prompt, table.steps) > kMaxSteps)
      throw InputError(fmt::format("{}: passes the limit of {} steps", origin, kMaxSteps));
    auto layer = table.layers.begin();
    for (const std::int32_t number : layers) {
      for (; choice != choices.end() && choice->token() == first.token() && choice->layer == number; ++choice)
        layer->experts.push_back(choice->expert);
      const bool is_gap = layer->experts.size() == layer->starts.back();
      if (is_gap && (first.is_decoded || ++gaps > choices.size())) {
        throw InputError(
            fmt::format("{}: step {} has no expert for layer {}; complete that step, or remove it", origin,
                        first.step, number));
      }
      layer->starts.push_back(layer->experts.size());
      ++layer;
    }
  }
  return table;
}

void add_choice(std::vector<Choice>& choices, Choice choice, const std::string& origin) {
  if (choices.size() == kMostChoices)
    throw InputError(fmt::format("{}: passes the limit of {} choices", origin, kMostChoices));
  choices.push_back(choice);
}

// A spreadsheet or pandas may have saved 3 as 3.0. Three zeros may be thousands.
std::int32_t whole_cell(std::string_view cell, std::int64_t most, const std::string& origin, std::size_t line,
                        std::string_view column) {
  const auto is_digit = [](char letter) { return letter >= '0' && letter <= '9'; };
  const std::size_t mark = cell.find_last_of(".,");
  const bool has_zero_decimals = mark != std::string_view::npos && mark > 0 && cell.size() - mark != 4 &&
                                 cell.find_first_not_of('0', mark + 1) == std::string_view::npos;
  if (has_zero_decimals) cell = cell.substr(0, mark);
  if (!cell.empty() && cell.size() < 6 && std::ranges::all_of(cell, is_digit))
    return std::stoi(std::string(cell));
  return static_cast<std::int32_t>(
      parse_count(cell, fmt::format("{}:{}: {}", origin, line, column), 0, most));
}

bool is_decoding(std::string_view phase, const std::string& origin, std::size_t line) {
  const std::string word = lowercase(trim(phase));
  if (word.empty() || word == "decode") return true;
  if (word == "prefill" || word == "prompt") return false;
  if (word.find_first_of("0123456789") != std::string::npos)
    return whole_cell(word, kLargestStep, origin, line, "phase") != 0;
  throw InputError(
      fmt::format("{}:{}: phase is {}; write 0 or prefill for the prompt, and 1 or decode for the rest",
                  origin, line, quote(phase)));
}

bool is_choice_row(const std::vector<std::string>& cells) {
  return std::ranges::all_of(cells.begin(), cells.begin() + 3, [](const std::string& cell) {
    return cell.find_first_of("0123456789") != std::string::npos &&
           cell.find_first_not_of("0123456789") == std::string::npos;
  });
}

std::vector<Choice> choices_in_csv(std::string_view bytes, const std::string& origin) {
  std::vector<Choice> choices;
  const auto add_row = [&](const CsvRow& row) {
    const auto cell = [&](std::size_t index, std::int64_t most, std::string_view column) {
      return whole_cell(row.cells[index], most, origin, row.line, column);
    };
    add_choice(choices,
               {is_decoding(row.cells[3], origin, row.line), cell(0, kLargestStep, "step"),
                cell(1, kMaxModulesOrTensors, "layer"), cell(2, kMaxModulesOrTensors, "expert")},
               origin);
  };
  for_each_csv_row(bytes, {"step", "layer", "expert"}, {"phase"}, is_choice_row, origin, add_row);
  return choices;
}

std::string_view take_line(std::string_view& text) {
  const auto end = std::ranges::find_if(text, [](char letter) { return letter == '\r' || letter == '\n'; });
  const std::string_view line(text.begin(), end);
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(text.size(), 1));
  return trim(line);
}

bool holds_no_value(std::string_view line) {
  return line.empty() || line.starts_with('#') || line.starts_with("//") || line.starts_with("```");
}

// Each line is {"step": 0, "routed": {"LAYER": [EXPERT, ...], ...}}, or a row of the table, or holds only
// `meta`.
std::vector<Choice> choices_in_json_lines(std::string_view text, const std::string& origin) {
  std::vector<Choice> choices;
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = take_line(text);
    if (holds_no_value(line)) continue;
    const JsonFile file(line, fmt::format("{}:{}", origin, number));
    const JsonValue root = file.root();
    if (root.find("meta") && !root.find("step") && !root.find("routed")) continue;
    const auto step = static_cast<std::int32_t>(root["step"].integer(0, kLargestStep));
    const auto phase = root.find("phase");
    const bool is_decoded =
        !phase || (phase->is_text() ? is_decoding(phase->text(), origin, number) : phase->integer() != 0);
    const auto add = [&](std::int64_t layer, const JsonValue& expert) {
      add_choice(choices,
                 {is_decoded, step, static_cast<std::int32_t>(layer),
                  static_cast<std::int32_t>(expert.integer(0, kMaxModulesOrTensors))},
                 origin);
    };
    if (root.find("expert") && !root.find("routed")) {
      add(root["layer"].integer(0, kMaxModulesOrTensors), root["expert"]);
      continue;
    }
    const JsonValue routed = root["routed"];
    const std::vector<std::string> keys = routed.keys();
    refuse_too_many_layers(keys.size(), origin);
    for (const std::string& key : keys) {
      const std::int32_t layer = whole_cell(trim(key), kMaxModulesOrTensors, origin, number, "a layer");
      for (const JsonValue& expert : routed[key].items()) add(layer, expert);
    }
  }
  return choices;
}

// Traces that were joined repeat their steps, and would read as one text with a larger top-k.
RouteTable table_of_one_text(std::vector<Choice> choices, const std::string& origin) {
  std::ranges::sort(choices);
  const auto repeated = std::ranges::adjacent_find(
      choices, [](const Choice& one, const Choice& next) { return one.is_decoded && one == next; });
  if (repeated == choices.end()) return table_of_choices(std::move(choices), origin);
  throw InputError(
      fmt::format("{}: step {} chooses expert {} of layer {} twice; give each token a step of its own, and "
                  "each choice one row",
                  origin, repeated->step, repeated->expert, repeated->layer));
}

// A list's passes show how many tokens each expert got, but not which. They are dealt out in turn.
std::vector<Choice> choices_in_passes(const Workload& recording, const std::string& origin) {
  std::vector<Choice> choices;
  for (std::size_t stage = 0; stage < recording.stages.size(); ++stage) {
    for (std::size_t pass = 0; pass < recording.stages[stage].passes.size(); ++pass) {
      const TokenSpan tokens = tokens_of(recording, stage, pass);
      for (std::int32_t layer = 0; layer < std::ssize(recording.mixture->layers); ++layer) {
        std::int64_t dealt = 0;
        for (const ExpertLoad& load : chosen_experts(recording, layer, tokens)) {
          for (std::int32_t token = 0; token < load.tokens; ++token) {
            const auto step = static_cast<std::int32_t>(tokens.first + dealt++ % tokens.count);
            add_choice(choices, {stage >= recording.repeated_stage, step, layer, load.expert}, origin);
          }
        }
      }
    }
  }
  return choices;
}

RouteTable table_of_recording(std::string_view bytes, const std::string& origin) {
  Workload recording = parse_workload(bytes, origin);
  find_mixture(recording);
  if (recording.mixture && recording.mixture->routes->table() != nullptr) {
    RouteTable table = *recording.mixture->routes->table();
    table.origin = origin;
    return table;
  }
  if (!recording.mixture || has_fused_experts(recording) || has_assumed_routing(recording)) {
    throw InputError(fmt::format(
        "{}: holds no real routing; record a mixture of experts with its weights, on a CPU or GPU", origin));
  }
  RouteTable table = table_of_choices(choices_in_passes(recording, origin), origin);
  if (recording.decoder) table.sequences = recording.decoder->batch;
  return table;
}

RouteTable table_in_any_form(std::string_view bytes, const std::string& origin) {
  std::string text = decode_text(bytes);
  std::string_view first_line;
  for (std::string_view rest = text; !rest.empty() && holds_no_value(first_line);)
    first_line = take_line(rest);
  if (first_line == "[" || first_line.starts_with("[{"))
    throw InputError(fmt::format(
        "{}: is one JSON list; save each of its objects on a line of its own, or give a CSV table", origin));
  const bool is_json = first_line.starts_with('{');
  if (is_json && text.find("\"offsim-") == std::string::npos)
    return table_of_one_text(choices_in_json_lines(text, origin), origin);
  std::string().swap(text);  // the other readers decode it themselves
  return is_json ? table_of_recording(bytes, origin)
                 : table_of_one_text(choices_in_csv(bytes, origin), origin);
}

}  // namespace
}  // namespace route_files

RouteTable parse_routing(std::string_view bytes, const std::string& origin) {
  RouteTable table = route_files::table_in_any_form(bytes, origin);
  if (table.steps == 0)
    throw InputError(
        fmt::format("{}: holds no decoded token; add a row for each choice of an expert", origin));
  return table;
}

std::int32_t top_k_of(const RouteTable& table, std::size_t layer) {
  std::map<std::size_t, std::int64_t> tally;
  for (std::int64_t position = table.prompt; position < table.prompt + table.steps; ++position) {
    const std::span<const std::int32_t> chosen = table.layers[layer].at(position);
    const std::size_t distinct = std::set(chosen.begin(), chosen.end()).size();
    ++tally[std::min(distinct, chosen.size() / static_cast<std::size_t>(table.sequences))];
  }
  const auto commonest = std::ranges::max_element(
      tally, {}, [](const auto& each) { return std::pair(each.second, each.first); });
  return commonest == tally.end() ? 1 : std::max(1, static_cast<std::int32_t>(commonest->first));
}

}  // namespace offsim
