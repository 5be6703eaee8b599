#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "offsim/core/json.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/causal.hpp"
#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/language/language_file.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/quantization/weight_storage.hpp"

namespace offsim {
namespace {

constexpr int kWorkloadVersion = 1;

// Where one component's entries start in a table of the whole workload, and how many there are.
template <class IdType>
struct IdRange {
  std::size_t first = 0;
  std::size_t count = 0;

  IdType operator()(const JsonValue& local) const {
    if (count == 0) throw local.error("refers to an entry of an empty list");
    return IdType(first + local.integer(0, static_cast<std::int64_t>(count) - 1));
  }
  [[nodiscard]] std::vector<IdType> all(const JsonValue& list) const {
    std::vector<IdType> ids;
    for (const JsonValue& local : list.items()) ids.push_back((*this)(local));
    return ids;
  }
};

struct Ranges {
  IdRange<ModuleId> modules;
  IdRange<TensorId> tensors;
  IdRange<KernelId> kernels;
  IdRange<PassId> passes;
  std::int64_t decoder_layers = 0;
};

std::string optional_text(const JsonValue& object, std::string_view key) {
  const auto value = object.find(key);
  return value ? value->text() : "";
}

Tensor read_tensor(const JsonValue& json, IdRange<TensorId> earlier) {
  Tensor tensor{
      .name = json["name"].text(),
      .kind = static_cast<TensorKind>(json["kind"].choice({"parameter", "buffer", "transient_buffer"})),
      .dtype = json["dtype"].text(),
      .elements = json["elements"].integer(),
      .bytes = Bytes(json["bytes"].integer())};
  if (const auto shares = json.find("shares")) tensor.shares = earlier(*shares);
  return tensor;
}

Module read_module(const JsonValue& json, const Ranges& ids) {
  Module module{.name = json["name"].text(),
                .class_name = json["class"].text(),
                .kind = static_cast<ModuleKind>(json["kind"].choice(
                    {"other", "list", "sequential", "linear", "convolution", "embedding"})),
                .children = ids.modules.all(json["children"]),
                .tensors = ids.tensors.all(json["tensors"])};
  if (const auto names = json.find("block_modules")) {
    for (const JsonValue& name : names->items()) module.block_modules.push_back(name.text());
  }
  return module;
}

Kernel read_kernel(const JsonValue& json) {
  constexpr std::size_t kShapeLength[] = {4, 5, 5, 2, 1};
  const auto kind = json["kind"].choice({"matmul", "attention", "convolution", "norm", "elementwise"});
  Kernel kernel{.op = json["op"].text(),
                .kind = static_cast<KernelKind>(kind),
                .dtype = json["dtype"].text(),
                .flops = json["flops"].integer(),
                .bytes = Bytes(json["bytes"].integer())};
  // A layer table's kernels have times and no shapes.
  const bool has_shape = !json.find("time_ns") || !json["shape"].items().empty();
  for (const JsonValue& size : json["shape"].items(has_shape ? kShapeLength[kind] : 0))
    kernel.shape.push_back(size.integer());
  if (const auto strided = json.find("strided")) kernel.strided = strided->boolean();
  if (const auto causal = json.find("causal"); causal && causal->boolean())
    kernel.op.insert(0, kCausalPrefix);
  if (const auto launches = json.find("launches")) kernel.launches = launches->integer(0, 1'000'000);
  if (const auto time = json.find("time_ns")) kernel.measured = Nanoseconds(time->integer());
  if (const auto library = json.find("library"))
    kernel.library = static_cast<KernelLibrary>(library->choice({"pytorch", "ggml"}));
  if (const auto experts = json.find("experts")) kernel.experts = experts->integer(0, kMostExpertsInFile);
  return kernel;
}

class PassReader {
 public:
  explicit PassReader(const Ranges& ids) : ids_(ids) {}

  Pass read(const JsonValue& json) {
    Pass pass{.entry = json["entry"].text()};
    for (const JsonValue& step : json["steps"].items()) pass.steps.push_back(read_step(step));
    if (!open_.empty()) throw json.error("ends inside a module");
    if (!live_.empty()) throw json.error(fmt::format("never frees slot {}", *live_.begin()));
    return pass;
  }

 private:
  [[nodiscard]] std::int32_t read_cache_mark(const JsonValue& json) const {
    if (ids_.decoder_layers == 0)
      throw json.error("names a layer's cache, but there is no decoder; the step should have 3 items");
    return static_cast<std::int32_t>(json.integer(0, ids_.decoder_layers - 1));
  }

  Step read_step(const JsonValue& json) {
    enum Kind : std::uint8_t { kEnter, kExit, kKernel, kAlloc, kFree, kSync };
    static const std::vector<std::string> kNames{"enter", "exit", "kernel", "alloc", "free", "sync"};
    constexpr std::size_t kLength[] = {2, 2, 3, 3, 2, 1};
    const auto parts = json.items();
    if (parts.empty()) throw json.error("is an empty step");
    const auto kind = parts[0].choice(kNames);
    const bool has_cache = (kind == kKernel || kind == kAlloc) && parts.size() == kLength[kind] + 1;
    const std::int32_t cache = has_cache ? read_cache_mark(parts.back()) : kNoCache;
    if (parts.size() != kLength[kind] && !has_cache)
      throw json.error(fmt::format("should have {} items", kLength[kind]));
    const auto slot = [&] { return static_cast<std::int32_t>(parts[1].integer(0, kMaxModulesOrTensors)); };
    switch (kind) {
      case kEnter:
        return step::Enter{open_.emplace_back(ids_.modules(parts[1]))};
      case kExit:
        if (open_.empty() || open_.back() != ids_.modules(parts[1])) {
          throw json.error("leaves a module that is not the last one entered");
        }
        open_.pop_back();
        return step::Exit{ids_.modules(parts[1])};
      case kKernel:
        return step::Run{ids_.kernels(parts[1]), ids_.tensors.all(parts[2]), cache};
      case kAlloc:
        if (!live_.insert(slot()).second) throw json.error("allocates a slot that is in use");
        return step::Allocate{slot(), Bytes(parts[2].integer()), cache};
      case kFree:
        if (live_.erase(slot()) == 0) throw json.error("frees a slot that is not in use");
        return step::Free{slot()};
      default:
        return step::Sync{};
    }
  }

  const Ranges& ids_;
  std::vector<ModuleId> open_;
  std::set<std::int32_t> live_;
};

// A cycle shows as a tree without a bottom, so one check refuses both it and a very deep tree.
int height(const Workload& workload, ModuleId id, int depth, std::map<ModuleId, int>& known,
           const JsonValue& list) {
  int below = known.contains(id) ? known[id] : 0;
  if (depth + below > kMaxModuleDepth) {
    throw list.error(fmt::format("form a cycle, or nest deeper than the limit of {}", kMaxModuleDepth));
  }
  if (known.contains(id)) return below;
  for (const ModuleId child : workload.modules[id].children) {
    below = std::max(below, 1 + height(workload, child, depth + 1, known, list));
  }
  return known[id] = below;
}

void check_tree(const Workload& workload, const Component& component, const JsonValue& json) {
  std::map<ModuleId, int> reached;
  height(workload, component.root, 0, reached, json["modules"]);
  std::set<TensorId> owned;
  for (const ModuleId id : component.modules) {
    const Module& module = workload.modules[id];
    if (!reached.contains(id)) {
      throw json["modules"].error(fmt::format("has {}, which is not under the root", quote(module.name)));
    }
    owned.insert(module.tensors.begin(), module.tensors.end());
  }
  for (const TensorId id : component.tensors) {
    if (owned.contains(id)) continue;
    throw json["tensors"].error(
        fmt::format("has {}, which no module owns", quote(workload.tensors[id].name)));
  }
}

Quantization read_quantization(const JsonValue& json) {
  json.allow_keys({"type", "checkpoint_bytes"});
  const auto before = json.find("checkpoint_bytes");
  return {json["type"].text(), before.has_value(), Bytes(before ? before->integer() : 0)};
}

CheckpointStorage read_checkpoint_storage(const JsonValue& json, const Workload& workload,
                                          const Ranges& ids) {
  json.allow_keys({"type", "groups"});
  CheckpointStorage storage{.type = json["type"].text()};
  for (const JsonValue& group : json["groups"].items()) {
    group.allow_keys({"format", "tensors"});
    const WeightFormat format = read_format(group["format"]);
    for (const TensorId id : ids.tensors.all(group["tensors"]))
      storage.formats[workload.tensors[id].name] = format;
  }
  return storage;
}

Ranges read_component(const JsonValue& json, std::int64_t decoder_layers, Workload& workload) {
  const auto modules = json["modules"].items();
  const auto tensors = json["tensors"].items();
  const auto kernels = json["kernels"].items();
  const auto passes = json["passes"].items();
  if (modules.empty()) throw json["modules"].error("is empty; it needs at least the root");
  if (std::max(workload.modules.size() + modules.size(), workload.tensors.size() + tensors.size()) >
      kMaxModulesOrTensors) {
    throw json.error(fmt::format("passes the limit of {} modules or tensors", kMaxModulesOrTensors));
  }
  const Ranges ids{{workload.modules.size(), modules.size()},
                   {workload.tensors.size(), tensors.size()},
                   {workload.kernels.size(), kernels.size()},
                   {workload.passes.size(), passes.size()},
                   decoder_layers};

  Component component{.name = json["name"].text(), .root = ModuleId(ids.modules.first)};
  if (std::ranges::count(workload.components, component.name, &Component::name) > 0) {
    throw json["name"].error("repeats an earlier component's name");
  }
  for (const JsonValue& tensor : tensors) {
    const IdRange<TensorId> earlier{ids.tensors.first, component.tensors.size()};
    component.tensors.push_back(workload.tensors.add(read_tensor(tensor, earlier)));
  }
  for (const JsonValue& module : modules) {
    component.modules.push_back(workload.modules.add(read_module(module, ids)));
  }
  check_tree(workload, component, json);
  for (const JsonValue& kernel : kernels) workload.kernels.add(read_kernel(kernel));
  for (const JsonValue& pass : passes) workload.passes.add(PassReader(ids).read(pass));
  if (const auto stored = json.find("quantization")) component.quantization = read_quantization(*stored);
  if (const auto wanted = json.find("store_as")) {
    component.checkpoint_storage =
        std::make_shared<CheckpointStorage>(read_checkpoint_storage(*wanted, workload, ids));
  }
  workload.components.add(std::move(component));
  return ids;
}

Stage read_stage(const JsonValue& json, const std::vector<Ranges>& components, std::int64_t& all_passes) {
  Stage stage{.name = json["name"].text(),
              .component = IdRange<ComponentId>{0, components.size()}(json["component"])};
  for (const JsonValue& repeat : json["passes"].items()) {
    const auto pair = repeat.items(2);
    const std::int64_t times = pair[1].integer(1);
    if (times > kMaxSteps - all_passes) {
      throw repeat.error(fmt::format("passes the limit of {} steps", kMaxSteps));
    }
    all_passes += times;
    stage.passes.insert(stage.passes.end(), times, components[stage.component.index].passes(pair[0]));
  }
  if (stage.passes.empty()) throw json["passes"].error("is empty");
  return stage;
}

// Refuses a misspelt key, and gives a note on the others that the format lacks.
std::optional<std::string> check_workload_keys(const JsonValue& root) {
  std::set<std::string> ignored;
  const auto check = [&](const JsonValue& object, std::initializer_list<std::string_view> valid) {
    for (const std::string& key : object.extra_keys(valid)) ignored.insert(quote(key));
  };
  const auto check_each = [&](const JsonValue& parent, std::string_view list,
                              std::initializer_list<std::string_view> valid) {
    if (const auto found = parent.find(list)) {
      for (const JsonValue& item : found->items()) check(item, valid);
    }
  };
  check(root, {"format", "version", "name", "description", "pipeline", "recorded_on", "libraries",
               "components", "stages", "settings", "assumptions", "pass_times", "transfers", "compilation",
               "first_denoiser_steps", "decoder", "mixture"});
  check_each(root, "components",
             {"name", "modules", "tensors", "kernels", "passes", "quantization", "store_as"});
  check_each(root, "stages", {"name", "component", "passes"});
  check_each(root, "pass_times", {"component", "kernel_ns"});
  for (const JsonValue& component : root["components"].items()) {
    check_each(component, "modules", {"name", "class", "kind", "children", "tensors", "block_modules"});
    check_each(component, "tensors", {"name", "kind", "dtype", "elements", "bytes", "shares"});
    check_each(component, "kernels",
               {"op", "kind", "dtype", "shape", "flops", "bytes", "strided", "time_ns", "launches", "library",
                "experts", "causal"});
    check_each(component, "passes", {"entry", "steps"});
  }
  if (const auto compilation = root.find("compilation")) {
    check(*compilation, {"passes", "events"});
    check_each(*compilation, "events", {"kind", "component", "layer", "place", "reason", "count", "time_ns"});
  }
  if (const auto settings = root.find("settings")) {
    for (const std::string& key : settings->keys()) {
      if (key != "passes_per_step" && nearest_name(key, {"passes_per_step"}))
        throw settings->error(
            fmt::format("has an unknown key {}; did you mean passes_per_step?", quote(key)));
    }
  }
  if (ignored.empty()) return std::nullopt;
  return "These keys of the workload file mean nothing to offsim: " +
         join({ignored.begin(), ignored.end()}, ", ");
}

}  // namespace

Workload parse_workload(std::string_view json, std::string_view origin) {
  Workload workload = parse_recording(json, origin);
  store_as_checkpoints_do(workload);
  return workload;
}

Workload parse_recording(std::string_view json, std::string_view origin) {
  const JsonFile file(json, origin);
  file.expect_format("offsim-workload", kWorkloadVersion);
  const JsonValue root = file.root();
  const std::optional<std::string> note_on_keys = check_workload_keys(root);
  Workload workload{.name = root["name"].text(),
                    .description = optional_text(root, "description"),
                    .pipeline = optional_text(root, "pipeline"),
                    .recorded_on = optional_text(root, "recorded_on")};
  if (const auto libraries = root.find("libraries")) {
    for (const std::string& name : libraries->keys()) workload.libraries[name] = (*libraries)[name].text();
  }
  if (const auto settings = root.find("settings")) {
    for (const std::string& name : settings->keys()) workload.settings[name] = (*settings)[name].text();
  }
  if (const auto assumptions = root.find("assumptions")) {
    for (const JsonValue& sentence : assumptions->items()) workload.assumptions.push_back(sentence.text());
  }
  if (note_on_keys) workload.assumptions.push_back(*note_on_keys);
  const auto decoder = root.find("decoder");
  const std::int64_t decoder_layers = decoder ? std::ssize((*decoder)["layers"].items()) : 0;
  std::vector<Ranges> components;
  for (const JsonValue& component : root["components"].items()) {
    components.push_back(read_component(component, decoder_layers, workload));
  }
  std::int64_t all_passes = 0;
  for (const JsonValue& stage : root["stages"].items()) {
    workload.stages.push_back(read_stage(stage, components, all_passes));
  }
  if (workload.stages.empty()) throw root["stages"].error("is empty; record at least one call");
  if (const auto boundaries = root.find("first_denoiser_steps")) {
    std::vector<std::int64_t>& known = workload.first_denoiser_steps;
    for (const JsonValue& steps : boundaries->items())
      known.push_back(steps.integer(0, std::ssize(known) + 1));
  }
  read_language_model(root, workload);
  find_repeated_stage(workload);
  read_compilation(root, workload);
  return workload;
}

}  // namespace offsim
