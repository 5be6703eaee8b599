#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "offsim/schedules/options.hpp"
#include "offsim/schedules/policies/comfyui/passes.hpp"
#include "offsim/schedules/policies/division.hpp"

// How ComfyUI shares out device memory and pinned memory. A component's turn is a run of its stages.
namespace offsim::comfyui {

inline constexpr Bytes kHeadroom = kMiB * 256;  // what dynamic VRAM leaves free (comfy-aimdo's plat.h)

bool is_dynamic(const Options& options);

// ComfyUI's own checkpoints are in 16 bits, also where diffusers' are wider.
inline bool is_quantized_while_loading(const Component& component) {
  return component.quantization.while_loading && !component.quantization.type.empty();
}

// The device memory that a component's weights may take in its turn. None: all that they need.
std::optional<Bytes> weight_room(const Workload& workload, ComponentId component, const Options& options);

struct Layout {
  Division operators;
  std::vector<std::size_t> resident;  // those that stay during a turn, the last to be evicted first
  std::vector<std::size_t> streamed;  // the others that are called, in running order
  Bytes cast_buffer;                  // of each stream, under dynamic VRAM
  Bytes activations;
  Rework rework;

  // What a component holds while others run, for each of its turns: from that turn's end to the next turn.
  std::vector<Bytes> device_kept;
  std::vector<Bytes> pinned_kept;

  bool is_mapped = false;          // so that pinning makes a second copy, which can be given up again
  std::optional<Bytes> pin_limit;  // for this component
  bool keeps_pins = true;          // no other component needs their room
};

Layout lay_out(const Workload& workload, ComponentId component, const Options& options);

}  // namespace offsim::comfyui
