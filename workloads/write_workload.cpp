#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "offsim/workloads/causal.hpp"
#include "offsim/workloads/language/language_file.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {
namespace {

template <class IdType>
class LocalIds {
 public:
  explicit LocalIds(const std::vector<IdType>& ids) {
    for (const IdType id : ids) positions_.emplace(id, positions_.size());
  }
  std::size_t operator()(IdType id) const { return positions_.at(id); }
  Json operator()(const std::vector<IdType>& ids) const {
    Json list = Json::array();
    for (const IdType id : ids) list.push_back(positions_.at(id));
    return list;
  }

 private:
  std::map<IdType, std::size_t> positions_;
};

Json kernel_file_json(const Kernel& kernel) {
  constexpr std::array kKinds{"matmul", "attention", "convolution", "norm", "elementwise"};
  Json json{{"op", kernel.op},       {"kind", kKinds.at(static_cast<std::size_t>(kernel.kind))},
            {"dtype", kernel.dtype}, {"shape", kernel.shape},
            {"flops", kernel.flops}, {"bytes", kernel.bytes.count()}};
  if (is_causal(kernel)) json.update({{"op", kernel.op.substr(kCausalPrefix.size())}, {"causal", true}});
  if (kernel.strided) json["strided"] = true;
  if (kernel.launches != 1) json["launches"] = kernel.launches;
  if (kernel.measured) json["time_ns"] = kernel.measured->count();
  if (kernel.library == KernelLibrary::Ggml) json["library"] = "ggml";
  if (kernel.experts > 0) json["experts"] = kernel.experts;
  return json;
}

Json component_file_json(const Workload& workload, ComponentId id) {
  constexpr std::array kTensorKinds{"parameter", "buffer", "transient_buffer"};
  constexpr std::array kModuleKinds{"other", "list", "sequential", "linear", "convolution", "embedding"};
  const Component& component = workload.components[id];
  const LocalIds modules(component.modules);
  const LocalIds tensors(component.tensors);
  Json json{{"name", component.name}};
  if (const Quantization& stored = component.quantization; stored.while_loading || !stored.type.empty()) {
    json["quantization"] = {{"type", stored.type}};
    if (stored.while_loading) json["quantization"]["checkpoint_bytes"] = stored.checkpoint_bytes.count();
  }
  for (const char* key : {"modules", "tensors", "kernels", "passes"}) json[key] = Json::array();
  for (const ModuleId each : component.modules) {
    const Module& module = workload.modules[each];
    Json row{{"name", module.name},
             {"class", module.class_name},
             {"kind", kModuleKinds.at(static_cast<std::size_t>(module.kind))},
             {"children", modules(module.children)},
             {"tensors", tensors(module.tensors)}};
    if (!module.block_modules.empty()) row["block_modules"] = module.block_modules;
    json["modules"].push_back(std::move(row));
  }
  for (const TensorId each : component.tensors) {
    const Tensor& tensor = workload.tensors[each];
    Json row{{"name", tensor.name},
             {"kind", kTensorKinds.at(static_cast<std::size_t>(tensor.kind))},
             {"dtype", tensor.dtype},
             {"elements", tensor.elements},
             {"bytes", tensor.bytes.count()}};
    if (tensor.shares.valid()) row["shares"] = tensors(tensor.shares);
    json["tensors"].push_back(std::move(row));
  }
  std::map<KernelId, std::size_t> kernels;
  const auto local_kernel = [&](KernelId kernel) {
    const auto [entry, is_new] = kernels.try_emplace(kernel, kernels.size());
    if (is_new) json["kernels"].push_back(kernel_file_json(workload.kernels[kernel]));
    return entry->second;
  };
  const auto marked = [has_decoder = is_decoder_written(workload)](Json step, std::int32_t cache) {
    if (has_decoder && cache != kNoCache) step.push_back(cache);
    return step;
  };
  const Overloaded step_json{
      [&](const step::Enter& it) {
        return Json::array({"enter", modules(it.module)});
      },
      [&](const step::Exit& it) {
        return Json::array({"exit", modules(it.module)});
      },
      [&](const step::Run& it) {
        return marked(Json::array({"kernel", local_kernel(it.kernel), tensors(it.reads)}), it.cache);
      },
      [&](const step::Allocate& it) {
        return marked(Json::array({"alloc", it.slot, it.bytes.count()}), it.cache);
      },
      [](const step::Free& it) {
        return Json::array({"free", it.slot});
      },
      [](const step::Sync&) { return Json::array({"sync"}); }};
  for (const PassId pass : every_pass_of(workload, id)) {
    Json steps = Json::array();
    for (const Step& each : workload.passes[pass].steps) steps.push_back(std::visit(step_json, each));
    json["passes"].push_back({{"entry", workload.passes[pass].entry}, {"steps", std::move(steps)}});
  }
  return json;
}

}  // namespace

Json workload_to_json(const Workload& workload) {
  Json components = Json::array();
  Table<ComponentId, LocalIds<PassId>> passes;
  for (const ComponentId id : workload.components.ids()) {
    components.push_back(component_file_json(workload, id));
    passes.add(LocalIds(every_pass_of(workload, id)));
  }
  Json stages = Json::array();
  for (const Stage& stage : workload.stages) {
    std::vector<std::array<std::size_t, 2>> repeats;
    for (const PassId pass : stage.passes) {
      const std::size_t local = passes[stage.component](pass);
      if (repeats.empty() || repeats.back()[0] != local) repeats.push_back({local, 0});
      ++repeats.back()[1];
    }
    stages.push_back({{"name", stage.name}, {"component", stage.component.index}, {"passes", repeats}});
  }
  Json json{{"format", "offsim-workload"},
            {"version", 1},
            {"name", workload.name},
            {"description", workload.description},
            {"pipeline", workload.pipeline},
            {"recorded_on", workload.recorded_on},
            {"libraries", workload.libraries},
            {"settings", workload.settings},
            {"assumptions", workload.assumptions},
            {"components", std::move(components)},
            {"stages", std::move(stages)}};
  if (!workload.first_denoiser_steps.empty()) json["first_denoiser_steps"] = workload.first_denoiser_steps;
  write_language_model(
      workload, [&](PassId pass) { return passes.front()(pass); }, json);
  return json;
}

}  // namespace offsim
