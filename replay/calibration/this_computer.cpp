#include "offsim/replay/calibration/this_computer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <tuple>

#include "offsim/core/text.hpp"
#include "offsim/replay/calibration/cpu_probe.hpp"
#include "offsim/replay/calibration/device_names.hpp"
#include "offsim/workloads/machines/cards.hpp"

namespace offsim {
namespace {

// The slow end of a card whose clock and power limit are another card's.
constexpr double kUnknownCardSlowShare = 0.6;
constexpr int kMostLanes = 16;

bool says(const std::string& name, std::string_view word) {
  return lowercase(name).find(word) != std::string::npos;
}

int sms_of(const NvmlGpu& gpu, const CardFamily& family) {
  return static_cast<int>(std::lround(2 * gpu.cores / family.fp32_flops_per_clock));
}

// The card of the same generation and kind that is nearest in size.
const Card& nearest_card(const NvmlGpu& gpu) {
  if (const auto related = related_preset(gpu.name); related && find_card(*related) != nullptr)
    return *find_card(*related);
  // A GTX has no tensor cores, whatever its generation.
  const int capability = says(gpu.name, "gtx") ? 1 : gpu.compute_capability;
  const auto distance = [&](const Card& card) {
    const double size = gpu.cores > 0 ? 1.0 * sms_of(gpu, card.family) / card.sms
                                      : gpu.memory.real() / card.nominal_memory.real();
    return std::tuple(capability > 0 ? std::abs(card.family.compute_capability - capability) : 0,
                      says(gpu.name, "geforce") != (card.family.flops_per_clock <= 512),
                      says(gpu.name, "laptop") != (card.form == ComputerForm::Laptop),
                      std::abs(std::log(size)));
  };
  return *std::ranges::min_element(cards(), {}, distance);
}

Card estimated_card(const NvmlGpu& gpu, Card card) {
  int sms = gpu.cores > 0 ? sms_of(gpu, card.family) : card.sms;
  if (gpu.memory_rate > 0) card.memory_rate = gpu.memory_rate;
  if (says(gpu.name, " mig ")) {  // a slice has about the same share of the SMs as of the memory
    const double share = gpu.memory.real() / card.memory.real();
    sms = static_cast<int>(std::lround(card.sms * share));
    card.memory_rate *= share;
  }
  card.name = card.title = gpu.name;
  card.sms = std::max(sms, 1);
  card.least_clock_hz = card.clock_hz * kUnknownCardSlowShare;
  card.best_rate = card.best_fp32_rate = std::nullopt;
  if (says(gpu.name, "laptop")) card.form = ComputerForm::Laptop;
  return card;
}

Card card_of(const NvmlGpu& gpu) {
  const Card* own = find_card(gpu.name, gpu.memory);
  return own != nullptr ? *own : estimated_card(gpu, nearest_card(gpu));
}

// NVML may give the card's lanes for a narrower slot, whose own are those of the bridge above the card.
int slot_lanes(const NvmlGpu& gpu, const std::filesystem::path& root) {
  int lanes = 0;
  if (!gpu.bus_id.empty())
    std::ifstream(root / "sys/bus/pci/devices" / gpu.bus_id / "../max_link_width") >> lanes;
  return lanes;
}

// Empty where the preset's link stands.
std::string link_of(const NvmlGpu& gpu, const Card& card, bool has_preset,
                    const std::filesystem::path& root) {
  if (!card.link.starts_with("pcie") || gpu.link_generation <= 0 || gpu.lanes <= 0) return "";
  int lanes = std::min(gpu.lanes, has_preset && card.link.ends_with("x8") ? 8 : kMostLanes);
  if (const int slot = slot_lanes(gpu, root); slot > 0) lanes = std::min(lanes, slot);
  return fmt::format("pcie{}x{}", std::min(gpu.link_generation, kNewestPcie),
                     std::bit_floor(static_cast<unsigned>(lanes)));
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::optional<std::string>(value) : std::nullopt;
}

}  // namespace

std::optional<NvmlGpu> visible_gpu(std::size_t number) {
  std::string name = std::to_string(number);
  if (const auto listed = environment("CUDA_VISIBLE_DEVICES")) {
    const std::vector<std::string> visible = split(*listed, ',');
    if (number >= visible.size() || visible[number].empty()) return std::nullopt;
    name = visible[number];
  }
  if (name.starts_with("MIG-")) return nvml_slice(name);

  std::vector<NvmlGpu> gpus = nvml_gpus();
  if (name.starts_with("GPU-")) {
    std::erase_if(gpus, [&](const NvmlGpu& gpu) { return !gpu.uuid.starts_with(name); });
    return gpus.size() == 1 ? std::optional(gpus.front()) : std::nullopt;
  }
  std::size_t index = 0;
  if (std::from_chars(name.data(), name.data() + name.size(), index).ec != std::errc() ||
      index >= gpus.size())
    return std::nullopt;
  if (environment("CUDA_DEVICE_ORDER") != "PCI_BUS_ID") {  // by default CUDA puts the fastest first
    std::ranges::stable_sort(gpus, std::greater(), [](const NvmlGpu& gpu) {
      return gpu.memory > Bytes(0) ? machine_of(card_of(gpu)).matmul_rate.value : 0;
    });
  }
  return gpus[index];
}

DetectedMachine machine_around(const NvmlGpu& gpu, const std::filesystem::path& root) {
  const bool has_preset = find_card(gpu.name) != nullptr;
  const Card card = card_of(gpu);
  Machine machine = machine_of(card);
  machine.description = gpu.name;
  machine.is_this_computer = true;
  use_host_cores(machine, root);
  if (gpu.compute_capability > 0) machine.compute_capability = gpu.compute_capability;
  machine.device_memory =
      gpu.reserved > Bytes(0) ? gpu.memory - gpu.reserved : offered_memory(card.family, gpu.memory);
  const std::string link = link_of(gpu, card, has_preset, root);
  if (!link.empty()) set_link(machine, link);
  std::string found =
      fmt::format("{} with {} on {}", printable(gpu.name), format_bytes(*machine.device_memory),
                  link.empty() ? "an assumed " + card.link : link);
  if (!has_preset)
    found += fmt::format(" (it has no preset, so its rates are estimated from {})", nearest_card(gpu).name);
  return {std::move(machine), std::move(found)};
}

}  // namespace offsim
