#include "offsim/api/options/options.hpp"
#include "offsim/core/files.hpp"
#include "offsim/workloads/machines/ram_rate.hpp"

namespace offsim {
inline namespace api {

std::vector<Option> with_workload_and_machine_options(std::vector<Option> own) {
  own.insert(
      own.end(),
      {{"--gpu",
        "A preset from `offsim list` (default: a run's or recording's own, else this computer, else "
        "rtx-4090)",
        Arity::Optional, "NAME"},
       {"--machine", "A machine file", Arity::Optional, "FILE", FileUse::Input},
       {"--link", "The pinned copy rate, as 24GB/s or pcie4x8", Arity::Optional, "RATE"},
       {"--host", "desktop or server (default: desktop for GeForce cards, else server)", Arity::Optional,
        "CLASS"},
       {"--memory", "Device memory that CUDA can allocate, as 12GiB (default: what the card offers)",
        Arity::Optional, "SIZE"},
       {"--ram",
        "Installed RAM, or unlimited (default: this computer's, or 64GiB for a desktop preset, 32GiB for a "
        "laptop, 256GiB for a server)",
        Arity::Optional, "SIZE"},
       {"--ram-rate", "The RAM's modules and channels, as ddr5-6000x2, or its sustained rate, as 60GB/s",
        Arity::Optional, "RATE"},
       {"--cpu-cores", "Physical cores that compute on the CPU", Arity::Optional, "N"},
       {"--pinned", "The most host memory that may be page-locked (default: a share of the RAM)",
        Arity::Optional, "SIZE"},
       {"--page-cache", "Where weights on disk are read from: cold, warm or auto", Arity::Optional, "STATE"},
       {"--resident-time", "Scale compute so that the run without offloading takes this long",
        Arity::Optional, "TIME"},
       {"--compute-scale", "Multiply kernel times", Arity::Optional, "FACTOR"}});
  return with_workload_options(std::move(own));
}

MachineRequest read_machine_request(const Arguments& arguments) {
  MachineRequest request{.gpu = arguments.get("--gpu"),
                         .host = read_option(arguments, "--host", parse_host_class),
                         .link = arguments.get("--link"),
                         .memory = read_option(arguments, "--memory", parse_bytes),
                         .ram = read_option(arguments, "--ram", parse_ram),
                         .pinned = read_option(arguments, "--pinned", parse_bytes),
                         .page_cache = read_option(arguments, "--page-cache", parse_page_cache),
                         .resident_time = read_option(arguments, "--resident-time", parse_duration),
                         .compute_scale = read_option(arguments, "--compute-scale", parse_number),
                         .ram_rate = read_option(arguments, "--ram-rate", parse_ram_rate),
                         .cpu_cores = read_count(arguments, "--cpu-cores", 1, kMostCpuCores)};
  refuse_together(arguments, "--gpu", "--machine");
  if (const auto path = arguments.get("--machine")) request.base = parse_machine(read_file(*path), *path);
  return request;
}

}  // namespace api
}  // namespace offsim
