#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/compile/fusion.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/distinct_passes.hpp"
#include "offsim/workloads/kernel_cost.hpp"

namespace offsim {
namespace {

// Assumed: Inductor's generated Python calls each kernel directly, without the model's own code.
constexpr double kCompiledLaunchShare = 1.0 / 3;
// torch._dynamo.config.recompile_limit
constexpr std::size_t kRecompileLimit = 8;

std::set<ComponentId> compiled_components(const Workload& workload, const std::vector<std::string>& names) {
  std::set<ComponentId> chosen;
  if (names.empty()) {
    for (const std::size_t stage : denoising_stages(workload))
      chosen.insert(workload.stages[stage].component);
  }
  std::vector<std::string> known;
  for (const Component& component : workload.components) known.push_back(component.name);
  for (const std::string& name : names) {
    const auto found = std::ranges::find(known, name);
    if (found == known.end()) throw unknown_name("component to compile", name, known);
    chosen.emplace(found - known.begin());
  }
  return chosen;
}

// A recording does not hold diffusers' _repeated_blocks. They are its transformer blocks as a rule; other
// models get the members of their lists whose class repeats.
std::set<ModuleId> repeated_blocks(const Workload& workload, const Component& component) {
  std::map<std::string, std::set<ModuleId>> members_by_class;
  for (const ModuleId id : component.modules) {
    const Module& list = workload.modules[id];
    if (list.kind != ModuleKind::List && list.kind != ModuleKind::Sequential) continue;
    for (const ModuleId member : list.children)
      members_by_class[workload.modules[member].class_name].insert(member);
  }
  std::set<ModuleId> transformer_blocks;
  std::set<ModuleId> repeated;
  for (const auto& [class_name, members] : members_by_class) {
    if (class_name.ends_with("TransformerBlock")) transformer_blocks.insert(members.begin(), members.end());
    if (members.size() > 1) repeated.insert(members.begin(), members.end());
  }
  return transformer_blocks.empty() ? repeated : transformer_blocks;
}

std::set<ModuleId> modules_of_classes(const Workload& workload, const std::set<ComponentId>& components,
                                      const std::vector<std::string>& classes) {
  std::map<std::string, std::vector<ModuleId>> by_class;
  for (const ComponentId component : components) {
    for (const ModuleId id : workload.components[component].modules) {
      by_class[workload.modules[id].class_name].push_back(id);
    }
  }
  std::vector<std::string> known;
  known.reserve(by_class.size());
  for (const auto& entry : by_class) known.push_back(entry.first);
  std::set<ModuleId> modules;
  for (const std::string& name : classes) {
    if (!by_class.contains(name)) throw unknown_name("class to compile", name, known);
    modules.insert(by_class[name].begin(), by_class[name].end());
  }
  return modules;
}

std::set<ModuleId> compiled_regions(const Workload& workload, const Compilation& compilation) {
  const CompileSettings& settings = compilation.settings;
  if (!settings.blocks.empty()) return modules_of_classes(workload, compilation.components, settings.blocks);
  std::set<ModuleId> regions;
  for (const ComponentId id : compilation.components) {
    const Component& component = workload.components[id];
    std::set<ModuleId> own =
        settings.mode == CompileMode::Full ? std::set{component.root} : repeated_blocks(workload, component);
    if (own.empty()) {
      throw InputError(
          fmt::format("{} has no repeated blocks to compile; name their class with --compile-blocks, or use "
                      "--compile full",
                      component.name));
    }
    regions.merge(own);
  }
  return regions;
}

template <class Visitor>
void for_each_run(Pass& pass, const Visitor& visit) {
  for (Step& step : pass.steps) {
    if (auto* run = std::get_if<step::Run>(&step)) visit(*run);
  }
}

std::vector<PassId> passes_of(const Workload& workload, const std::set<ComponentId>& components) {
  return distinct_passes(workload, [&](ComponentId id) { return components.contains(id); });
}

void fuse_kernels(Workload& workload, const Workload& eager, Compilation& compilation) {
  std::map<std::tuple<std::uint64_t, std::uint64_t, Bytes, Nanoseconds, std::string>, KernelId> known;
  KernelOrigin whole;
  const KernelStore store = [&](const Kernel& kernel, const KernelOrigin& origin) {
    whole = {.code = mix_hash(whole.code, origin.code), .shape = mix_hash(whole.shape, origin.shape)};
    const auto [entry, added] = known.try_emplace(
        {origin.code, origin.shape, kernel.bytes, kernel.measured.value_or(Nanoseconds(-1)), kernel.dtype});
    if (added) {
      entry->second = workload.kernels.add(kernel);
      compilation.origins.push_back(origin);
    }
    return entry->second;
  };
  const CompileSettings& settings = compilation.settings;
  std::map<std::uint64_t, std::set<std::uint64_t>> shapes_by_code;
  for (const PassId id : passes_of(eager, compilation.components)) {
    whole = {};
    Pass fused = fuse_pass(eager, eager.passes[id], compilation.regions, settings, store);
    std::set<std::uint64_t>& shapes = shapes_by_code[whole.code];
    if (settings.shapes != CompileShapes::Static || shapes.size() < kRecompileLimit)
      shapes.insert(whole.shape);
    if (shapes.contains(whole.shape)) {
      workload.passes[id] = std::move(fused);
      continue;
    }
    const std::string problem =
        fmt::format("{} has more than {} input shapes, which is Dynamo's recompile limit", workload.name,
                    kRecompileLimit);
    if (settings.fullgraph) throw RejectedOptions(problem + ", so --fullgraph raises; use --dynamic");
    if (compilation.notes.empty()) compilation.notes.push_back(problem + "; the later ones run eagerly");
  }
}

// Gives the repeated stage's kernels times that add up to `step` a pass, in the proportions of their
// estimates.
void impose_step(Workload& workload, Compilation& compilation, Nanoseconds step) {
  const Machine reference = preset("rtx-4090");
  const Stage& stage = workload.stages[workload.repeated_stage];
  Nanoseconds estimate;
  for (std::size_t back = 1; back <= workload.period; ++back) {
    for_each_run(workload.passes[stage.passes[stage.passes.size() - back]], [&](const step::Run& run) {
      estimate += kernel_time(workload.kernels[run.kernel], reference);
    });
  }
  if (estimate == Nanoseconds(0)) {
    throw InputError(fmt::format("{} has no compute that a measured speed could apply to", stage.name));
  }
  const double scale = step.real() * static_cast<double>(workload.period) / estimate.real();
  std::map<KernelId, KernelId> timed;
  for (const PassId pass : passes_of(workload, compiled_components(workload, {}))) {
    for_each_run(workload.passes[pass], [&](step::Run& run) {
      const auto [entry, added] = timed.try_emplace(run.kernel);
      if (added) {
        Kernel kernel = workload.kernels[run.kernel];
        kernel.measured = Nanoseconds::rounded(kernel_time(kernel, reference).real() * scale);
        const auto index = static_cast<std::size_t>(run.kernel.index);
        entry->second = index < compilation.first_kernel ? workload.kernels.add(kernel) : run.kernel;
        workload.kernels[entry->second] = kernel;
      }
      run.kernel = entry->second;
    });
  }
  compilation.launch_share = 0;  // the measurement holds the launches already
}

}  // namespace

void compile_workload(Workload& workload, const CompileSettings& settings) {
  if (settings.mode == CompileMode::Eager) return;
  Compilation compilation{.observed = observed_compilation(workload),
                          .settings = settings,
                          .components = compiled_components(workload, settings.components),
                          .first_kernel = workload.kernels.size(),
                          .launch_share = kCompiledLaunchShare};
  compilation.regions = compiled_regions(workload, compilation);
  const ComponentId repeated = workload.stages[workload.repeated_stage].component;
  if (settings.compiled_step && compilation.components != compiled_components(workload, {})) {
    throw InputError(fmt::format("a measured speed is that of {} alone; leave out --compile-components",
                                 workload.components[repeated].name));
  }

  Workload eager = workload;
  fuse_kernels(workload, eager, compilation);
  if (settings.compiled_step) impose_step(workload, compilation, *settings.compiled_step);
  if (settings.eager_step) {
    Compilation timed{.first_kernel = eager.kernels.size()};
    impose_step(eager, timed, *settings.eager_step);
    eager.compilation = std::make_shared<Compilation>(std::move(timed));
  }
  compilation.eager = std::make_shared<Workload>(std::move(eager));
  workload.compilation = std::make_shared<Compilation>(std::move(compilation));
}

}  // namespace offsim
