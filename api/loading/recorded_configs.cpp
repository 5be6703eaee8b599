#include "offsim/api/loading/recorded_configs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "offsim/api/load.hpp"
#include "offsim/api/python_process.hpp"
#include "offsim/core/encoding.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {
inline namespace api {
namespace {

constexpr std::string_view kHubPrefix = "hf:";
constexpr std::uintmax_t kLargestConfigBytes = 16 << 20;  // a classifier's config lists its labels
constexpr char kPythonAdvice[] =
    "run `pip install torch diffusers transformers` and install offsim there, or set OFFSIM_PYTHON to a "
    "Python that has them";

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

Workload record_with_python(const std::string& source, const ShapeSettings& shape) {
  std::vector<std::string> arguments{source};
  for (const auto& [name, value] : shape) arguments.push_back(fmt::format("{}={}", name, value));
  return parse_recording(
      ask_python("offsim.catalog.request", arguments, "recording " + source, kPythonAdvice), source);
}

bool is_config_file(const std::filesystem::path& path) {
  std::error_code ignored;
  if (path.extension() != ".json" || !std::filesystem::is_regular_file(path, ignored) ||
      std::filesystem::file_size(path, ignored) > kLargestConfigBytes) {
    return false;
  }
  // Not parsed, since Python writes numbers such as Infinity, which JSON lacks.
  const std::string text = decode_text(read_file(path));
  const auto has = [&](const char* part) { return text.find(part) != std::string::npos; };
  return !has("\"offsim-") && !has("\"traceEvents\"") &&
         (has("\"_class_name\"") || has("\"model_type\"") || has("\"architectures\""));
}

bool is_config_source(const std::string& name) {
  if (name.starts_with(kHubPrefix)) return true;
  const std::filesystem::path path = name;
  return is_present(path / "model_index.json") || is_present(path / "config.json") || is_config_file(path);
}

// Whether `whole`, which is followed by /NAME, is a workload with components.
bool has_components(const std::string& whole) {
  if (whole.starts_with(kHubPrefix)) return whole.find('/') != std::string::npos;
  return find_in_catalog(whole) != nullptr || is_present(std::filesystem::path(whole) / "model_index.json") ||
         is_config_file(whole);
}

Workload catalog_workload(const CatalogEntry& entry, const ShapeSettings& shape) {
  for (const auto& [setting, value] : shape) {
    if (entry.settings.contains(setting)) continue;
    std::vector<std::string> valid;
    for (const auto& [name, usual] : entry.settings) valid.push_back(option_of_setting(name));
    throw InputError(fmt::format("{} has no {}; it takes {}", entry.name, option_of_setting(setting),
                                 valid.empty() ? "no shape options" : join(valid, ", ")));
  }
  if (const CatalogEntry* embedded = find_shape(entry, shape)) return load_entry_recording(*embedded);
  ShapeSettings every = shape;  // so that two spellings of one shape share a recording
  every.insert(entry.settings.begin(), entry.settings.end());
  return record_with_python(entry.name, every);
}

std::optional<Workload> whole_in_shape(const std::string& name, const ShapeSettings& shape) {
  if (const CatalogEntry* entry = find_in_catalog(name)) return catalog_workload(*entry, shape);
  if (is_config_source(name)) return record_with_python(name, shape);
  return std::nullopt;
}

}  // namespace

bool may_generate_text(const std::string& name) {
  const std::string whole = name.ends_with("/model") ? name.substr(0, name.rfind('/')) : name;
  if (const CatalogEntry* entry = find_in_catalog(whole)) return entry->settings.contains("prefill_chunk");
  const std::filesystem::path path = name;
  return is_config_source(name) && path.filename() != "model_index.json" &&
         !is_present(path / "model_index.json");
}

std::optional<Workload> workload_in_shape(const std::string& name, const ShapeSettings& shape) {
  const std::size_t slash = name.rfind('/');
  std::error_code ignored;
  if (slash == std::string::npos || slash + 1 == name.size() ||
      std::filesystem::is_regular_file(name, ignored) || !has_components(name.substr(0, slash))) {
    return whole_in_shape(name, shape);
  }
  const std::optional<Workload> whole = whole_in_shape(name.substr(0, slash), shape);
  if (!whole) return std::nullopt;
  Workload part = select_component(*whole, name.substr(slash + 1));
  if (!shape.empty()) part.description += fmt::format(" ({})", whole->description);
  return part;
}

}  // namespace api
}  // namespace offsim
