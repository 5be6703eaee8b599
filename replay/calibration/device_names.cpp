#include "offsim/replay/calibration/device_names.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "offsim/core/text.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim {
namespace {

// What the names of the presets' own cards hold besides the model. Any other word marks another card.
// A GH200 is named by the RAM of its CPU, and a simulation's run file names its GPU "simulated h100".
constexpr std::array<std::string_view, 10> kWordsOfFullCards{
    "nvidia", "geforce", "tesla", "sxm4", "sxm5", "80gb", "hbm3", "120gb", "480gb", "simulated"};

std::vector<std::string> words_of_name(std::string_view name) {
  std::string text = lowercase(name);
  std::ranges::replace(text, '-', ' ');
  return split(text, ' ');
}

}  // namespace

std::optional<std::string> preset_of_device(std::string_view device) {
  std::vector<std::string> words = words_of_name(device);
  std::erase_if(words, [](const std::string& word) {
    return word.empty() || std::ranges::count(kWordsOfFullCards, word) > 0;
  });
  for (const std::string& name : preset_names()) {
    if (words == words_of_name(name)) return name;
  }
  return std::nullopt;
}

std::optional<std::string> related_preset(std::string_view device) {
  if (std::optional<std::string> own = preset_of_device(device)) return own;
  const std::vector<std::string> words = words_of_name(device);
  for (const std::string& name : preset_names()) {
    if (!std::ranges::search(words, words_of_name(name)).empty()) return name;
  }
  return std::nullopt;
}

}  // namespace offsim
