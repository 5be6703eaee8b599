#include <fmt/format.h>

#include "offsim/core/text.hpp"
#include "offsim/notebooks_export/outline.hpp"
#include "offsim/notebooks_export/result_text.hpp"
#include "offsim/notebooks_export/text_table.hpp"

namespace offsim {
namespace {

std::string format_flops(std::int64_t flops) {
  if (flops == 0) return "-";
  const auto count = static_cast<double>(flops);
  if (count >= 1e12) return fmt::format("{:.4g} TFLOP", count / 1e12);
  return count >= 1e9 ? fmt::format("{:.3g} GFLOP", count / 1e9) : fmt::format("{:.3g} MFLOP", count / 1e6);
}

TextRow totals_row(const std::string& name, const std::string& class_name, const Totals& sum) {
  return {name,
          class_name,
          std::to_string(sum.parameters),
          std::to_string(sum.tensors),
          format_bytes(sum.weight_bytes),
          format_flops(sum.matmul_flops)};
}

// Whether `next` is the following member of the same list, as blocks.4 is to blocks.3.
bool is_successor(const std::string& name, const std::string& next) {
  const std::size_t digits = name.find_last_not_of("0123456789") + 1;
  if (digits == name.size() || name.size() - digits > 9) return false;
  return next == name.substr(0, digits) + std::to_string(std::stoi(name.substr(digits)) + 1);
}

std::string order_text(const Workload& workload, ComponentId component) {
  const std::vector<OutlineEntry> entries = outline(workload, component);
  if (entries.empty()) return "";
  const auto name = [&](std::size_t index) { return workload.modules[entries[index].module].name; };
  const auto continues = [&](std::size_t index) {
    return entries[index + 1].bytes_read == entries[index].bytes_read &&
           entries[index + 1].flops == entries[index].flops && is_successor(name(index), name(index + 1));
  };
  std::vector<TextRow> rows{
      {"first pass of " + workload.components[component].name, "calls", "each reads", "each computes"}};
  for (std::size_t first = 0, last = 0; first < entries.size(); first = ++last) {
    while (last + 1 < entries.size() && continues(last)) ++last;
    rows.push_back(
        {last > first ? name(first) + " to " + name(last).substr(name(last).rfind('.') + 1) : name(first),
         std::to_string(last - first + 1), format_bytes(entries[first].bytes_read),
         format_flops(entries[first].flops)});
  }
  return "\n" + format_table(rows, "lrrr");
}

}  // namespace

std::string workload_text(const Workload& workload) {
  std::string text =
      printable(workload.name + (workload.description.empty() ? "" : ": " + workload.description)) + "\n";
  if (!workload.recorded_on.empty()) {
    std::vector<std::string> versions;
    for (const auto& [library, version] : workload.libraries)
      versions.push_back(fmt::format("{} {}", library, version));
    text += fmt::format("Recorded on {} with {}\n", printable(workload.recorded_on),
                        printable(join(versions, ", ")));
  }
  std::vector<TextRow> rows{{"component", "class", "parameters", "tensors", "weights", "one pass"}};
  for (const ComponentId id : workload.components.ids()) {
    const Component& component = workload.components[id];
    rows.push_back(
        totals_row(component.name, workload.modules[component.root].class_name, totals(workload, id)));
  }
  if (workload.components.size() > 1) rows.push_back(totals_row("all", "", totals(workload)));
  std::vector<std::string> stages;
  for (const Stage& stage : workload.stages)
    stages.push_back(fmt::format("{} x{}", printable(stage.name), stage.passes.size()));
  text += fmt::format("\n{}\nStages: {}\n", format_table(rows, "llrrrr"), join(stages, ", "));
  for (const ComponentId id : workload.components.ids()) text += order_text(workload, id);
  return text;
}

}  // namespace offsim
