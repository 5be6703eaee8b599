#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <map>
#include <set>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/analysis/layer_paths.hpp"
#include "offsim/profiler/analysis/run_workload.hpp"
#include "offsim/profiler/analysis/upload_readers.hpp"
#include "offsim/workloads/recorded_on.hpp"

namespace offsim::recorded {
namespace {

// A download of up to a double is the model reading a scalar, as .item() does.
constexpr Bytes kScalar{8};

using Sizes = std::vector<Bytes>;

Bytes total_of(const Sizes& sizes) {
  Bytes total;
  for (const Bytes bytes : sizes) total += bytes;
  return total;
}

ModuleKind kind_of_class(std::string_view name) {
  if (name.ends_with("Linear")) return ModuleKind::Linear;
  if (name.starts_with("Conv")) return ModuleKind::Convolution;
  return name == "Embedding" ? ModuleKind::Embedding : ModuleKind::Other;
}

class UploadedWorkload {
 public:
  UploadedWorkload(const Activity& activity, std::string_view origin)
      : activity_(activity), origin_(origin), layers_(require_layers(activity, origin)) {
    workload_.name = std::filesystem::path(origin).filename().string();
    workload_.description = "the layers of a trace";
    workload_.recorded_on = kRecordedInTrace;
    root_ = workload_.modules.add({.class_name = "Trace"});
    parents_.add({});
    for (const std::string& path : layer_paths(layers_)) module_of_.add(module_at(path));
    for (const OperationId id : activity.operations().ids()) {
      const CallId call = activity[id].call;
      if (call.valid() && activity.run().calls[call].thread == layers_.thread) work_.push_back(id);
    }
  }

  Workload build() && {
    add_weights();
    mark_lists();
    const ComponentId component =
        workload_.components.add({"model", root_, workload_.modules.ids(), workload_.tensors.ids()});
    workload_.stages = {{"model", component, add_passes()}};
    if (const std::size_t others = activity_.operations().size() - work_.size(); others > 0) {
      workload_.assumptions.push_back(fmt::format(
          "{} of {} GPU operations are left out: they come from other threads or processes, or have no call",
          others, activity_.operations().size()));
    }
    workload_.assumptions.emplace_back("a trace shows no activations, so device peaks count weights only");
    return std::move(workload_);
  }

 private:
  ModuleId module_at(const std::string& path) {
    if (path.empty()) return root_;
    const std::vector<std::string> atoms = split(path, '.');
    if (atoms.size() >= kMaxModuleDepth || workload_.modules.size() > kMaxModulesOrTensors) {
      throw InputError(fmt::format("{}: its ranges pass the limit of {} modules, {} levels deep", origin_,
                                   kMaxModulesOrTensors, kMaxModuleDepth));
    }
    ModuleId id = root_;
    std::string prefix;
    for (const std::string& atom : atoms) {
      prefix += (prefix.empty() ? "" : ".") + atom;
      const auto [entry, is_new] = by_path_.try_emplace(prefix);
      if (is_new) {
        const auto numbered = split_number(atom);
        const std::string class_name = numbered ? numbered->kind : "Layer";
        entry->second = workload_.modules.add(
            {.name = prefix, .class_name = class_name, .kind = kind_of_class(class_name)});
        workload_.modules[id].children.push_back(entry->second);
        parents_.add(id);
      }
      id = entry->second;
    }
    return id;
  }

  [[nodiscard]] ModuleId owner_of(OperationId id) const {
    return layers_.owner[id].valid() ? module_of_[layers_.owner[id]] : root_;
  }

  std::map<LayerCallId, Sizes> uploads_of_calls() {
    std::vector<OperationId> readers;
    std::ranges::copy_if(work_, std::back_inserter(readers), [&](OperationId id) {
      return activity_[id].kind == SpanKind::Kernel && owner_of(id) != root_;
    });
    const UploadReaders found = find_upload_readers(activity_, readers);
    std::map<LayerCallId, Sizes> uploads;
    for (const auto& [upload, kernel] : found.kernel_of)
      uploads[layers_.owner[kernel]].push_back(activity_[upload].bytes);
    workload_.assumptions.emplace_back(
        found.guessed > 0 ? "the trace does not show what waits for some uploads, so each counts as weights "
                            "of the next layer to run, though it may be a later layer's prefetch; --model "
                            "gives the true sizes"
                          : "each upload counts as weights of the first layer that waits for it; weights "
                            "that stayed on the device are unknown, and --model gives them");
    return uploads;
  }

  void add_weights() {
    std::map<ModuleId, Sizes> weights;
    for (auto& [call, sizes] : uploads_of_calls()) {
      Sizes& known = weights[module_of_[call]];
      if (total_of(sizes) > total_of(known)) known = std::move(sizes);
    }
    Bytes total;
    std::size_t large = 0;
    for (const auto& [id, sizes] : weights) {
      Module& module = workload_.modules[id];
      if (module.children.empty() && module.class_name == "Layer") module.kind = ModuleKind::Linear;
      for (const Bytes bytes : sizes) {
        module.tensors.push_back(
            workload_.tensors.add({.name = fmt::format("{}.upload{}", module.name, module.tensors.size()),
                                   .dtype = "uint8",
                                   .elements = bytes.count(),
                                   .bytes = bytes}));
      }
      total += total_of(sizes);
      large += total_of(sizes) > kTinyCopy ? 1 : 0;
    }
    // Uploads before one layer only are the input, or the whole model at once.
    if (total < kLargeCopy || large < 2) {
      throw InputError(fmt::format(
          "{}: its layers upload no weights, so their sizes are unknown; give a recording of the "
          "model (the meta device will do) with --model FILE, or use simulate --schedule as-recorded",
          origin_));
    }
  }

  // A module whose children are all numbered is a list, in which they stand by number.
  void mark_lists() {
    const auto last_atom = [&](ModuleId id) {
      const std::string_view name = workload_.modules[id].name;
      return name.substr(name.rfind('.') + 1);
    };
    const auto is_numbered = [&](ModuleId id) {
      return last_atom(id).find_first_not_of("0123456789") == std::string_view::npos;
    };
    const std::set<ModuleId> called(module_of_.begin(), module_of_.end());
    for (const ModuleId id : workload_.modules.ids()) {
      Module& module = workload_.modules[id];
      if (id == root_ || module.children.empty() || !std::ranges::all_of(module.children, is_numbered))
        continue;
      module.kind = called.contains(id) ? ModuleKind::Sequential : ModuleKind::List;
      module.class_name = called.contains(id) ? "Sequential" : "ModuleList";
      std::ranges::sort(module.children, {},
                        [&](ModuleId child) { return std::pair(last_atom(child).size(), last_atom(child)); });
    }
  }

  // A new pass begins whenever the first layer to run is called again after another.
  std::vector<PassId> add_passes() {
    const auto in_layer = [&](OperationId id) { return layers_.owner[id].valid(); };
    const auto first = std::ranges::find_if(work_, in_layer);
    const auto last = std::find_if(work_.rbegin(), work_.rend(), in_layer).base();
    std::vector<std::vector<OperationId>> passes(1);
    ModuleId opener;
    ModuleId latest;
    for (auto id = first; id != last; ++id) {
      const Operation& operation = activity_[*id];
      const bool is_sync =
          operation.kind == SpanKind::Download && operation.bytes > Bytes(0) && operation.bytes <= kScalar;
      if (operation.crosses_link() && !is_sync) continue;
      if (const ModuleId module = owner_of(*id); !workload_.modules[module].tensors.empty()) {
        if (module == opener && latest != opener) passes.emplace_back();
        if (!opener.valid()) opener = module;
        latest = module;
      }
      passes.back().push_back(*id);
    }
    if (passes.size() > 1 && weighted_order(passes.back()) != weighted_order(passes.front())) {
      if (weighted_order(passes.back()).size() < weighted_order(passes.front()).size() && passes.size() > 2) {
        passes.pop_back();
        workload_.assumptions.emplace_back("the trace ends within a pass, which is left out");
      } else {
        passes = {concatenated(passes)};
      }
    }
    std::vector<PassId> ids;
    ids.reserve(passes.size());
    for (const auto& pass : passes) ids.push_back(add_pass(pass));
    return ids;
  }

  static std::vector<OperationId> concatenated(const std::vector<std::vector<OperationId>>& passes) {
    std::vector<OperationId> all;
    for (const auto& pass : passes) all.insert(all.end(), pass.begin(), pass.end());
    return all;
  }

  [[nodiscard]] std::vector<ModuleId> weighted_order(const std::vector<OperationId>& pass) const {
    std::vector<ModuleId> order;
    for (const OperationId id : pass) {
      const ModuleId module = owner_of(id);
      if (!workload_.modules[module].tensors.empty() && (order.empty() || order.back() != module))
        order.push_back(module);
    }
    return order;
  }

  PassId add_pass(const std::vector<OperationId>& operations) {
    Pass pass;
    std::vector<ModuleId> open;
    const auto open_only = [&](ModuleId innermost) {
      std::vector<ModuleId> path;
      for (ModuleId id = innermost; id.valid(); id = parents_[id]) {
        if (workload_.modules[id].kind != ModuleKind::List) path.insert(path.begin(), id);
      }
      const std::size_t shared = std::ranges::mismatch(open, path).in1 - open.begin();
      for (; open.size() > shared; open.pop_back()) pass.steps.emplace_back(step::Exit{open.back()});
      while (open.size() < path.size())
        pass.steps.emplace_back(step::Enter{open.emplace_back(path[open.size()])});
    };
    for (const OperationId id : operations) {
      const Operation& operation = activity_[id];
      open_only(owner_of(id));
      if (operation.crosses_link()) {
        pass.steps.emplace_back(step::Sync{});
        continue;
      }
      const KernelId kernel = workload_.kernels.add(
          {.op = activity_.describe(operation), .dtype = "uint8", .measured = operation.duration()});
      pass.steps.emplace_back(step::Run{kernel, workload_.modules[owner_of(id)].tensors});
    }
    open_only({});
    return workload_.passes.add(std::move(pass));
  }

  const Activity& activity_;
  std::string_view origin_;
  LayerCalls layers_;
  std::vector<OperationId> work_;  // of the layers' thread
  Workload workload_;
  ModuleId root_;
  Table<ModuleId, ModuleId> parents_;
  Table<LayerCallId, ModuleId> module_of_;
  std::map<std::string, ModuleId> by_path_;
};

}  // namespace

LayerCalls require_layers(const Activity& activity, std::string_view origin) {
  LayerCalls layers = find_layer_calls(activity);
  if (!layers.thread.valid()) {
    throw InputError(
        fmt::format("{}: no module or NVTX range holds GPU work, so its layers are unknown; profile with "
                    "with_stack=True or NVTX ranges, or use simulate --schedule as-recorded",
                    origin));
  }
  return layers;
}

Workload workload_from_uploads(const Activity& activity, std::string_view origin) {
  return UploadedWorkload(activity, origin).build();
}

}  // namespace offsim::recorded
