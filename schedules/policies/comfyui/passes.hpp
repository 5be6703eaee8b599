#pragma once

#include <string>

#include "offsim/schedules/builder.hpp"

// Where ComfyUI runs other kernels than the recorded ones: in another type, or on parts of the output.
namespace offsim::comfyui {

struct Rework {
  std::string recorded_type;  // both are empty where the type stays
  std::string type;
  double batch_share = 1;  // in one part
  double image_share = 1;  // in one tile
  double times = 1;        // all parts together cover the output this often

  [[nodiscard]] bool is_tiled() const { return image_share < 1; }
  [[nodiscard]] double activation_share() const;
};

// On a GPU without bf16, it chooses float16 where the model works in that, and otherwise float32.
Rework for_gpu_without_bf16(const Workload& workload, ComponentId component);

// These two change only a VAE's work. The first runs it in 16 bits where the GPU can, one image at a time.
Rework one_image_at_a_time(const Workload& workload, ComponentId component, Rework rework, bool has_bf16);
Rework in_tiles(const Workload& workload, ComponentId component, Rework rework);

// The most that one of the component's kernels borrows.
Bytes largest_workspace(const Workload& workload, ComponentId component, const Rework& rework);

// ComfyUI allocates with cudaMallocAsync, whose pool does not fragment, so a pass holds one block of `pool`
// for all its activations. One kernel stands for its launches on all the parts.
void replace_passes(Builder& builder, ComponentId component, const Rework& rework, Bytes pool);

}  // namespace offsim::comfyui
