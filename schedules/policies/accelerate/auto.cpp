#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/schedules/policies/accelerate/device_map.hpp"
#include "offsim/schedules/policies/accelerate/hooks.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/policies/offloaded_cache.hpp"

// device_map="auto": the first modules stay on the device, and the others are uploaded when they are called.
namespace offsim::accelerate_auto {
namespace {

constexpr double kShareWithoutMaxMemory = 0.9;  // of the free memory (get_balanced_memory)

accelerate::ClassNames unsplit_classes(const Workload& workload, ComponentId component,
                                       const Options& options) {
  if (!options.has("no_split_module_classes")) return accelerate::block_classes(workload, component);
  const std::vector<std::string> names = options.names("no_split_module_classes");
  return {names.begin(), names.end()};
}

std::optional<Bytes> limit(const Options& options, const std::string& name) {
  return options.has(name) ? std::optional(options.size(name)) : std::nullopt;
}

Table<TensorId, Place> homes_of(const Workload& workload, ComponentId component, const Options& options) {
  return accelerate::infer_device_map(workload, component,
                                      {limit(options, "max_memory"), limit(options, "max_cpu_memory")},
                                      unsplit_classes(workload, component, options));
}

// Of the component's parameters.
Bytes bytes_at(const Workload& workload, ComponentId component, const Table<TensorId, Place>& homes,
               Place place) {
  Bytes sum;
  for (const TensorId id : workload.components[component].tensors) {
    if (homes[id] == place && workload.tensors[id].kind == TensorKind::Parameter)
      sum += workload.tensors[id].bytes;
  }
  return sum;
}

bool offloads(const Workload& workload, ComponentId component, const Table<TensorId, Place>& homes) {
  return std::ranges::any_of(workload.components[component].tensors,
                             [&](TensorId id) { return homes[id] != Place::Device; });
}

Hooks weight_hooks(const Target& target) {
  const Workload& workload = target.builder.workload();
  Table<TensorId, Place> homes = homes_of(workload, target.component, target.options);
  if (offloads(workload, target.component, homes) || !workload.pipeline.empty())
    return accelerate::align_devices(target, {.homes = std::move(homes), .hooks_parents = true});
  const ModuleId root = workload.components[target.component].root;
  return {.set_up = [&weights = target.weights, root] { weights.to_device(root); }};
}

bool offloads_cache(const Options& options) { return options.text("cache_implementation") == "offloaded"; }

Hooks hooks(const Target& target) {
  return offloads_cache(target.options) ? offloaded_cache::around(target, weight_hooks(target))
                                        : weight_hooks(target);
}

void settle(const Workload& workload, const std::vector<ComponentId>& components, Options& options,
            std::vector<std::string>& notes) {
  if (!options.has("max_memory") && options.has("free_memory")) {
    const double mebibytes = kShareWithoutMaxMemory * options.size("free_memory").real() / kMiB.real();
    options.set("max_memory", spell_size(kMiB * static_cast<std::int64_t>(mebibytes)));
  }
  options.unset("free_memory");
  if (offloads_cache(options)) offloaded_cache::require_cache(workload);
  for (const ComponentId id : components) {
    const std::string& name = workload.components[id].name;
    const Table<TensorId, Place> homes = homes_of(workload, id, options);
    if (offloads(workload, id, homes) && bytes_at(workload, id, homes, Place::Device) == Bytes(0)) {
      throw RejectedOptions(fmt::format(
          "accelerate-auto max_memory={} holds no module of {} beside its largest layer, so accelerate would "
          "compute on the CPU; raise it, or use accelerate-sequential",
          options.text("max_memory"), name));
    }
    if (const Bytes bytes = bytes_at(workload, id, homes, Place::Disk); bytes > Bytes(0))
      notes.push_back(fmt::format("accelerate-auto keeps {} of {} on disk", format_bytes(bytes), name));
  }
}

void python(const Workload& workload, const std::vector<Assignment>& assignments, PythonCode& code) {
  code.imports.insert("from accelerate import dispatch_model, infer_auto_device_map");
  code.lines.emplace_back(
      R"(# from_pretrained(..., device_map="auto", max_memory=limits) does the same as it loads)");
  for (const Assignment& each : assignments) {
    const std::string module = python_module(workload, each.component);
    const Bytes plenty = totals(workload, each.component).weight_bytes * 2;
    std::vector<std::string> classes;
    for (const std::string& name : unsplit_classes(workload, each.component, each.options))
      classes.push_back(python_string(name));
    std::string more;
    if (bytes_at(workload, each.component, homes_of(workload, each.component, each.options), Place::Disk) >
        Bytes(0))
      more += ", offload_dir=" + python_string(fmt::format("offload/{}", each.component.index));
    if (!workload.pipeline.empty()) more += ", force_hooks=True";  // a pipeline finds its device by the hooks
    code.lines.push_back(fmt::format(R"(limits = {{0: {}, "cpu": {}}})",
                                     limit(each.options, "max_memory").value_or(plenty).count(),
                                     limit(each.options, "max_cpu_memory").value_or(plenty).count()));
    code.lines.push_back(fmt::format("blocks = [{}]", join(classes, ", ")));
    code.lines.push_back(fmt::format("device_map = infer_auto_device_map({}, limits, blocks)", module));
    code.lines.push_back(fmt::format("dispatch_model({}, device_map{})", module, more));
    if (offloads_cache(each.options)) offloaded_cache::write_python(code);
  }
}

// from_pretrained refuses bitsandbytes' weights under a device map with the CPU or the disk in it.
std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  for (const Assignment& each : assignments) {
    const std::string& type = workload.components[each.component].quantization.type;
    if (type.empty() || !offloads(workload, each.component, homes_of(workload, each.component, each.options)))
      continue;
    if (type == "4bit") return fmt::format("a device map does not offload {} weights", type);
    if (auto reason = why_accelerate_cannot_stream(workload, each.component)) return reason;
  }
  return std::nullopt;
}

// In a pipeline the denoisers share the memory, and the other components keep nothing on the device.
std::vector<Dial> dials(const Workload& workload, const Machine&) {
  constexpr std::int64_t kMostSettings = 256;
  const ComponentId main = main_component(workload);
  std::vector<std::string> prefixes;
  for (const ComponentId id : denoisers_among(workload, workload.components.ids()))
    prefixes.push_back(workload.components.size() == 1 ? "" : workload.components[id].name + "=");
  const Bytes whole = totals(workload, main).weight_bytes;
  const std::int64_t last =
      std::clamp<std::int64_t>(2 * std::ssize(main_blocks(workload, main)), 1, kMostSettings);
  const Bytes grain = whole > kGiB ? kMiB : Bytes(1);
  const auto at = [=](std::int64_t index) {
    const Bytes each = grain * (whole.count() / grain.count() * (index + 1) / (last + 1) + 1);
    std::vector<std::string> parts;
    if (!prefixes.front().empty()) parts.emplace_back("accelerate-sequential");
    for (const std::string& prefix : prefixes)
      parts.push_back(prefix + "accelerate-auto:max_memory=" + spell_size(each));
    return Setting{join(parts, ";"), each * std::ssize(prefixes)};
  };
  return {{last, at}};
}

}  // namespace
}  // namespace offsim::accelerate_auto

namespace offsim {

Policy accelerate_auto_policy() {
  return {
      .name = "accelerate-auto",
      .help = R"(device_map="auto": the first modules stay on the device, and the others upload when called)",
      .options = {{.name = "max_memory",
                   .kind = OptionKind::Size,
                   .help = "max_memory[0]: device memory for the weights of each component",
                   .when_unset = "90% of free_memory"},
                  {.name = "max_cpu_memory",
                   .kind = OptionKind::Size,
                   .help = R"(max_memory["cpu"]: RAM for them; the rest goes to the disk)",
                   .from_machine = FromMachine::FreeRam},
                  {.name = "no_split_module_classes",
                   .kind = OptionKind::Names,
                   .help = "Classes whose weights stay together; those of the blocks unless given"},
                  choice_option("cache_implementation", {"dynamic", "offloaded"},
                                "Whether a language model's key-value cache waits in RAM"),
                  {.name = "free_memory",
                   .kind = OptionKind::Size,
                   .help = "The free device memory that accelerate sees",
                   .from_machine = FromMachine::FreeMemory}},
      .library = Library::Accelerate,
      .settle = accelerate_auto::settle,
      .hooks = accelerate_auto::hooks,
      .python = accelerate_auto::python,
      .dials = accelerate_auto::dials,
      .runtime = {"accelerate", "1.16.0", true},
      .cannot_run = accelerate_auto::cannot_run};
}

}  // namespace offsim
