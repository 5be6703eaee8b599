#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "command_line.hpp"
#include "offsim/api/python_process.hpp"
#include "offsim/core/error.hpp"

namespace {

constexpr char kRunPackage[] = R"(import importlib.util, runpy, sys
if importlib.util.find_spec("offsim"): runpy.run_module("offsim", run_name="__main__")
print("offsim: a policy in Python needs the offsim package in", sys.executable, file=sys.stderr)
sys.exit(3))";

// This program has no interpreter, so it hands the whole command line to the package's.
[[noreturn]] void continue_in_python(const std::vector<std::string>& words) {
  offsim::ChildProcess python = offsim::python_process();
  python.command.insert(python.command.end(), {"-c", kRunPackage});
  python.command.insert(python.command.end(), words.begin(), words.end());
  for (const auto& [name, value] : python.variables) setenv(name.c_str(), value.c_str(), 1);
  std::vector<char*> pointers;
  for (std::string& word : python.command) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  execvp(pointers[0], pointers.data());
  throw offsim::Unavailable(
      fmt::format("a policy in Python needs {}: {}; set OFFSIM_PYTHON to a Python that has offsim",
                  pointers[0], std::strerror(errno)));
}

}  // namespace

int main(int argc, char** argv) {
  // A file that passes `ulimit -f` is then a failed write. A child would inherit SIG_IGN, but not a handler.
  std::signal(SIGXFSZ, [](int) {});
  const std::vector<std::string> words(argv + 1, argv + argc);
  return offsim::cli::run_command_line(
      words, [&](const std::string&) -> offsim::Schedule { continue_in_python(words); });
}
