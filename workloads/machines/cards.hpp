#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/machines/host_class.hpp"

// The rows of workloads/gpus.json, which explains each field and gives its source.
namespace offsim {

// Cards of one generation whose SMs do the same work in a clock.
struct CardFamily {
  std::string name;
  int compute_capability = 0;
  double flops_per_clock = 0;
  double fp32_flops_per_clock = 0;
  double reach = 0;
  double fp32_reach = 0;
  double attention = 0;
  double slow_attention = 0;
  Bytes reserved;
};

enum class ComputerForm : std::uint8_t { Desktop, Laptop, Server };

struct Card {
  std::string name;
  std::string title;
  CardFamily family;
  ComputerForm form = ComputerForm::Desktop;
  int sms = 0;
  double clock_hz = 0;
  double least_clock_hz = 0;
  Bytes nominal_memory;
  Bytes memory;  // what CUDA offers
  double memory_rate = 0;
  std::string link;
  std::optional<double> best_rate;
  std::optional<double> best_fp32_rate;
};

const std::vector<Card>& cards();

// What CUDA offers on Linux of a card of this size, once the driver has taken its share.
Bytes offered_memory(const CardFamily& family, Bytes nominal);

// The card of a name as people or drivers write it, such as "4060ti" or "NVIDIA H100 80GB HBM3"; else null.
// `memory` chooses between the sizes in which it is sold, where the name does not.
const Card* find_card(std::string_view name, std::optional<Bytes> memory = std::nullopt);

// The presets whose names are most like `name`, the likeliest first.
std::vector<std::string> similar_presets(std::string_view name);

// The card in a typical computer of its form.
Machine machine_of(const Card& card);
Bytes assumed_ram(ComputerForm form);

// set_host, and that class's RAM where the machine's is only assumed.
void move_to_host(Machine& machine, HostClass host);

}  // namespace offsim
