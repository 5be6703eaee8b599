#include "offsim/workloads/load.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "offsim/core/encoding.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/catalog.hpp"
#include "offsim/workloads/language/gguf_workload.hpp"
#include "offsim/workloads/language/mixture.hpp"

namespace offsim {
namespace {

constexpr std::size_t kTellingHead = 1 << 16;  // bytes, of which the first letter shows JSON

bool is_file(std::string_view name) {
  std::error_code ignored;
  return std::filesystem::exists(name, ignored) && !std::filesystem::is_directory(name, ignored);
}

// Names of models have dots too, as in llama-3.1-70b, so not every ending tells.
bool is_missing_path(std::string_view name) {
  constexpr std::array kEndings{".json", ".gz", ".csv", ".gguf", ".safetensors", ".sqlite", ".nsys-rep"};
  const std::string lower = lowercase(name);
  std::error_code ignored;
  return !std::filesystem::exists(name, ignored) &&
         (name.find_first_of("./~") == 0 ||
          std::ranges::any_of(kEndings, [&](const char* ending) { return lower.ends_with(ending); }));
}

Workload load_file(std::string_view path) {
  if (is_gguf_file(path)) return gguf_workload(read_gguf_header(path));
  const std::string text = read_file(path);
  const std::string extension = lowercase(std::filesystem::path(path).extension().string());
  const bool is_json =
      extension == ".json" ||
      (extension != ".csv" && trim(decode_text(text.substr(0, kTellingHead))).starts_with('{'));
  return is_json ? parse_workload(text, path) : parse_layer_table(text, path);
}

std::optional<Workload> load_whole(std::string_view name) {
  if (const CatalogEntry* entry = find_in_catalog(name)) return load_entry(*entry);
  if (is_file(name)) return load_file(name);
  return std::nullopt;
}

}  // namespace

std::vector<std::string> catalog_names() {
  std::vector<std::string> names;
  for (const CatalogEntry& entry : catalog_entries()) names.emplace_back(entry.name);
  return names;
}

Workload load_workload(std::string_view name_or_path) {
  const auto with_mixture = [](Workload workload) {
    find_mixture(workload);
    return workload;
  };
  if (auto whole = load_whole(name_or_path)) return with_mixture(std::move(*whole));
  if (const auto slash = name_or_path.rfind('/'); slash != std::string_view::npos) {
    if (const auto whole = load_whole(name_or_path.substr(0, slash))) {
      return with_mixture(select_component(*whole, name_or_path.substr(slash + 1)));
    }
  }
  if (is_missing_path(name_or_path)) throw InputError(printable(name_or_path) + ": no such file or folder");
  const bool may_be_on_hub = std::ranges::count(name_or_path, '/') == 1 && !name_or_path.starts_with('/');
  throw InputError(
      fmt::format("no such file, and an {}{}", unknown_name("workload", name_or_path, catalog_names()).what(),
                  may_be_on_hub ? ". For a model on the Hugging Face Hub, write hf:OWNER/NAME" : ""));
}

}  // namespace offsim
