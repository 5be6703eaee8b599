// The offsim command with the documented C++ policy, which its twin in Python is held against.
#include "../../docs/examples/one_ahead.cpp"  // NOLINT(bugprone-suspicious-include)
#include "command_line.hpp"

int main(int argc, char** argv) {
  offsim::register_policy(offsim::one_ahead_policy());
  return offsim::cli::run_command_line({argv + 1, argv + argc},
                                       [](const std::string& word) { return offsim::Schedule(word); });
}
