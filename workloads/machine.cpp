#include "offsim/workloads/machine.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/machines/pageable_copy.hpp"

namespace offsim {
namespace {

// A PCIe 4 x16 link moves 23.9 to 26.4 GB/s on eight RTX 4090s (github.com/NVIDIA/nvbandwidth/issues/15).
// Generation 3 follows github.com/router-gao/cuda-demo and FlexGen's cost model. Generation 5 follows an H200
// (network/README.md of github.com/stas00/ml-engineering) and RTX 5090s (docs/machines.md). Generations 1 and
// 2 follow their signal rates.
struct Generation {
  int number;
  double typical, slow, fast;  // GB/s over 16 lanes
};
constexpr Generation kGenerations[] = {
    {1, 3, 2.4, 3.3}, {2, 6, 4.8, 6.6}, {3, 12, 9.7, 13.2}, {4, 24.5, 22, 26.4}, {5, 55, 50, 57.6}};

std::optional<Figure> pcie_rate(const std::string& name) {
  for (const Generation& generation : kGenerations) {
    for (const int lanes : {1, 2, 4, 8, 16}) {
      const std::string base = fmt::format("pcie{}", generation.number);
      if (name != fmt::format("{}x{}", base, lanes) && (lanes != 16 || name != base)) continue;
      const double scale = 1e9 * lanes / 16;
      return Figure{generation.typical * scale, generation.slow * scale, generation.fast * scale,
                    Basis::Published, fmt::format("PCIe {} x{}", generation.number, lanes)};
    }
  }
  return std::nullopt;
}

void cap(Figure& rate, const Figure& limit) {
  rate.value = std::min(rate.value, limit.value);
  rate.slow = std::min(rate.slow, limit.slow);
  rate.fast = std::min(rate.fast, limit.fast);
}

void move_to_link(Figure& pageable, const Figure& old_link, const Figure& link) {
  for (const auto end : {&Figure::value, &Figure::slow, &Figure::fast})
    pageable.*end = pageable_rate_on(link.*end, pageable.*end, old_link.*end);
  pageable.slow = std::min(pageable.slow, pageable.value);
  pageable.fast = std::max(pageable.fast, pageable.value);
}

}  // namespace

const std::vector<NamedFigure>& named_figures() {
  using M = Machine;
  static const std::vector<NamedFigure> all{
      {"matmul_flops_per_s", &M::matmul_rate},
      {"attention_flops_per_s", &M::attention_rate},
      {"convolution_flops_per_s", &M::convolution_rate},
      {"fp32_flops_per_s", &M::fp32_rate},
      {"memory_bytes_per_s", &M::memory_rate},
      {"strided_bytes_per_s", &M::strided_rate},
      {"kernel_latency_s", &M::kernel_latency},
      {"compute_scale", &M::compute_scale},
      {"pinned_upload_bytes_per_s", &M::pinned_upload_rate},
      {"pinned_download_bytes_per_s", &M::pinned_download_rate},
      {"pageable_upload_bytes_per_s", &M::pageable_upload_rate},
      {"pageable_download_bytes_per_s", &M::pageable_download_rate},
      {"copy_latency_s", &M::copy_latency},
      {"launch_s", &M::launch_cost},
      {"copy_call_s", &M::copy_call_cost},
      {"event_s", &M::event_cost},
      {"sync_s", &M::sync_cost},
      {"wake_s", &M::wake_cost},
      {"hook_s", &M::hook_cost},
      {"hook_tensor_s", &M::hook_tensor_cost},
      {"parameter_s", &M::parameter_cost},
      {"quantized_call_s", &M::quantized_call_cost, false},
      {"quantized_tensor_s", &M::quantized_tensor_cost, false},
      {"device_malloc_s", &M::device_malloc_cost},
      {"device_malloc_bytes_per_s", &M::device_malloc_rate},
      {"device_free_s", &M::device_free_cost},
      {"device_free_bytes_per_s", &M::device_free_rate},
      {"pin_bytes_per_s", &M::pin_rate},
      {"host_copy_bytes_per_s", &M::host_copy_rate},
      {"first_touch_bytes_per_s", &M::first_touch_rate},
      {"host_free_bytes_per_s", &M::host_free_rate},
      {"map_bytes_per_s", &M::map_rate, false},
      {"disk_read_bytes_per_s", &M::disk_read_rate},
      {"disk_write_bytes_per_s", &M::disk_write_rate},
      {"ram_bytes_per_s", &M::ram_rate, false},
      {"core_read_bytes_per_s", &M::core_read_rate, false},
      {"core_flops_per_s", &M::core_flop_rate, false},
      {"cpu_kernel_latency_s", &M::cpu_kernel_latency, false},
      {"native_launch_s", &M::native_launch_cost, false},
      {"native_call_s", &M::native_call_cost, false},
      {"ggml_latency_s", &M::ggml_latency, false},
      {"ggml_memory_share", &M::ggml_memory_share, false},
      {"ggml_matmul_share", &M::ggml_matmul_share, false},
  };
  return all;
}

Figure exact(double value, Basis basis, std::string source) {
  return {value, value, value, basis, std::move(source)};
}

Machine as_native(Machine machine, bool in_pytorch) {
  using M = Machine;
  if (!in_pytorch) {
    machine.context = machine.native_context;
    machine.process_ram = machine.native_process_ram;
  } else if (machine.caching_allocators) {
    machine.context += machine.workspace;
  }
  machine.workspace = {};
  machine.caching_allocators = false;
  machine.launch_cost = machine.native_launch_cost;
  machine.copy_call_cost = machine.event_cost = machine.sync_cost = machine.native_call_cost;
  for (const auto cost : {&M::wake_cost, &M::hook_cost, &M::hook_tensor_cost, &M::parameter_cost,
                          &M::quantized_call_cost, &M::quantized_tensor_cost, &M::device_malloc_cost,
                          &M::device_malloc_rate, &M::device_free_cost, &M::device_free_rate}) {
    machine.*cost = {};
  }
  return machine;
}

Machine at_extreme(Machine machine, Outlook outlook) {
  for (const NamedFigure& named : named_figures()) {
    Figure& figure = machine.*named.member;
    figure.value = outlook == Outlook::Slow ? figure.slow : figure.fast;
  }
  return machine;
}

bool has_range(const Machine& machine) {
  return std::ranges::any_of(named_figures(), [&](const NamedFigure& named) {
    return (machine.*named.member).slow != (machine.*named.member).fast;
  });
}

void set_link(Machine& machine, std::string_view link) {
  std::string name = lowercase(link);
  std::erase_if(name, [](char letter) { return letter == ' ' || letter == '-'; });
  for (const std::string_view filler : {".0", "gen"}) {  // PCIe 4.0 x16, PCIe Gen4 x16
    if (const std::size_t at = name.find(filler); at != std::string::npos) name.erase(at, filler.size());
  }
  std::optional<Figure> rate = pcie_rate(name);
  if (!rate && name.starts_with('p')) {
    throw InputError(fmt::format(
        "--link is {}; write pcie1 to pcie5 with x1 to x16, or a rate such as 24GB/s", quote(link)));
  }
  if (!rate) rate = exact(parse_byte_rate(link, "--link"), Basis::Given, "--link");

  const bool one_rate =
      !has_range(machine) && machine.pageable_upload_rate.value == machine.pinned_upload_rate.value;
  if (one_rate) rate->slow = rate->fast = rate->value;
  const auto set_direction = [&](Figure& pinned, Figure& pageable) {
    const bool is_estimate = pageable.basis == Basis::Assumed || pageable.basis == Basis::Published;
    if (one_rate || pageable.value == 0) {
      pageable = *rate;
    } else if (is_estimate && pageable.slow > 0 && pinned.slow > 0) {
      move_to_link(pageable, pinned, *rate);
    }
    cap(pageable, *rate);
    pinned = *rate;
  };
  set_direction(machine.pinned_upload_rate, machine.pageable_upload_rate);
  set_direction(machine.pinned_download_rate, machine.pageable_download_rate);
}

std::string_view name_of(PageCache cache) {
  return cache == PageCache::Cold ? "cold" : cache == PageCache::Warm ? "warm" : "auto";
}

PageCache parse_page_cache(std::string_view text, std::string_view what) {
  for (const PageCache cache : {PageCache::Auto, PageCache::Cold, PageCache::Warm}) {
    if (lowercase(text) == name_of(cache)) return cache;
  }
  throw InputError(fmt::format("{} is {}; write cold, warm or auto", what, quote(text)));
}

Bytes parse_ram(std::string_view text, std::string_view what) {
  return lowercase(trim(text)) == "unlimited" ? kUnlimitedRam : parse_bytes(text, what);
}

std::string describe_basis(const Machine& machine) {
  if (machine.name == "ideal") return "Simulated on the ideal machine, which has no overhead of any kind.";
  std::string subject = machine.is_this_computer ? "this computer's " + machine.description : machine.name;
  if (machine.ram && (machine.ram_is_assumed || machine.is_this_computer)) {
    subject += fmt::format(", {} {:.4g} GiB of RAM", machine.ram_is_assumed ? "with an assumed" : "with",
                           machine.ram->real() / kGiB.real());
  }
  if (machine.pinned_upload_rate.basis == Basis::Measured) {
    return fmt::format("Simulated from figures measured on {}{}.", subject,
                       has_range(machine) ? "; the range spans their spread and what is assumed" : "");
  }
  if (!has_range(machine)) return fmt::format("Simulated from the figures given for {}.", subject);
  return fmt::format(
      "Estimated from typical figures for {}. The range spans slow and fast hosts; `calibrate` narrows it.",
      subject);
}

}  // namespace offsim
