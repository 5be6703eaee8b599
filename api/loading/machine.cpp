#include <fmt/format.h>

#include <algorithm>

#include "offsim/api/load.hpp"
#include "offsim/api/runs.hpp"
#include "offsim/core/text.hpp"
#include "offsim/replay/calibration/device_names.hpp"
#include "offsim/replay/calibration/this_computer.hpp"
#include "offsim/replay/host_limits.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/machines/cards.hpp"
#include "offsim/workloads/machines/ram_rate.hpp"

namespace offsim {
inline namespace api {
namespace {

bool is_trace(const Workload& workload) { return workload.run && workload.run->has_measured_kernels; }

// Empty if no GPU is named.
std::string recording_gpu(const Workload& workload) {
  if (is_trace(workload)) return workload.run->machine.name;
  return workload.recorded_on == "meta" || workload.recorded_on == "cpu" ? "" : workload.recorded_on;
}

Machine machine_of_recording(const std::string& device, Context& context) {
  if (const auto own = preset_of_device(device)) {
    context.note(fmt::format("no --gpu or --machine given; using {}, on which this was recorded", *own));
    return preset(*own);
  }
  Machine machine = preset(related_preset(device).value_or(kDefaultGpu));
  context.note(fmt::format(
      "no --gpu or --machine given; the recording's GPU {} has no preset, so its memory and link are assumed "
      "as on {}; --memory and --link set them",
      quote(device), machine.name));
  machine.name = machine.gpu = device;
  return machine;
}

// A preset, or one of this computer's GPUs as PyTorch names it.
Machine named_machine(const std::string& name) {
  constexpr std::string_view kOwn = "cuda:";
  if (!name.starts_with(kOwn)) return preset(name);
  constexpr std::int64_t kLastDevice = 127;  // PyTorch numbers them with a signed byte
  const auto number = parse_count(name.substr(kOwn.size()), "the number in --gpu cuda:N", 0, kLastDevice);
  const std::optional<NvmlGpu> gpu = visible_gpu(number);
  if (!gpu || gpu->memory == Bytes(0))
    throw Unavailable(fmt::format("NVIDIA's driver shows no {} on this computer; give a preset", name));
  return machine_around(*gpu).machine;
}

Machine base_machine(const MachineRequest& request, const Workload& workload, Context& context) {
  if (request.gpu || request.base) return request.base ? *request.base : named_machine(*request.gpu);
  if (workload.run) {
    context.note_all(workload.run->notes);
    return workload.run->machine;
  }
  const std::string recorded_on = recording_gpu(workload);
  const std::optional<NvmlGpu> gpu = visible_gpu(0);
  if (gpu && gpu->memory > Bytes(0) && (recorded_on.empty() || recorded_on == gpu->name)) {
    DetectedMachine detected = machine_around(*gpu);
    context.note("no --gpu or --machine given; using this computer's " + detected.found);
    return std::move(detected.machine);
  }
  if (!recorded_on.empty()) return machine_of_recording(recorded_on, context);
  context.note(fmt::format("no --gpu or --machine given; assuming {}", kDefaultGpu));
  return preset(kDefaultGpu);
}

// Makes the machine rescale kernel times that were measured on another GPU.
void set_timed_on(Machine& machine, const Workload& workload, Context& context) {
  machine.timed_on.reset();
  const std::string device = recording_gpu(workload);
  const auto is_timed = [](const Kernel& kernel) { return kernel.measured.has_value(); };
  if (device.empty() || std::ranges::none_of(workload.kernels, is_timed)) return;
  const Card* card = find_card(device);
  const bool is_same_card =
      device == machine.name || device == machine.gpu ||
      (card != nullptr && find_card(device, machine.device_memory)->name == machine.gpu);
  if (is_same_card) return;
  if (machine.gpu.empty()) {
    context.note(fmt::format("{} stands for no particular GPU, so kernels keep their measured times",
                             printable(machine.name)));
  } else if (card != nullptr) {
    machine.timed_on = std::make_shared<Machine>(machine_of(*card));
    context.note(
        fmt::format("kernel times measured on {} are rescaled to {}", card->name, printable(machine.gpu)));
  } else if (is_trace(workload)) {
    context.note(
        "the trace's GPU has no preset to rescale from, so kernels keep its times; --compute-scale changes "
        "them");
  } else {
    machine.timed_on = std::make_shared<Machine>();
    context.note(
        fmt::format("the recording's GPU {} has no preset to rescale from, so kernel times are estimated",
                    quote(device)));
  }
}

void note_emulated_bf16(const Machine& machine, const Workload& workload, Context& context) {
  const auto is_bf16 = [](const Kernel& kernel) { return kernel.dtype == "bfloat16" && kernel.flops > 0; };
  if (!has_bf16(machine) && std::ranges::any_of(workload.kernels, is_bf16)) {
    context.note(
        fmt::format("{} emulates bf16, which is slow and needs more memory; if you load the model in "
                    "float16, give --dtype fp16",
                    printable(machine.name)));
  }
}

// On a real GPU, a bare 12 is a forgotten unit.
Bytes checked_limit(Bytes bytes, std::string_view option, const Machine& machine) {
  if (bytes > Bytes(0) && (bytes >= kKiB || machine.context == Bytes(0))) return bytes;
  throw InputError(
      fmt::format("{} is \"{}\"; give a size with its unit, such as 12GiB", option, bytes.count()));
}

void set_ram(Machine& machine, const MachineRequest& request) {
  if (machine.is_this_computer && !request.base) {
    std::optional<HostRam> own = host_ram();
    if (own && request.ram) own->is_container_limit = false;  // --ram is installed RAM
    if (own) use_host_ram(machine, *own);
  }
  if (!request.ram) return;
  machine.ram_is_assumed = false;
  machine.ram.reset();
  if (*request.ram != kUnlimitedRam) machine.ram = checked_limit(*request.ram, "--ram", machine);
}

void note_decimal_ram(const MachineRequest& request, Context& context) {
  constexpr std::int64_t kGB = 1'000'000'000;
  if (!request.ram || *request.ram == kUnlimitedRam || request.ram->count() % kGB != 0) return;
  context.note(fmt::format("--ram {0}GB is only {1}; for RAM that is sold as {0} GB, write {0}GiB",
                           request.ram->count() / kGB, format_bytes(*request.ram)));
}

void set_cpu(Machine& machine, const MachineRequest& request) {
  if (request.cpu_cores) {
    machine.cpu_cores = static_cast<int>(*request.cpu_cores);
    machine.cores_are_assumed = false;
  }
  if (request.ram_rate) set_ram_rate(machine, *request.ram_rate);
}

}  // namespace

Machine load(const MachineRequest& request, const Workload& workload, Context& context) {
  const Watching watching(context.watch);
  if (request.resident_time && request.compute_scale)
    throw InputError("--resident-time and --compute-scale contradict each other; give one");
  Machine machine = base_machine(request, workload, context);
  set_timed_on(machine, workload, context);
  note_emulated_bf16(machine, workload, context);
  if (request.host) {
    if (request.gpu && machine.name == "ideal")
      throw InputError("--host contradicts --gpu ideal, whose host costs nothing; give one");
    move_to_host(machine, *request.host);
  }
  if (request.link) set_link(machine, *request.link);
  if (request.memory) machine.device_memory = checked_limit(*request.memory, "--memory", machine);
  set_ram(machine, request);
  if (machine.name != "ideal") note_decimal_ram(request, context);
  set_cpu(machine, request);
  if (request.pinned)
    machine.pinned_limit =
        *request.pinned == Bytes(0) ? Bytes(0) : checked_limit(*request.pinned, "--pinned", machine);
  if (request.page_cache) machine.page_cache = *request.page_cache;
  if (const auto factor = request.compute_scale) {
    if (!(*factor > 0)) throw InputError("--compute-scale is 0; give a factor above zero");
    Figure& scale = machine.compute_scale;
    scale = {scale.value * *factor, scale.slow * *factor, scale.fast * *factor, Basis::Given,
             "--compute-scale"};
  }
  if (request.resident_time) match_resident_time(machine, workload, *request.resident_time);
  return machine;
}

}  // namespace api
}  // namespace offsim
