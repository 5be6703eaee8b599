#pragma once

#include "offsim/workloads/machines/cards.hpp"

// The values of a Machine's figures for the CPU and for native runtimes.
namespace offsim {

// What the host decides: the RAM, the cores, and the costs of a native runtime's calls.
void set_cpu_figures(Machine& machine, HostClass host);

// What the GPU decides: a native runtime's context, and how well ggml's kernels do.
void set_ggml_figures(Machine& machine, const Card& card);
void set_ggml_figures(Machine& machine);  // of an unknown card

// What CPU kernels sustain on memory modules with this many bytes a second by their specification.
Figure sustained_ram_rate(double nominal, double channels);

}  // namespace offsim
