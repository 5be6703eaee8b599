#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace offsim {

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);  // ASCII letters only
// Keeps empty pieces, and trims each.
std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& pieces, std::string_view separator);
// In double quotes, on one line and cut to a readable length, for error messages.
std::string quote(std::string_view text);
// Text that cannot steer a terminal: a control character is spelt \u001b, as in JSON and Python.
std::string printable(std::string_view text);
std::string printable_lines(std::string_view text);  // keeps line feeds
// One word of a shell command, in quotes if it needs them.
std::string shell_word(std::string_view text);

}  // namespace offsim
