#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/cpu_figures.hpp"
#include "offsim/workloads/machines/cards.hpp"
#include "offsim/workloads/machines/host_class.hpp"

// From a card's row to a machine. docs/machines.md explains the rules.
namespace offsim {
namespace {

constexpr Basis kPublished = Basis::Published;
constexpr Basis kAssumed = Basis::Assumed;
constexpr double kMicro = 1e-6;
constexpr double kGiga = 1e9;

// A laptop shares its power and cooling with the CPU, and does not pass its highest boost clock for long.
constexpr double kLaptopReach = 1;
// Kernels without wide loads are bound by their instructions, unless the memory is slower still. Flux's reach
// this on an H100 and an H200 alike, though the second's memory is 43% faster (tests/data).
constexpr double kStridedBytesPerSmClock = 6.25;
constexpr double kStridedShareOfMemory = 0.8;
// On the 132 SMs of an H200, a group norm of 32 rows reaches a twelfth of the strided rate.
constexpr int kNormRowsPerSm = 3;
// Slots, risers and busy hosts leave a link short of its generation's usual rate.
constexpr double kSlowLinkShare = 0.8;

// `typical`, `slow` and `fast` are in units of `unit`.
Figure figure(double unit, double typical, double slow, double fast, Basis basis, std::string source) {
  return {typical * unit, slow * unit, fast * unit, basis, std::move(source)};
}

void set_kernel_figures(Machine& machine, const Card& card) {
  const CardFamily& family = card.family;
  const double clocks = card.sms * card.clock_hz;
  const double reach =
      card.form == ComputerForm::Laptop ? std::min(kLaptopReach, family.reach) : family.reach;
  const double best = card.best_rate.value_or(clocks * family.flops_per_clock * reach);
  const double best_fp32 = card.best_fp32_rate.value_or(clocks * family.fp32_flops_per_clock *
                                                        family.fp32_reach * reach / family.reach);
  const std::string of_best = "a share of the best product rate in workloads/gpus.json";
  const std::string of_datasheet = "a share of the datasheet's rate";
  machine.matmul_rate = figure(best, 0.93, 0.78, 1.02, kAssumed, of_best);
  machine.attention_rate = figure(best * family.attention, 1, family.slow_attention, 1.1, kAssumed, of_best);
  machine.convolution_rate = figure(best, 0.5, 0.35, 0.7, kAssumed, of_best);
  machine.fp32_rate = figure(best_fp32, 0.93, 0.78, 1.02, kAssumed, of_best);
  for (Figure* rate :
       {&machine.matmul_rate, &machine.attention_rate, &machine.convolution_rate, &machine.fp32_rate}) {
    rate->slow = std::min(rate->slow, rate->value * card.least_clock_hz / card.clock_hz);
  }
  // Tensors that fit the L2 cache can beat the memory's own rate.
  machine.memory_rate = figure(card.memory_rate, 0.9, 0.75, 1.05, kAssumed, of_datasheet);
  const double strided = std::min(card.memory_rate * kStridedShareOfMemory, clocks * kStridedBytesPerSmClock);
  machine.strided_rate = figure(strided, 1, 0.75, 1.2, kAssumed, of_datasheet);
  machine.norm_rows = kNormRowsPerSm * card.sms;
  machine.kernel_latency =
      figure(kMicro, 3, 5, 2, kAssumed, "the gap between queued kernels, and a tiny kernel");
}

void set_link_figures(Machine& machine, const Card& card) {
  machine.copy_latency = figure(kMicro, 2, 7, 0.8, kPublished, "uploads of 4 KiB in public traces");
  if (card.link == "nvlink-c2c") {
    const std::string report = "dnhkng.github.io/posts/gh200-benchmarking; slow is the other socket's memory";
    machine.pinned_upload_rate = figure(kGiga, 378, 133, 380, kPublished, report);
    machine.pinned_download_rate = figure(kGiga, 297, 133, 298, kPublished, report);
    machine.pageable_upload_rate = machine.pageable_download_rate =
        figure(kGiga, 100, 25, 130, kPublished, "github.com/vortex-data/vortex/pull/7815");
    return;
  }
  set_link(machine, card.link);
  // A laptop may wire only 8 of a chip's 16 lanes.
  const bool may_be_halved = card.form == ComputerForm::Laptop && card.link.ends_with("x16");
  for (Figure* rate : {&machine.pinned_upload_rate, &machine.pinned_download_rate})
    rate->slow = rate->value * (may_be_halved ? 0.5 : kSlowLinkShare);
}

void set_host_figures(Machine& machine, const Card& card) {
  // GeForce cards are also rented out in servers.
  set_host(machine, card.form == ComputerForm::Server ? HostClass::Server : HostClass::ProbablyDesktop);
  machine.ram = assumed_ram(card.form);
  machine.ram_is_assumed = true;
  machine.context = kMiB * 603;
  machine.caching_allocators = true;
  machine.launch_queue = 1021;
  machine.device_free_rate =
      figure(kGiga, 1400, 60, 2000, kAssumed, "cudaFree on one server; Windows is slower");
  machine.disk_read_rate =
      figure(kGiga, 3, 0.5, 14, kPublished, "NVIDIA's GPUDirect Storage tests on one NVMe drive");
  machine.disk_write_rate = figure(kGiga, 1.1, 0.4, 6, kPublished, machine.disk_read_rate.source);
}

// PyTorch's default (aten/src/ATen/cuda/CublasHandlePool.cpp).
Bytes cublas_workspace(int capability) {
  return capability == 90 || capability == 100 ? kMiB * 32 : kKiB * 8320;
}

Machine ideal_machine() {
  Machine machine{.name = "ideal", .description = "no latency or overhead, unlimited memory, round rates"};
  const auto round_figure = [](double value) { return exact(value, Basis::Given, "ideal"); };
  machine.matmul_rate = machine.attention_rate = machine.convolution_rate = machine.fp32_rate =
      round_figure(1e14);
  machine.memory_rate = machine.strided_rate = round_figure(1e12);
  machine.ggml_memory_share = machine.ggml_matmul_share = round_figure(1);
  machine.ram_rate = round_figure(1e11);
  machine.core_read_rate = round_figure(1e10);
  machine.core_flop_rate = round_figure(1e11);
  set_link(machine, "10GB/s");
  return machine;
}

// There are too many presets to list in one line.
InputError unknown_gpu(std::string_view name) {
  const std::vector<std::string> similar = similar_presets(name);
  std::string hint = similar.empty() ? "; a name is like rtx-4090 or h100."
                                     : fmt::format("; did you mean {}?", similar.front());
  if (similar.size() > 1) hint += fmt::format(" Or {}?", join({similar.begin() + 1, similar.end()}, ", "));
  return InputError(fmt::format(
      "unknown GPU {}{} `offsim list` has all {} presets; for another card, give the nearest with --memory",
      quote(name), hint, preset_names().size()));
}

}  // namespace

Bytes assumed_ram(ComputerForm form) {
  if (form == ComputerForm::Server) return kGiB * 256;
  return kGiB * (form == ComputerForm::Laptop ? 32 : 64);
}

Machine machine_of(const Card& card) {
  Machine machine{.name = card.name,
                  .description = card.title,
                  .gpu = card.name,
                  .compute_capability = card.family.compute_capability,
                  .device_memory = card.memory,
                  .workspace = cublas_workspace(card.family.compute_capability)};
  set_kernel_figures(machine, card);
  set_link_figures(machine, card);
  set_host_figures(machine, card);
  set_ggml_figures(machine, card);
  return machine;
}

void move_to_host(Machine& machine, HostClass host) {
  set_host(machine, host);
  if (!machine.ram_is_assumed) return;
  if (host == HostClass::Server) {
    machine.ram = assumed_ram(ComputerForm::Server);
  } else if (machine.ram == assumed_ram(ComputerForm::Server)) {
    machine.ram = assumed_ram(ComputerForm::Desktop);
  }
}

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Card& card : cards()) names.push_back(card.name);
  names.emplace_back("ideal");
  return names;
}

Machine preset(std::string_view name) {
  if (lowercase(trim(name)) == "ideal") return ideal_machine();
  const Card* card = find_card(name);
  if (card == nullptr) throw unknown_gpu(name);
  return machine_of(*card);
}

}  // namespace offsim
