#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <span>
#include <unordered_map>

#include "offsim/core/csv.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/total_rows.hpp"

namespace offsim {
namespace {

constexpr std::string_view kDigits = "0123456789";

// A cell such as 1,234 or 1.234 has a mark that may be for decimals or for thousands. Gives its position.
std::optional<std::size_t> doubtful_mark(std::string_view cell) {
  const std::size_t at = cell.find_first_of(".,");
  const bool is_doubtful = at >= 1 && at <= 3 && at == cell.find_last_of(".,") && cell[0] != '0' &&
                           cell.find_first_not_of(kDigits) == at &&
                           std::min(cell.find_first_not_of(kDigits, at + 1), cell.size()) == at + 4 &&
                           !lowercase(cell.substr(at + 4)).starts_with('e');
  return is_doubtful ? std::optional(at) : std::nullopt;
}

// The mark for decimals, if the numbers that leave no doubt agree on one.
std::optional<char> decimal_mark(const std::vector<CsvRow>& rows) {
  std::optional<char> agreed;
  for (const CsvRow& row : rows) {
    for (const std::string& cell : std::span(row.cells).subspan(1)) {
      const std::size_t last = cell.find_last_of(".,");
      if (last == std::string::npos || doubtful_mark(cell)) continue;
      const bool groups_thousands = cell.find(cell[last]) != last;
      const char mark = (cell[last] == ',') != groups_thousands ? ',' : '.';
      if (agreed.value_or(mark) != mark) return std::nullopt;
      agreed = mark;
    }
  }
  return agreed;
}

// Reads a doubtful mark as the rest of the table does.
std::string settled(std::string cell, std::optional<char> decimals, bool is_size, std::string_view what) {
  const auto at = doubtful_mark(cell);
  if (!at || !decimals) return cell;
  if (cell[*at] == *decimals) return cell.replace(*at, 1, ".");
  if (is_size && cell.size() == *at + 4) return cell.erase(*at, 1);  // bytes are whole
  throw InputError(
      fmt::format("{} is {}, where '{}' may mark decimals or thousands, since other rows have '{}' for "
                  "decimals; use one mark",
                  what, quote(cell), cell[*at], *decimals));
}

// Where decimals have a comma, spreadsheets separate cells by semicolons or tabs, and 1.250 is 1250.
// Tabs are as common elsewhere, so there it takes a whole number in the same column to raise the doubt.
void refuse_doubtful_points(const CsvTable& table, std::string_view origin) {
  for (const std::size_t column : {1, 2}) {
    const auto is_whole = [&](const CsvRow& row) {
      return row.cells[column] != "0" && row.cells[column].find_first_not_of(kDigits) == std::string::npos;
    };
    if (table.separator != ';' && (table.separator != '\t' || std::ranges::none_of(table.rows, is_whole)))
      continue;
    for (const CsvRow& row : table.rows) {
      const std::string& cell = row.cells[column];
      if (const auto at = doubtful_mark(cell); !at || cell[*at] != '.') continue;
      throw InputError(fmt::format(
          "{}:{}: {} is {}, which is ambiguous: between {} a point may mark decimals or thousands; write it "
          "without the mark, or with fewer or more than three decimals",
          origin, row.line, column == 1 ? "bytes" : "compute_ms", quote(cell),
          table.separator == ';' ? "semicolons" : "tabs"));
    }
  }
}

// A size and a time, as far as their looks go: digits, and at most a unit after them.
bool has_figures(const std::vector<std::string>& cells) {
  return std::ranges::all_of(std::span(cells).subspan(1), [](std::string_view cell) {
    constexpr std::size_t kLongestUnit = std::string_view(" seconds").size();
    const std::size_t first = cell.find_first_of(kDigits);
    return first <= 1 && cell.size() - cell.find_last_of(kDigits) <= kLongestUnit + 1;
  });
}

bool ends_in_unit(std::string_view cell) {
  return !cell.empty() && cell.back() != '.' && kDigits.find(cell.back()) == std::string_view::npos;
}

Bytes parse_size(const std::string& cell, std::string_view what) {
  const Bytes bytes = parse_bytes(cell, what);
  const bool may_be_thousands = cell.ends_with(".000") && bytes > Bytes(0) && bytes < Bytes(1000);
  const bool is_scientific = cell.find_first_of("eE") != std::string::npos;
  if (!ends_in_unit(cell) && !is_scientific &&
      (parse_number(cell, what) != bytes.real() || may_be_thousands)) {
    throw InputError(
        fmt::format("{} is {}; write a whole number of bytes, or add a unit", what, quote(cell)));
  }
  return bytes;
}

Nanoseconds parse_milliseconds(const std::string& cell, std::string_view what) {
  if (ends_in_unit(cell)) return parse_duration(cell, what);
  const double milliseconds = parse_number(cell, what);
  if (milliseconds > 9e12)
    throw InputError(fmt::format("{} is {}; that does not fit 64 bits", what, quote(cell)));
  return Nanoseconds::rounded(milliseconds * 1e6);
}

bool is_index(std::string_view name) { return name.find_first_not_of(kDigits) == std::string_view::npos; }

// Grows a module tree from dotted names, and a pass that enters and leaves the modules above each row.
class TableBuilder {
 public:
  explicit TableBuilder(std::string_view origin) {
    workload_.name = std::filesystem::path(origin).stem().string();
    workload_.description = "layer table";
    root_ = workload_.modules.add({.class_name = "LayerTable"});
    open_path({root_});
  }

  void add_row(const std::string& name, Bytes bytes, Nanoseconds time, const std::string& place) {
    std::vector<ModuleId> path = modules_along(name, place);
    const ModuleId layer = path.back();
    Module& module = workload_.modules[layer];
    if (!module.children.empty()) throw nested_layer(place, name);
    const auto [size, is_new] = sizes_.try_emplace(layer, bytes);
    if (size->second != bytes) {
      throw InputError(
          fmt::format("{}: {} has {} bytes here and {} above; a repeated name is the same module", place,
                      quote(name), bytes.count(), size->second.count()));
    }
    if (is_new && bytes > Bytes(0)) {
      module.kind = ModuleKind::Linear;
      module.tensors = {workload_.tensors.add(
          {.name = name + ".weight", .dtype = "uint8", .elements = bytes.count(), .bytes = bytes})};
    }
    const KernelId kernel = workload_.kernels.add(
        {.op = name, .kind = KernelKind::Matmul, .dtype = "uint8", .bytes = bytes, .measured = time});
    open_path(path);
    pass_.steps.emplace_back(step::Run{kernel, module.tensors});
    path.pop_back();
    open_path(path);
  }

  Workload finish() && {
    open_path({});
    for (Module& module : workload_.modules) order_if_list(module);
    // A list is never called itself.
    std::erase_if(pass_.steps, [&](const Step& step) {
      const Overloaded is_list{[&](const step::Enter& enter) { return is_block_list(enter.module); },
                               [&](const step::Exit& exit) { return is_block_list(exit.module); },
                               [](const auto&) { return false; }};
      return std::visit(is_list, step);
    });
    const ComponentId component =
        workload_.components.add({"model", root_, workload_.modules.ids(), workload_.tensors.ids()});
    workload_.stages = {{"model", component, {workload_.passes.add(std::move(pass_))}}};
    return std::move(workload_);
  }

 private:
  static InputError nested_layer(std::string_view place, std::string_view name) {
    return InputError(fmt::format("{}: {} is a row and also holds other rows; each row must be a leaf", place,
                                  quote(name)));
  }

  [[nodiscard]] bool is_block_list(ModuleId id) const {
    return workload_.modules[id].kind == ModuleKind::List;
  }

  std::vector<ModuleId> modules_along(const std::string& name, const std::string& place) {
    const std::vector<std::string> atoms = split(name, '.');
    if (std::ranges::any_of(atoms, &std::string::empty) || atoms.size() > kMaxModuleDepth) {
      throw InputError(fmt::format("{}: name is {}; write a name such as blocks.3, at most {} levels deep",
                                   place, quote(name), kMaxModuleDepth));
    }
    std::vector<ModuleId> path{root_};
    std::string prefix;
    for (const std::string& atom : atoms) {
      if (sizes_.contains(path.back())) throw nested_layer(place, prefix);
      prefix += (prefix.empty() ? "" : ".") + atom;
      const auto [entry, is_new] = by_name_.try_emplace(prefix);
      if (is_new) {
        entry->second = workload_.modules.add({.name = prefix, .class_name = "Layer"});
        workload_.modules[path.back()].children.push_back(entry->second);
      }
      path.push_back(entry->second);
    }
    if (workload_.modules.size() > kMaxModulesOrTensors) {
      throw InputError(fmt::format("{}: passes the limit of {} modules", place, kMaxModulesOrTensors));
    }
    return path;
  }

  void open_path(const std::vector<ModuleId>& path) {
    const std::size_t shared = std::ranges::mismatch(open_, path).in1 - open_.begin();
    for (; open_.size() > shared; open_.pop_back()) pass_.steps.emplace_back(step::Exit{open_.back()});
    while (open_.size() < path.size())
      pass_.steps.emplace_back(step::Enter{open_.emplace_back(path[open_.size()])});
  }

  // A module whose children are all numbered is a list, in which they stand by number, not by first call.
  void order_if_list(Module& module) const {
    const auto number = [&](ModuleId id) {
      const std::string_view name = workload_.modules[id].name;
      const std::string_view last = name.substr(name.rfind('.') + 1);
      return std::pair(last.size(), last);
    };
    const auto numbered = [&](ModuleId id) { return is_index(number(id).second); };
    if (module.name.empty() || module.children.empty() || !std::ranges::all_of(module.children, numbered))
      return;
    module.kind = ModuleKind::List;
    module.class_name = "ModuleList";
    std::ranges::sort(module.children, {}, number);
  }

  Workload workload_;
  ModuleId root_;
  Pass pass_;
  std::vector<ModuleId> open_;
  std::unordered_map<std::string, ModuleId> by_name_;
  std::map<ModuleId, Bytes> sizes_;  // of the modules that are rows
};

}  // namespace

Workload parse_layer_table(std::string_view csv, std::string_view origin) {
  const CsvTable table = read_csv(csv, {"name", "bytes", "compute_ms"}, has_figures, origin);
  if (table.rows.empty())
    throw InputError(fmt::format("{}: no layers below the header; add a row for each", origin));
  const auto place = [&](std::size_t index) { return fmt::format("{}:{}", origin, table.rows[index].line); };
  const std::optional<char> decimals = decimal_mark(table.rows);
  if (!decimals) refuse_doubtful_points(table, origin);
  std::vector<LayerRow> layers;
  for (const CsvRow& row : table.rows) {
    const std::string size = place(layers.size()) + ": bytes";
    const std::string time = place(layers.size()) + ": compute_ms";
    const Bytes bytes = parse_size(settled(row.cells[1], decimals, true, size), size);
    layers.push_back(
        {row.cells[0], bytes, parse_milliseconds(settled(row.cells[2], decimals, false, time), time)});
  }
  if (const auto total = find_total_row(layers)) {
    throw InputError(
        fmt::format("{}: the row {} is a total, and would count layers twice; remove it, or if it is a "
                    "layer, give it a numbered name such as head.0",
                    place(*total), quote(layers[*total].name)));
  }
  TableBuilder builder(origin);
  for (std::size_t index = 0; index < layers.size(); ++index)
    builder.add_row(layers[index].name, layers[index].bytes, layers[index].time, place(index));
  return std::move(builder).finish();
}

}  // namespace offsim
