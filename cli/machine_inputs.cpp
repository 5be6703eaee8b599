#include <fmt/format.h>

#include "inputs.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/text.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/workloads/host_class.hpp"
#include "run_inputs.hpp"

namespace offsim::cli {
namespace {

void refuse_both(const Arguments& arguments, const std::string& one, const std::string& other) {
  if (arguments.has(one) && arguments.has(other)) {
    throw InputError(fmt::format("{} and {} contradict each other; give one", one, other));
  }
}

Machine base_machine(const Arguments& arguments, const std::function<Machine()>& own) {
  refuse_both(arguments, "--gpu", "--machine");
  if (const auto path = arguments.get("--machine")) return parse_machine(read_file(*path), *path);
  if (const auto name = arguments.get("--gpu")) return preset(*name);
  if (own) return own();
  if (std::optional<Machine> of_run = machine_of_run(arguments)) return std::move(*of_run);
  print_note(fmt::format("no --gpu or --machine given; assuming {}", kDefaultGpu));
  return preset(kDefaultGpu);
}

std::optional<Bytes> memory_limit(const Arguments& arguments, const std::string& name,
                                  const Machine& machine) {
  const auto text = arguments.get(name);
  if (!text) return std::nullopt;
  const Bytes bytes = parse_bytes(*text, name);
  // On a real GPU, a bare 12 is a forgotten unit.
  if (bytes == Bytes(0) || (bytes < kKiB && machine.context > Bytes(0))) {
    throw InputError(fmt::format("{} is {}; give a size with its unit, such as 12GiB", name, quote(*text)));
  }
  return bytes;
}

}  // namespace

std::vector<Option> with_workload_and_machine_options(std::vector<Option> own) {
  own.insert(
      own.end(),
      {{"--gpu", "A preset from `offsim list` (default: a trace's own machine, else rtx-4090)",
        Arity::Optional, "NAME"},
       {"--machine", "A machine file", Arity::Optional, "FILE", FileUse::Input},
       {"--link", "The pinned copy rate, as 24GB/s or pcie4x8", Arity::Optional, "RATE"},
       {"--host", "desktop or server (default: desktop for rtx cards, else server)", Arity::Optional,
        "CLASS"},
       {"--memory", "Device memory, as 12GiB", Arity::Optional, "SIZE"},
       {"--ram", "Host memory (default: unlimited)", Arity::Optional, "SIZE"},
       {"--pinned", "The most host memory that may be page-locked (default: all)", Arity::Optional, "SIZE"},
       {"--page-cache", "Where weights on disk are read from: cold, warm or auto", Arity::Optional, "STATE"},
       {"--resident-time", "Scale compute so that the run without offloading takes this long",
        Arity::Optional, "TIME"},
       {"--compute-scale", "Multiply kernel times", Arity::Optional, "FACTOR"}});
  return with_workload_options(std::move(own));
}

Machine read_machine(const Arguments& arguments, const Workload& workload,
                     const std::function<Machine()>& own) {
  refuse_both(arguments, "--resident-time", "--compute-scale");
  Machine machine = base_machine(arguments, own);
  if (const auto host = arguments.get("--host")) {
    const HostClass host_class = parse_host_class(*host, "--host");
    if (arguments.has("--gpu") && machine.name == "ideal")
      throw InputError("--host contradicts --gpu ideal, whose host costs nothing; give one");
    set_host(machine, host_class);
  }
  if (const auto link = arguments.get("--link")) set_link(machine, *link);
  if (const auto bytes = memory_limit(arguments, "--memory", machine)) machine.device_memory = bytes;
  if (const auto bytes = memory_limit(arguments, "--ram", machine)) machine.ram = bytes;
  if (const auto text = arguments.get("--pinned")) {
    machine.pinned_limit =
        parse_bytes(*text, "--pinned") == Bytes(0) ? Bytes(0) : memory_limit(arguments, "--pinned", machine);
  }
  if (const auto text = arguments.get("--page-cache"))
    machine.page_cache = parse_page_cache(*text, "--page-cache");
  if (const auto text = arguments.get("--compute-scale")) {
    const double factor = parse_number(*text, "--compute-scale");
    if (factor == 0) throw InputError("--compute-scale is 0; give a factor above zero");
    Figure& scale = machine.compute_scale;
    scale = {scale.value * factor, scale.slow * factor, scale.fast * factor, Basis::Given, "--compute-scale"};
  }
  if (const auto text = arguments.get("--resident-time")) {
    match_resident_time(machine, workload, parse_duration(*text, "--resident-time"));
  }
  return machine;
}

}  // namespace offsim::cli
