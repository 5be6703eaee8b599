#include "offsim/schedules/policies/comfyui/activations.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iterator>
#include <string_view>

#include "offsim/schedules/policies/model_support.hpp"

namespace offsim::comfyui {
namespace {

constexpr double kBytesOfAValue = 2;  // where the GPU has bf16

// A denoiser takes 0.01 MiB times its factor for each byte of one latent channel (model_base.py).
constexpr double kMiBForALatentByte = 0.01;
constexpr double kDefaultFactor = 2;

struct Denoiser {
  std::string_view class_name;
  double factor = kDefaultFactor;
  int pixels = 8;               // along one side of a latent position
  int frames = 4;               // in a latent frame after the first
  std::string_view grows_with;  // the factor is for each element of this tensor
};

// From supported_models.py and latent_formats.py.
constexpr Denoiser kDenoisers[] = {
    {"AuraFlowTransformer2DModel"},
    {"ChromaTransformer2DModel", 3.2},
    {"ErnieImageTransformer2DModel", 10, 16},
    {"Flux2Transformer2DModel", 3.1 * 4 / 2604 / 128, 16, 4, "x_embedder.weight"},
    {"FluxTransformer2DModel", 3.1},
    {"HiDreamImageTransformer2DModel"},
    {"HunyuanDiT2DModel", 1.3},
    {"HunyuanImageTransformer2DModel", 8.7, 32},
    {"HunyuanVideo15Transformer3DModel", 4, 16},
    {"HunyuanVideoTransformer3DModel", 1.8},
    {"Kandinsky5Transformer3DModel", 1.25},
    {"LTXVideoTransformer3DModel", 5.5 / 2048, 32, 8, "proj_in.bias"},
    {"LongCatImageTransformer2DModel", 2.5},
    {"Lumina2Transformer2DModel", 1.4},
    {"MochiTransformer3DModel", 2, 8, 6},
    {"PixArtTransformer2DModel", 0.5},
    {"QwenImageTransformer2DModel", 1.8},
    {"SD3Transformer2DModel", 1.6},
    {"UNet2DConditionModel", 1},
    {"WanTransformer3DModel", 1.0 / 2222, 8, 4, "patch_embedding.bias"},
    {"ZImageTransformer2DModel", 2.8}};
constexpr double kSdxlFactor = 0.8;
constexpr std::int64_t kPatchOfWan22 =
    std::int64_t{48} * 4;  // channels of its larger VAE, whose positions have 16 pixels

// Values for each pixel that a VAE decodes (sd.py).
constexpr double kImageVaeValues = 2178;
constexpr double kWanVaeValues = 2200;
constexpr double kLongWanVaeValues = 7000;
constexpr double kLongWanVaeFrames = 17;
constexpr double kWan22VaeValues = 8000;
constexpr double kHunyuanVideoVaeValues = 2800;  // for each frame that it holds
constexpr double kHunyuanVideoVaeFrames = 8;

// Zero if the component has no such tensor.
std::int64_t elements_of(const Workload& workload, ComponentId component, std::string_view name) {
  for (const TensorId id : workload.components[component].tensors) {
    if (workload.tensors[id].name == name) return workload.tensors[id].elements;
  }
  return 0;
}

double denoiser_values(const Workload& workload, ComponentId component, Denoiser model, double pixels) {
  const auto elements = [&](std::string_view name) { return elements_of(workload, component, name); };
  if (!model.grows_with.empty()) model.factor *= static_cast<double>(elements(model.grows_with));
  if (model.class_name.starts_with("UNet") && elements("add_embedding.linear_1.bias") > 0)
    model.factor = kSdxlFactor;
  if (model.class_name.starts_with("Wan") && elements("proj_out.bias") == kPatchOfWan22) model.pixels *= 2;
  const double frames = std::ceil(shape_setting(workload, "frames", 1) / model.frames);
  const double positions =
      shape_setting(workload, "batch", 1) * frames * pixels / (model.pixels * model.pixels);
  return positions * model.factor * kMiBForALatentByte * kMiB.real();
}

double vae_values_for_a_pixel(const Workload& workload, ComponentId component) {
  constexpr std::int64_t kLatentChannelsOfWan22 = 48;
  const std::string_view name = model_class(workload, component);
  const double frames = shape_setting(workload, "frames", 1);
  if (name == "AutoencoderKL" || name == "AutoencoderKLFlux2") return kImageVaeValues;
  if (name == "AutoencoderKLHunyuanVideo")
    return kHunyuanVideoVaeValues * std::min(frames, kHunyuanVideoVaeFrames);
  if (name != "AutoencoderKLWan" && name != "AutoencoderKLQwenImage") return 0;
  if (elements_of(workload, component, "post_quant_conv.bias") == kLatentChannelsOfWan22)
    return kWan22VaeValues;
  return frames >= kLongWanVaeFrames ? kLongWanVaeValues : kWanVaeValues;
}

}  // namespace

double shape_setting(const Workload& workload, const std::string& name, std::int32_t unset) {
  std::int32_t value = unset;
  if (const auto found = workload.settings.find(name); found != workload.settings.end())
    std::from_chars(found->second.data(), found->second.data() + found->second.size(), value);
  return std::max(value, 0);
}

Bytes estimated_activations(const Workload& workload, ComponentId component) {
  const double pixels = shape_setting(workload, "height", 0) * shape_setting(workload, "width", 0);
  const auto* model = std::ranges::find(kDenoisers, model_class(workload, component), &Denoiser::class_name);
  return Bytes::rounded(kBytesOfAValue * (model != std::end(kDenoisers)
                                              ? denoiser_values(workload, component, *model, pixels)
                                              : vae_values_for_a_pixel(workload, component) * pixels));
}

}  // namespace offsim::comfyui
