#include "offsim/replay/calibration/device_names.hpp"

#include "offsim/workloads/machines/cards.hpp"

namespace offsim {

std::optional<std::string> preset_of_device(std::string_view device) {
  if (device == "ideal" || device == "simulated ideal") return "ideal";
  const Card* card = find_card(device);
  return card != nullptr ? std::optional(card->name) : std::nullopt;
}

// A version's name is its card's, followed by more words.
std::optional<std::string> related_preset(std::string_view device) {
  constexpr std::size_t kLongestDeviceName = 96;  // NVML's limit
  for (device = device.substr(0, kLongestDeviceName);; device = device.substr(0, device.find_last_of(" -"))) {
    if (std::optional<std::string> own = preset_of_device(device)) return own;
    if (device.find_last_of(" -") == std::string_view::npos) return std::nullopt;
  }
}

}  // namespace offsim
