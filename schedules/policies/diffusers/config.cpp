#include "offsim/schedules/policies/diffusers/config.hpp"

#include <algorithm>
#include <map>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/schedules/module_tree.hpp"

namespace offsim::diffusers {
namespace {

std::vector<std::string> versions() {
  return {"0.34.0", "0.35.0", "0.35.1", "0.35.2", "0.36.0", "0.37.0", "0.37.1",
          "0.38.0", "0.39.0", "0.40.0", "0.41.0", "0.42.0", "0.42.1", "0.43.0"};
}

// The library ignores a name that matches nothing, which would hide a typing mistake.
void check_block_modules(const Workload& workload, const std::vector<ComponentId>& components,
                         const std::vector<std::string>& names) {
  std::set<std::string> reachable;
  for (const ComponentId component : components) {
    const ModuleId root = workload.components[component].root;
    walk_modules(workload, root, [&](ModuleId module) {
      if (module == root) return true;
      const std::string name(short_name(workload.modules[module]));
      reachable.insert(name);
      return std::find(names.begin(), names.end(), name) != names.end();
    });
  }
  for (const std::string& name : names) {
    if (reachable.contains(name)) continue;
    throw unknown_name("diffusers block_modules child", name, {reachable.begin(), reachable.end()});
  }
}

std::vector<std::string> python_arguments(const Options& options) {
  std::vector<std::string> arguments{R"(onload_device=torch.device("cuda"))",
                                     "offload_type=" + python_string(options.text("offload_type"))};
  if (options.has("num_blocks_per_group")) {
    arguments.push_back("num_blocks_per_group=" + options.text("num_blocks_per_group"));
  }
  for (const std::string name : {"use_stream", "record_stream", "low_cpu_mem_usage", "non_blocking"}) {
    if (options.flag(name)) arguments.push_back(name + "=True");
  }
  if (options.has("block_modules")) {
    std::vector<std::string> names = options.names("block_modules");
    std::transform(names.begin(), names.end(), names.begin(), python_string);
    arguments.push_back("block_modules=[" + join(names, ", ") + "]");
  }
  return arguments;
}

void write_call(const Workload& workload, const std::vector<const Assignment*>& alike, PythonCode& code) {
  const Options& options = alike.front()->options;
  std::vector<std::string> names;
  names.reserve(alike.size());
  for (const Assignment* each : alike)
    names.push_back(python_string(workload.components[each->component].name));

  if (options.text("version") != versions().back()) {
    code.lines.push_back("# Simulated as diffusers " + options.text("version") + " runs it.");
  }
  if (options.flag("disk")) {
    code.lines.emplace_back(
        "# diffusers trusts the files that it finds: delete offload/ when the weights change.");
  }
  const bool loop = alike.size() > 1;
  std::vector<std::string> arguments = python_arguments(options);
  arguments.insert(arguments.begin(),
                   loop ? "getattr(pipe, name)" : python_module(workload, alike.front()->component));
  if (options.flag("disk")) {
    const std::string& only = workload.components[alike.front()->component].name;
    arguments.push_back("offload_to_disk_path=" +
                        (loop ? R"(f"offload/{name}")" : python_string("offload/" + only)));
  }

  const std::string indent = loop ? "    " : "";
  if (loop) code.lines.push_back("for name in [" + join(names, ", ") + "]:");
  code.lines.push_back(indent + "apply_group_offloading(");
  for (const std::string& argument : arguments)
    code.lines.push_back(join({indent, "    ", argument, ","}, ""));
  code.lines.push_back(indent + ")");
}

}  // namespace

Release::Release(const std::string& version) {
  const int minor = std::stoi(split(version, '.').at(1));
  waits_for_last_group = minor >= 35;
  copy_back_always_blocks = minor >= 35;
  allows_leaf_root = minor >= 35;
  records_copy_stream = minor == 35;
  reads_files_twice = minor >= 35 && minor <= 38;
  has_block_modules = minor >= 36;
  has_fallback_load = minor >= 37;
  embedding_is_leaf = minor >= 37;
  waits_before_disk_unload = minor >= 41;
}

Config::Config(const Workload& workload, ComponentId component, const Options& options)
    : release(options.text("version")),
      leaf_level(options.text("offload_type") == "leaf_level"),
      blocks_per_group(leaf_level ? 1 : options.count("num_blocks_per_group")),
      use_stream(options.flag("use_stream")),
      record_stream(options.flag("record_stream")),
      low_cpu_mem_usage(options.flag("low_cpu_mem_usage")),
      non_blocking(options.flag("non_blocking")),
      disk(options.flag("disk")) {
  if (!release.has_block_modules) return;
  const std::vector<std::string> names =
      options.has("block_modules") ? options.names("block_modules")
                                   : workload.modules[workload.components[component].root].block_modules;
  block_modules.insert(names.begin(), names.end());
}

std::vector<OptionSpec> option_specs() {
  const auto off = [](const char* name, const char* help) {
    return OptionSpec{.name = name, .default_value = "false", .help = help};
  };
  return {{.name = "offload_type",
           .kind = OptionKind::Choice,
           .default_value = "block_level",
           .help = "Groups are members of the root's lists, or single layers",
           .choices = {"block_level", "leaf_level"},
           .always_spelled = true},
          {.name = "num_blocks_per_group",
           .kind = OptionKind::Count,
           .default_value = "1",
           .help = "Blocks that move together; forced to 1 with use_stream",
           .least = 1,
           .most = kMaxModulesOrTensors,
           .always_spelled = true},
          off("use_stream", "Prefetch the next group from pinned memory on a copy stream"),
          off("record_stream", "Free a group without waiting for its kernels; needs use_stream"),
          off("low_cpu_mem_usage", "Pin each group as it loads, instead of all in the set-up"),
          off("non_blocking", "Without a stream, do not wait for uploads"),
          off("disk", "offload_to_disk_path: keep each group in a file"),
          {.name = "block_modules",
           .kind = OptionKind::Names,
           .help = "Children to group as roots of their own; the class's own list unless given"},
          {.name = "version",
           .kind = OptionKind::Choice,
           .default_value = versions().back(),
           .help = "The diffusers release",
           .choices = versions()}};
}

void settle(const Workload& workload, const std::vector<ComponentId>& components, Options& options,
            std::vector<std::string>& notes) {
  const bool leaf_level = options.text("offload_type") == "leaf_level";
  const bool streams = options.flag("use_stream");
  if (options.has("block_modules")) {
    check_block_modules(workload, components, options.names("block_modules"));
    if (!Release(options.text("version")).has_block_modules) {
      throw RejectedOptions("diffusers " + options.text("version") +
                            " has no block_modules; remove it, or use version 0.36.0 or later");
    }
  }
  if (options.flag("record_stream") && !streams) {
    throw RejectedOptions("diffusers rejects record_stream=true without a stream; add use_stream=true");
  }

  const auto ignored = [&](const std::string& name, const std::string& when) {
    notes.push_back("diffusers ignores " + name + " " + when);
  };
  const auto switch_off = [&](const std::string& name, const std::string& when) {
    if (options.flag(name)) ignored(name, when);
    options.set(name, "false");
  };
  if (leaf_level) {
    if (options.count("num_blocks_per_group") != 1) ignored("num_blocks_per_group", "at leaf_level");
    if (options.has("block_modules")) ignored("block_modules", "at leaf_level");
    options.unset("num_blocks_per_group");
    options.unset("block_modules");
  } else if (streams && options.count("num_blocks_per_group") != 1) {
    notes.push_back("diffusers forces num_blocks_per_group to 1 with use_stream; prefetch:group=" +
                    options.text("num_blocks_per_group") + " shows what larger groups would give");
    options.set("num_blocks_per_group", "1");
  }
  if (streams) switch_off("non_blocking", "with use_stream");
  if (!streams) switch_off("low_cpu_mem_usage", "without use_stream");
  if (options.flag("disk")) {
    switch_off("non_blocking", "with disk");
    switch_off("low_cpu_mem_usage", "with disk");
  }
}

void python(const Workload& workload, const std::vector<Assignment>& assignments, PythonCode& code) {
  code.imports.insert({"import torch", "from diffusers.hooks import apply_group_offloading"});
  std::map<std::string, std::vector<const Assignment*>> by_options;
  for (const Assignment& each : assignments) by_options[each.options.spelling()].push_back(&each);
  for (const auto& entry : by_options) write_call(workload, entry.second, code);
}

}  // namespace offsim::diffusers
