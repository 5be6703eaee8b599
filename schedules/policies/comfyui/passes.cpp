#include "offsim/schedules/policies/comfyui/passes.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/policies/comfyui/activations.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/workloads/kernel_cost.hpp"

namespace offsim::comfyui {
namespace {

// The denoisers whose `supported_inference_dtypes` lack float16 (supported_models.py).
constexpr std::string_view kDenoisersWithoutFloat16[] = {
    "ErnieImageTransformer2DModel",   "HiDreamImageTransformer2DModel", "HunyuanImageTransformer2DModel",
    "HunyuanVideoTransformer3DModel", "Kandinsky5Transformer3DModel",   "LTX2VideoTransformer3DModel",
    "LTXVideoTransformer3DModel",     "Lumina2Transformer2DModel",      "MochiTransformer3DModel",
    "QwenImageTransformer2DModel"};
// The VAEs whose `working_dtypes` have it (sd.py).
constexpr std::string_view kVaesWithFloat16[] = {"AutoencoderKLHunyuanImage",   "AutoencoderKLHunyuanVideo",
                                                 "AutoencoderKLHunyuanVideo15", "AutoencoderKLMochi",
                                                 "AutoencoderKLQwenImage",      "AutoencoderKLWan",
                                                 "AutoencoderOobleck"};

// Tiles, in pixels (sd.py). An image is decoded in square, tall and wide ones, and the three are averaged.
constexpr double kImageTile = 512;
constexpr double kImageOverlap = 128;
constexpr double kVideoTile = 256;
constexpr double kVideoOverlap = 64;

bool is_vae(const Workload& workload, ComponentId component) {
  return model_class(workload, component).starts_with("Autoencoder");
}

bool is_switched_on(const Workload& workload, const std::string& setting) {
  const auto found = workload.settings.find(setting);
  return found != workload.settings.end() && found->second == "on";
}

std::vector<KernelId> kernels_of(const Workload& workload, ComponentId component) {
  Table<KernelId, bool> seen(workload.kernels.size(), false);
  std::vector<KernelId> kernels;
  for (const PassId pass : passes_of(workload, component)) {
    for (const Step& each : workload.passes[pass].steps) {
      const auto* run = std::get_if<step::Run>(&each);
      if (run == nullptr || seen[run->kernel]) continue;
      seen[run->kernel] = true;
      kernels.push_back(run->kernel);
    }
  }
  return kernels;
}

bool is_wide_float(std::string_view type) { return type == "float32" || type.ends_with("float16"); }

// That of its largest kernel. Empty for a layer table.
std::string recorded_type_of(const Workload& workload, ComponentId component) {
  Kernel largest;
  for (const KernelId id : kernels_of(workload, component)) {
    const Kernel& kernel = workload.kernels[id];
    if (is_wide_float(kernel.dtype) && kernel.flops > largest.flops) largest = kernel;
  }
  return largest.dtype;
}

// Text encoders always compute in float32.
bool works_in_float16(const Workload& workload, ComponentId component) {
  const std::string_view name = model_class(workload, component);
  if (is_vae(workload, component)) return std::ranges::count(kVaesWithFloat16, name) > 0;
  return !workload.components[component].name.starts_with("text_encoder") &&
         std::ranges::count(kDenoisersWithoutFloat16, model_class(workload, main_component(workload))) == 0;
}

double widening(const Rework& rework) {
  const auto width = [](std::string_view type) { return type == "float32" ? 4.0 : 2.0; };
  return width(rework.type) / width(rework.recorded_type);
}

// How often overlapping tiles cover one side.
double coverage(double side, double tile, double overlap) {
  if (side <= tile) return 1;
  return 1 + (std::ceil((side - overlap) / (tile - overlap)) - 1) * overlap / side;
}

bool is_in_parts(const Rework& rework) { return rework.batch_share < 1 || rework.is_tiled(); }

bool is_retyped(const Kernel& kernel, const Rework& rework) {
  const bool is_narrow_product = kernel.flops > 0 && !is_wide_float(kernel.dtype);
  return !rework.type.empty() && (kernel.dtype == rework.recorded_type || is_narrow_product);
}

Kernel reworked(Kernel kernel, const Rework& rework) {
  const bool retypes = is_retyped(kernel, rework);
  if (!retypes && !is_in_parts(rework)) return kernel;
  if (retypes) kernel.dtype = rework.type;
  // A tile attends only to itself.
  const double work = rework.times * (kernel.kind == KernelKind::Attention ? rework.image_share : 1);
  kernel.flops = std::llround(static_cast<double>(kernel.flops) * work);
  kernel.bytes = Bytes::rounded(kernel.bytes.real() * rework.times * (retypes ? widening(rework) : 1));
  kernel.launches = static_cast<int>(std::lround(rework.times / (rework.batch_share * rework.image_share)));
  kernel.measured.reset();
  return kernel;
}

}  // namespace

double Rework::activation_share() const { return widening(*this) * batch_share * image_share; }

Rework for_gpu_without_bf16(const Workload& workload, ComponentId component) {
  const std::string recorded = recorded_type_of(workload, component);
  const std::string chosen = works_in_float16(workload, component) ? "float16" : "float32";
  const bool keeps_float32 = recorded == "float32" && !is_vae(workload, component);  // as its weights do
  if (recorded.empty() || recorded == chosen || keeps_float32) return {};
  return {.recorded_type = recorded, .type = chosen};
}

Rework one_image_at_a_time(const Workload& workload, ComponentId component, Rework rework, bool has_bf16) {
  if (!is_vae(workload, component)) return rework;
  if (has_bf16 && recorded_type_of(workload, component) == "float32")
    rework = {.recorded_type = "float32", .type = "bfloat16"};
  if (!is_switched_on(workload, "vae_slicing"))
    rework.batch_share = 1 / std::max(1.0, shape_setting(workload, "batch", 1));
  return rework;
}

Rework in_tiles(const Workload& workload, ComponentId component, Rework rework) {
  if (!is_vae(workload, component) || is_switched_on(workload, "vae_tiling")) return rework;
  const double height = shape_setting(workload, "height", 0);
  const double width = shape_setting(workload, "width", 0);
  const bool is_video =
      workload.settings.contains("frames") || model_class(workload, component) == "AutoencoderKLQwenImage";
  const double tile = is_video ? kVideoTile : kImageTile;
  if (height * width <= tile * tile) return rework;
  const auto cover = [&](double stretch) {
    const double overlap = is_video ? kVideoOverlap : kImageOverlap;
    return coverage(height, tile * stretch, overlap) * coverage(width, tile / stretch, overlap);
  };
  rework.image_share = tile * tile / (height * width);
  rework.times = is_video ? cover(1) : cover(1) + cover(2) + cover(0.5);
  return rework;
}

Bytes largest_workspace(const Workload& workload, ComponentId component, const Rework& rework) {
  const Machine gpu{.caching_allocators = true};
  Bytes largest;
  for (const KernelId id : kernels_of(workload, component))
    largest = std::max(largest, kernel_workspace(reworked(workload.kernels[id], rework), gpu));
  return largest;
}

void replace_passes(Builder& builder, ComponentId component, const Rework& rework, Bytes pool) {
  const Workload& workload = builder.workload();
  if (pool == Bytes(0)) return;
  std::map<KernelId, KernelId> own;
  for (const KernelId id : kernels_of(workload, component)) {
    if (is_in_parts(rework) || is_retyped(workload.kernels[id], rework))
      own[id] = builder.add_kernel(reworked(workload.kernels[id], rework));
  }
  for (const PassId id : passes_of(workload, component)) {
    Pass pooled{.entry = workload.passes[id].entry, .steps = {step::Allocate{0, pool}}};
    for (const Step& each : workload.passes[id].steps) {
      if (std::holds_alternative<step::Allocate>(each) || std::holds_alternative<step::Free>(each)) continue;
      auto* run = std::get_if<step::Run>(&pooled.steps.emplace_back(each));
      if (run != nullptr && own.contains(run->kernel)) run->kernel = own.at(run->kernel);
    }
    pooled.steps.emplace_back(step::Free{0});
    builder.replace_pass(id, std::move(pooled));
  }
}

}  // namespace offsim::comfyui
