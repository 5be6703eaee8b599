#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/policies/comfyui/loaders.hpp"
#include "offsim/schedules/policies/comfyui/memory.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/workloads/kernel_cost.hpp"

// ComfyUI's options and flags. comfyui_memory.cpp chooses what stays, and comfyui_loaders.cpp moves the rest.
namespace offsim::comfyui {
namespace {

void settle(const Workload&, const std::vector<ComponentId>&, Options& options, std::vector<std::string>&) {
  if (options.flag("novram") && options.flag("highvram"))
    throw RejectedOptions("comfyui novram contradicts highvram; keep one");
  if (options.flag("disable_async_offload")) options.set("async_offload", "0");
  options.set("disable_async_offload", "false");
  if (options.flag("novram") || options.flag("highvram"))
    options.set("disable_dynamic_vram", "false");  // both imply it
  if (options.flag("highvram")) options.unset("vram");
  if (options.has("compute_capability") &&
      has_bf16({.compute_capability = static_cast<int>(options.count("compute_capability"))}))
    options.unset("compute_capability");
  if (options.flag("disable_pinned_memory") || options.flag("highvram")) options.unset("pinnable");
}

std::string weight_type_flags(const Workload& workload) {
  std::string denoiser;
  std::string encoders;
  for (const ComponentId id : workload.components.ids()) {
    const Quantization& stored = workload.components[id].quantization;
    const std::string& type = stored.type;
    if (type.empty() || !stored.while_loading) continue;
    if (model_class(workload, id) == model_class(workload, main_component(workload))) {
      denoiser = type == "w8a8" ? " --fp8_e4m3fn-unet --fast fp8_matrix_mult" : " --fp8_e4m3fn-unet";
    } else {
      encoders = " --fp8_e4m3fn-text-enc";
    }
  }
  return denoiser + encoders;
}

std::string flags(const Workload& workload, const Options& options) {
  std::string text = options.flag("disable_dynamic_vram") ? "--disable-dynamic-vram " : "";
  if (options.has("reserve_vram"))
    text += fmt::format("--reserve-vram {:.6g} ", options.size("reserve_vram").real() / kGiB.real());
  text += options.count("async_offload") == 0 ? "--disable-async-offload"
                                              : "--async-offload " + options.text("async_offload");
  if (options.flag("disable_pinned_memory")) text += " --disable-pinned-memory";
  if (options.flag("novram")) text += " --novram";
  if (options.flag("highvram")) text += workload.components.size() > 1 ? " --gpu-only" : " --highvram";
  return text + weight_type_flags(workload);
}

// The families of supported_models.py. GGUF and bitsandbytes need custom nodes, which load in their own way.
std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  const ModelSupport support{.runtime = "ComfyUI",
                             .models = {"AuraFlowTransformer2DModel",
                                        "ChromaTransformer2DModel",
                                        "CogVideoXTransformer3DModel",
                                        "CosmosTransformer3DModel",
                                        "ErnieImageTransformer2DModel",
                                        "Flux2Transformer2DModel",
                                        "FluxTransformer2DModel",
                                        "HiDreamImageTransformer2DModel",
                                        "HunyuanDiT2DModel",
                                        "HunyuanImageTransformer2DModel",
                                        "HunyuanVideo15Transformer3DModel",
                                        "HunyuanVideoTransformer3DModel",
                                        "Kandinsky5Transformer3DModel",
                                        "LTX2VideoTransformer3DModel",
                                        "LTXVideoTransformer3DModel",
                                        "LongCatImageTransformer2DModel",
                                        "Lumina2Transformer2DModel",
                                        "MochiTransformer3DModel",
                                        "PixArtTransformer2DModel",
                                        "QwenImageTransformer2DModel",
                                        "SD3Transformer2DModel",
                                        "StableAudioDiTModel",
                                        "StableCascadeUNet",
                                        "UNet2DConditionModel",
                                        "UNetSpatioTemporalConditionModel",
                                        "WanAnimateTransformer3DModel",
                                        "WanTransformer3DModel",
                                        "WanVACETransformer3DModel",
                                        "ZImageTransformer2DModel"},
                             .weight_types = {"fp8", "w8a8", "nvfp4"}};
  return why_not_loaded(support, workload, assignments);
}

std::vector<Dial> dials(const Workload& workload, const Machine& machine) {
  constexpr Bytes kStep = kMiB * 128;
  const ComponentId main = main_component(workload);
  const Bytes whole = totals(workload, main).weight_bytes;
  const Policy& policy = find_policy("comfyui");
  // Ever less is reserved, down to ComfyUI's own least. A model that fits whole needs no reserve.
  const auto dial = [&](const std::string& more, Dial::Worth worth) {
    const Schedule seen = with_memory_limit("comfyui:reserve_vram=0," + more, machine);
    const Options options(policy.name, policy.options, seen.parts().front().settings);
    const Bytes room = weight_room(workload, main, options).value_or(Bytes(0));
    const std::int64_t last = (room.count() + kStep.count() - 1) / kStep.count();
    const Bytes least = is_dynamic(options) ? kHeadroom : Bytes(0);
    const auto at = [=](std::int64_t index) {
      const Bytes extra = kStep * (last - index);
      const bool is_default = least + extra == kHeadroom && least == kHeadroom;
      return Setting{
          "comfyui:" + more + (is_default ? "" : ",reserve_vram=" + spell_size(least + extra, kGiB)),
          std::clamp(room - extra, Bytes(0), whole)};
    };
    return Dial{last, at, worth};
  };
  using enum Dial::Worth;
  return {dial("async_offload=4", Always),
          dial("async_offload=16", IfCheap),
          dial("async_offload=2", IfCheap),
          dial("async_offload=8", IfCheap),
          dial("async_offload=0", LastResort),
          dial("disable_pinned_memory=true", LastResort),
          {0,
           [whole](std::int64_t) {
             return Setting{"comfyui:highvram=true", whole};
           },
           IfCheap}};
}

}  // namespace
}  // namespace offsim::comfyui

namespace offsim {

Policy comfyui_policy() {
  constexpr std::int64_t kMostStreams = 16;
  constexpr std::int64_t kHighestCapability = 999;
  return {
      .name = "comfyui",
      .help = "ComfyUI: the largest operators stay while there is room, and the others upload when called",
      .options = {switch_option("disable_dynamic_vram", false,
                                "Load by an estimate of the activations, as before dynamic VRAM"),
                  count_option("async_offload", "2", 0, kMostStreams,
                               "Copy streams; 0 copies on the compute stream"),
                  switch_option("disable_async_offload", false, "The same as async_offload=0"),
                  switch_option("disable_pinned_memory", false, "Leave offloaded weights pageable"),
                  {.name = "reserve_vram",
                   .kind = OptionKind::Size,
                   .help = "Device memory to leave unused; a bare number is in GiB",
                   .unit = kGiB,
                   .when_unset = "256MiB; 400MiB without dynamic VRAM"},
                  switch_option("novram", false, "Keep no operator on the device; no dynamic VRAM"),
                  switch_option("highvram", false, "Keep every model on the device; no dynamic VRAM"),
                  {.name = "vram",
                   .kind = OptionKind::Size,
                   .help = "The free device memory that ComfyUI sees at its start",
                   .from_machine = FromMachine::FreeMemory},
                  {.name = "pinnable",
                   .kind = OptionKind::Size,
                   .help = "The RAM that is free and can be pinned",
                   .from_machine = FromMachine::PinnableRam},
                  {.name = "compute_capability",
                   .kind = OptionKind::Count,
                   .help = "The GPU's, if it is below 80: ComfyUI then computes in fp16 or fp32",
                   .most = kHighestCapability,
                   .from_machine = FromMachine::OldCapability,
                   .when_unset = "80 or more"}},
      .settle = comfyui::settle,
      .hooks = comfyui::hooks,
      .flags = comfyui::flags,
      .dials = comfyui::dials,
      .runtime = {"ComfyUI", "e75a92c", true},
      .cannot_run = comfyui::cannot_run};
}

}  // namespace offsim
