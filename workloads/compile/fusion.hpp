#pragma once

#include <functional>

#include "offsim/workloads/compile/compilation.hpp"

namespace offsim {

// Gives a compiled kernel its id in the workload.
using KernelStore = std::function<KernelId(const Kernel&, const KernelOrigin&)>;

// The pass as Inductor would run it. Inside `regions`, or everywhere in full mode, each run of norms and
// element-wise kernels becomes one kernel, whose intermediate results never reach memory. No run crosses a
// place where an offloader could put a hook, so the result suits every schedule.
Pass fuse_pass(const Workload& workload, const Pass& pass, const std::set<ModuleId>& regions,
               const CompileSettings& settings, const KernelStore& store);

}  // namespace offsim
