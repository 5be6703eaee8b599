#include "offsim/workloads/machines/host_class.hpp"

#include <fmt/format.h>

#include <string>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/cpu_figures.hpp"
#include "offsim/workloads/machines/pageable_copy.hpp"

namespace offsim {
namespace {

// `./run published --fit` gives the first four, and a test holds them to it. Rates are in GB/s.
struct HostFigures {
  double call_time;    // as a multiple of one server's, a Xeon virtual machine (tests/data/h200)
  double staging;      // the driver's copy between pageable memory and its own pinned buffer
  double first_touch;  // with 4 KiB pages
  double copy;
  double pin;        // assumed, from tests/data and github.com/NVIDIA/cudf/issues/23477
  Bytes system_ram;  // assumed: services, and on a desktop its display and a browser
};

constexpr HostFigures kServerHost{
    .call_time = 0.82, .staging = 8.5, .first_touch = 2.6, .copy = 22, .pin = 2, .system_ram = kGiB * 2};
constexpr HostFigures kOlderServerHost{
    .call_time = 1.5, .staging = 4.7, .first_touch = 2.1, .copy = 15, .pin = 2, .system_ram = kGiB * 2};
constexpr HostFigures kDesktopHost{
    .call_time = 0.55, .staging = 18, .first_touch = 2.2, .copy = 25, .pin = 4, .system_ram = kGiB * 3};

// A server is as old as its card, and those from before Ada have CPUs of 2020 or earlier.
const HostFigures& figures_of(HostClass host, int compute_capability) {
  constexpr int kFirstInNewerServers = 89;
  if (host != HostClass::Server) return kDesktopHost;
  return compute_capability > 0 && compute_capability < kFirstInNewerServers ? kOlderServerHost : kServerHost;
}

// Unmapping pages over faulting them in: 6.5 on an EPYC, 11 on tests/data/h100 and 12 on tests/data/h200.
constexpr double kFreeOverFirstTouch = 10;
constexpr double kHugePageFirstTouch = 25;  // GB/s; 31 on that EPYC, which has 2.6 with 4 KiB pages
constexpr double kMapRate = 50;             // GB/s; 58 to 67 on that EPYC

// The resident set is 1.44 GiB with CUDA started (tests/data/h100), and 1.84 with a pipeline (diffusers pull
// 11682).
constexpr Bytes kProcessRam = kGiB * 2;
constexpr double kPinnableShare = 0.9;        // assumed for Linux
constexpr Bytes kHeapBlockLimit = kMiB * 32;  // glibc's DEFAULT_MMAP_THRESHOLD_MAX

// How many times longer than typical a slow host takes, and how many times shorter a fast one. These
// were chosen with the published times in view.
struct HostSpread {
  double slower, faster;
};
constexpr HostSpread kCallSpread{1.5, 1.3};
constexpr HostSpread kServerSpread{1.9, 1.55};
constexpr HostSpread kDesktopSpread{1.7, 1.55};
constexpr HostSpread kProbablyDesktopSpread{1.92, 1.55};  // the card may be rented out in a server

HostSpread memory_spread(HostClass host) {
  if (host == HostClass::Server) return kServerSpread;
  return host == HostClass::Desktop ? kDesktopSpread : kProbablyDesktopSpread;
}

// PCIe 5 carries no more. A faster link is coherent, and reads pageable memory without staging it.
constexpr double kFastestPcieBytesPerSecond = 64e9;

Figure staged_over(const Figure& link, Figure staging) {
  for (const auto end : {&Figure::value, &Figure::slow, &Figure::fast}) {
    if (link.*end > 0) staging.*end = pageable_rate(staging.*end, link.*end);
  }
  return staging;
}

void set_call_costs(Machine& machine, const HostFigures& host, HostSpread spread) {
  const auto cost = [&](double on_server_us, std::string_view what) {
    const double seconds = host.call_time * on_server_us * 1e-6;
    return Figure{seconds, seconds * spread.slower, seconds / spread.faster, Basis::Assumed,
                  fmt::format("{}, scaled from one server", what)};
  };
  machine.launch_cost = cost(40, "the host's time for a pass of Flux, over its kernels");
  machine.copy_call_cost = cost(10, "a non-blocking .to()");
  machine.event_cost = cost(5, "record_stream and the event that it adds to a free");
  machine.sync_cost = cost(6, "a blocking .to(), less a non-blocking one");
  machine.wake_cost = cost(120, "the GPU's idle time around a wait of 1 to 5 ms");
  machine.hook_cost = cost(200, "a narrow Flux at leaf level, less the same at block level");
  machine.hook_tensor_cost = cost(15, "a narrow Flux at block level, less the same resident");
  machine.parameter_cost = cost(28, "a narrow Flux under sequential offload");
  machine.quantized_call_cost = cost(100, "a tiny quantised Linear, less a plain one");
  machine.quantized_tensor_cost = cost(45, "a quantised tensor's .to(), less a plain one's");
  machine.device_malloc_cost = cost(100, "cudaMalloc");
  machine.device_free_cost = cost(70, "cudaFree");
}

void set_memory_rates(Machine& machine, const HostFigures& host, HostSpread spread) {
  const auto rate = [&](double gbs, std::string source) {
    return Figure{gbs * 1e9, gbs * 1e9 / spread.slower, gbs * 1e9 * spread.faster, Basis::Assumed,
                  std::move(source)};
  };
  machine.pin_rate = rate(host.pin, "cudaHostAlloc on two servers and in public reports");
  machine.host_copy_rate = rate(host.copy, "pin_memory() into a cached block; fitted to published times");
  machine.first_touch_rate = rate(host.first_touch, "faulting in 4 KiB pages; fitted to published times");
  machine.host_free_rate =
      rate(host.first_touch * kFreeOverFirstTouch, "munmap, as a multiple of faulting pages in");
  machine.map_rate = rate(kMapRate, "faulting in cached pages of a file, on one EPYC");
  const bool is_coherent = machine.pinned_upload_rate.value > kFastestPcieBytesPerSecond &&
                           machine.pageable_upload_rate.value > kFastestPcieBytesPerSecond;
  if (is_coherent) return;
  const Figure staging =
      rate(host.staging, "the driver's staging copy, fitted to published times; then the link");
  machine.pageable_upload_rate = staged_over(machine.pinned_upload_rate, staging);
  machine.pageable_download_rate = staged_over(machine.pinned_download_rate, staging);
}

}  // namespace

HostClass parse_host_class(std::string_view text, std::string_view what) {
  if (lowercase(text) == "desktop") return HostClass::Desktop;
  if (lowercase(text) == "server") return HostClass::Server;
  throw InputError(fmt::format("{} is {}; write desktop or server", what, quote(text)));
}

void set_host(Machine& machine, HostClass host) {
  const HostFigures& figures = figures_of(host, machine.compute_capability);
  set_call_costs(machine, figures, kCallSpread);
  set_memory_rates(machine, figures, memory_spread(host));
  set_cpu_figures(machine, host);
  machine.system_ram = figures.system_ram;
  machine.process_ram = kProcessRam;
  machine.pinnable_share = kPinnableShare;
  machine.heap_block_limit = kHeapBlockLimit;
}

void use_huge_pages(Machine& machine) {
  if (machine.first_touch_rate.basis != Basis::Assumed || machine.first_touch_rate.value == 0) return;
  const double factor = kHugePageFirstTouch * 1e9 / machine.first_touch_rate.value;
  for (Figure* rate : {&machine.first_touch_rate, &machine.host_free_rate})
    *rate = {rate->value * factor, rate->slow * factor, rate->fast * factor, Basis::Assumed,
             "huge pages, on one EPYC"};
}

}  // namespace offsim
