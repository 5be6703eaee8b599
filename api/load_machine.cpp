#include <fmt/format.h>

#include "offsim/api/load.hpp"
#include "offsim/api/runs.hpp"
#include "offsim/sim/simulate.hpp"

namespace offsim {
inline namespace api {
namespace {

Machine base_machine(const MachineRequest& request, const Workload& workload, Context& context) {
  if (request.gpu || request.base) {
    if (workload.run && workload.run->has_measured_kernels)
      context.note("kernels keep the trace's times on any machine; --compute-scale changes them");
    return request.base ? *request.base : preset(*request.gpu);
  }
  if (workload.run) {
    context.note_all(workload.run->notes);
    return workload.run->machine;
  }
  context.note(fmt::format("no --gpu or --machine given; assuming {}", kDefaultGpu));
  return preset(kDefaultGpu);
}

// On a real GPU, a bare 12 is a forgotten unit.
Bytes checked_limit(Bytes bytes, std::string_view option, const Machine& machine) {
  if (bytes > Bytes(0) && (bytes >= kKiB || machine.context == Bytes(0))) return bytes;
  throw InputError(
      fmt::format("{} is \"{}\"; give a size with its unit, such as 12GiB", option, bytes.count()));
}

}  // namespace

Machine load(const MachineRequest& request, const Workload& workload, Context& context) {
  const Watching watching(context.watch);
  if (request.resident_time && request.compute_scale)
    throw InputError("--resident-time and --compute-scale contradict each other; give one");
  Machine machine = base_machine(request, workload, context);
  if (request.host) {
    if (request.gpu && machine.name == "ideal")
      throw InputError("--host contradicts --gpu ideal, whose host costs nothing; give one");
    set_host(machine, *request.host);
  }
  if (request.link) set_link(machine, *request.link);
  if (request.memory) machine.device_memory = checked_limit(*request.memory, "--memory", machine);
  if (request.ram) machine.ram = checked_limit(*request.ram, "--ram", machine);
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
