#pragma once

#include "offsim/workloads/workload.hpp"

// Where loading a checkpoint leaves a component's weights. docs/simulator.md has the rules.
namespace offsim {

// False for a layer table or a plain PyTorch module, which say nothing of how they are loaded.
bool has_checkpoint(const Workload& workload);

// Whether from_pretrained makes copies of the weights, where it otherwise leaves views of the files.
bool pretrained_copies(const Component& component);

// Whether a plan can read the weights from files while it runs. That is taken on trust where there is no
// known checkpoint.
bool can_stay_in_files(const Workload& workload, const Component& component);

// Whether each weight is quantised as it reaches the device, so that a resident one never takes RAM.
bool is_quantized_on_device(const Component& component);

// The most that from_pretrained has on the device for the component, whatever the schedule.
Bytes loading_device_bytes(const Workload& workload, ComponentId id);

}  // namespace offsim
