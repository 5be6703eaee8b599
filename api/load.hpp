#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "offsim/api/context.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/workloads/catalog.hpp"
#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/machines/host_class.hpp"

namespace offsim {

// What a run file or a trace says of its machine.
struct RunOrigin {
  Machine machine;
  std::vector<std::string> notes;  // on how it was fitted
  bool has_measured_kernels = true;
};

inline namespace api {

// Each member is the option of that name in `offsim simulate --help`.
struct WorkloadRequest {
  // A catalog name, a file, a folder of configs or hf:OWNER/NAME, each perhaps followed by /COMPONENT.
  std::string source;
  std::shared_ptr<const Workload> value;  // to start from, in place of what `source` names
  ShapeSettings shape;
  std::optional<std::string> weights;
  std::optional<std::string> dtype;
  std::optional<std::string> kv_type;
  std::shared_ptr<const Workload> model;  // with a trace: what gives the weights' sizes
  std::optional<std::int64_t> steps;
  std::optional<std::int64_t> calls;
  std::int64_t least_steps = 1;  // unless `steps` is given
  std::optional<StepCache> cache;
  std::optional<Routing> routing;
  std::uint32_t seed = 0;
  std::optional<CompileSettings> compile;
  bool has_seed = false;  // it was given, so there must be something to draw
};

Workload load(const WorkloadRequest& request, Context& context);

struct MachineRequest {
  // Without either, a run's or recording's own machine, else this computer, else rtx-4090.
  std::optional<std::string> gpu;
  std::optional<Machine> base;  // comes before `gpu`
  std::optional<HostClass> host;
  std::optional<std::string> link;  // "24GB/s" or "pcie4x8"
  std::optional<Bytes> memory;
  std::optional<Bytes> ram;  // installed; kUnlimitedRam for no limit
  std::optional<Bytes> pinned;
  std::optional<PageCache> page_cache;
  std::optional<Nanoseconds> resident_time;
  std::optional<double> compute_scale;
  std::optional<Figure> ram_rate;  // see parse_ram_rate
  std::optional<std::int64_t> cpu_cores;
};

Machine load(const MachineRequest& request, const Workload& workload, Context& context);

// "--vae-tiling" for "vae_tiling".
std::string option_of_setting(std::string setting);

}  // namespace api
}  // namespace offsim
