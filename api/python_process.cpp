#include "offsim/api/python_process.hpp"

#include <cstdlib>
#include <filesystem>

namespace offsim {
inline namespace api {
namespace {

std::string variable_or_empty(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

// In a checkout this program is build/bin/offsim, and the recipes beside it are the ones to run.
ChildProcess python_process() {
  std::error_code ignored;
  const std::filesystem::path root =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path().parent_path();
  ChildProcess child{.command = {variable_or_empty("OFFSIM_PYTHON")}, .output_to_stderr = true};
  const bool is_checkout = !root.empty() && std::filesystem::exists(root / "python/offsim/catalog", ignored);
  if (child.command.front().empty()) {
    const std::filesystem::path own = root / ".venv/bin/python";
    child.command.front() = is_checkout && std::filesystem::exists(own, ignored) ? own.string() : "python3";
  }
  if (is_checkout) {
    const std::string others = variable_or_empty("PYTHONPATH");
    child.variables["PYTHONPATH"] = (root / "python").string() + (others.empty() ? "" : ":" + others);
  }
  child.variables["PYTHONSAFEPATH"] = "1";  // a model's folder may hold code, which must not be imported
  return child;
}

}  // namespace api
}  // namespace offsim
