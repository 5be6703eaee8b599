#include <fmt/format.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/report/assets.hpp"
#include "offsim/notebooks_export/report/report.hpp"

// notebook.txt is the notebook's cells. Each starts with a line `%% TYPE TABLE...`, and is written if the
// report has those tables, and none of those written as `!TABLE`. `%include FILE` inserts a module.
namespace offsim {
namespace {

std::vector<std::string> lines_of_asset(std::string_view name) {
  std::istringstream text{std::string(report_asset(name))};
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

// The notebook defines what the module takes from the package.
std::string without_package_imports(std::string_view module) {
  std::string text;
  for (const std::string& line : lines_of_asset(module)) {
    if (!trim(line).starts_with("from offsim")) text += line + "\n";
  }
  return text;
}

bool has_tables_for_cell(const std::vector<std::string>& needs, const std::vector<std::string>& tables) {
  return std::ranges::all_of(needs, [&](const std::string& need) {
    const bool is_excluded = need.starts_with('!');
    return (std::ranges::count(tables, need.substr(is_excluded ? 1 : 0)) > 0) != is_excluded;
  });
}

Json notebook_cell(const std::string& type, std::string_view source, std::size_t number) {
  Json cell{{"cell_type", type == "markdown" ? "markdown" : "code"},
            {"id", fmt::format("cell-{}", number)},
            {"metadata", Json::object()},
            {"source", trim(source)}};
  if (type != "markdown") cell.update({{"execution_count", nullptr}, {"outputs", Json::array()}});
  if (type == "folded") cell["metadata"]["jupyter"]["source_hidden"] = true;
  return cell;
}

// File names are all that a user's input puts into the notebook, and a JSON string is a Python one too.
Json notebook_cells(const Json& files, const std::vector<std::string>& tables) {
  std::vector<std::pair<std::vector<std::string>, std::string>> drafts;
  for (const std::string& line : lines_of_asset("notebook.txt")) {
    if (line.starts_with("%% ")) {
      drafts.emplace_back(split(line.substr(3), ' '), "");
    } else if (line.starts_with("%include ")) {
      drafts.back().second += without_package_imports(split(line, ' ')[1]);
    } else {
      drafts.back().second += (line == "%files" ? "FILES = " + dump_json(files, 4) : line) + "\n";
    }
  }
  Json cells = Json::array();
  for (const auto& [words, source] : drafts) {
    if (has_tables_for_cell({words.begin() + 1, words.end()}, tables))
      cells.push_back(notebook_cell(words[0], source, cells.size()));
  }
  return cells;
}

}  // namespace

void write_notebook(const std::filesystem::path& path, const Report& report) {
  const std::vector<std::string> tables = tables_of(report);
  Json files = Json::object();
  for (const std::string& table : tables) files[table] = table_path(path, table).filename().string();
  Json notebook{{"cells", notebook_cells(files, tables)}, {"nbformat", 4}, {"nbformat_minor", 5}};
  notebook["metadata"]["kernelspec"] = {
      {"display_name", "Python 3"}, {"language", "python"}, {"name", "python3"}};
  notebook["metadata"]["language_info"]["name"] = "python";
  notebook["metadata"]["offsim"] = {{"format", "offsim-notebook"}, {"version", 1}};
  write_with_tables(path, report, "", [&] { write_file(path, dump_json(notebook, 1) + "\n"); });
}

}  // namespace offsim
