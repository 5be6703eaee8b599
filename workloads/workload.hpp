#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "offsim/core/ids.hpp"
#include "offsim/core/units.hpp"

// What runs, with no word of offloading. docs/workload-format.md describes each field.
// A file numbers things within each component; here an id is unique in the whole workload.
namespace offsim {

using ComponentId = Id<struct ComponentTag>;
using ModuleId = Id<struct ModuleTag>;
using TensorId = Id<struct TensorTag>;
using KernelId = Id<struct KernelTag>;
using PassId = Id<struct PassTag>;

inline constexpr std::int64_t kMaxSteps = 1'000'000;
inline constexpr std::int64_t kMaxModulesOrTensors = 1'000'000;
inline constexpr int kMaxModuleDepth = 200;  // lets code walk the tree by recursion

enum class TensorKind : std::uint8_t { Parameter, Buffer, TransientBuffer };

struct Tensor {
  std::string name;
  TensorKind kind = TensorKind::Parameter;
  std::string dtype;
  std::int64_t elements = 0;
  Bytes bytes;
  TensorId shares;  // an earlier tensor whose storage this one views, or none
};

enum class ModuleKind : std::uint8_t { Other, List, Sequential, Linear, Convolution, Embedding };

struct Module {
  std::string name;  // dotted path in its component; empty for the root
  std::string class_name;
  ModuleKind kind = ModuleKind::Other;
  std::vector<ModuleId> children;  // a shared module appears once for each of its names; no cycles
  std::vector<TensorId> tensors;   // its own parameters, then its own buffers
  std::vector<std::string> block_modules;
};

enum class KernelKind : std::uint8_t { Matmul, Attention, Convolution, Norm, Elementwise };

// Whose code a kernel is, which decides what it costs. The `dtype` of a product of ggml's is its weight's.
enum class KernelLibrary : std::uint8_t { PyTorch, Ggml };

struct Kernel {
  std::string op;
  KernelKind kind = KernelKind::Elementwise;
  std::string dtype;
  std::vector<std::int64_t> shape;  // empty in a layer table
  std::int64_t flops = 0;
  Bytes bytes;
  bool strided = false;
  int launches = 1;
  std::optional<Nanoseconds> measured;
  KernelLibrary library = KernelLibrary::PyTorch;
  std::int32_t experts = 0;  // how many it reads of each fused tensor of experts; 0: it reads none
};

// In place of a position in Decoder::layers.
inline constexpr std::int32_t kNoCache = -1;

namespace step {
struct Enter {
  ModuleId module;
};
struct Exit {
  ModuleId module;
};
struct Run {
  KernelId kernel;
  std::vector<TensorId> reads;
  std::int32_t cache = kNoCache;  // the layer whose key-value cache it reads or extends
};
struct Allocate {
  std::int32_t slot = 0;
  Bytes bytes;
  std::int32_t cache = kNoCache;  // the layer whose key-value cache it holds
};
struct Free {
  std::int32_t slot = 0;
};
struct Sync {};
}  // namespace step

using Step = std::variant<step::Enter, step::Exit, step::Run, step::Allocate, step::Free, step::Sync>;

// One call of a component. Entries and exits nest, and every activation is freed by the end.
struct Pass {
  std::string entry = "forward";
  std::vector<Step> steps;
};

// How a component's weights are stored, where that is not the type that it computes in.
struct Quantization {
  std::string type;            // as --weights spells it; empty if they are not quantised
  bool while_loading = false;  // the checkpoint holds them unquantised
  Bytes checkpoint_bytes;      // of all the component's weights, if `while_loading`
};

struct CheckpointStorage;  // weight_storage.hpp

struct Component {
  std::string name;
  ModuleId root;
  std::vector<ModuleId> modules;  // in declaration order, the root first
  std::vector<TensorId> tensors;
  Quantization quantization;
  std::shared_ptr<const CheckpointStorage> checkpoint_storage;  // until it is applied; see parse_recording
};

struct Stage {
  std::string name;
  ComponentId component;
  std::vector<PassId> passes;  // one entry for each call; never empty
  std::size_t call = 0;        // which call of the whole pipeline it belongs to; see set_calls
};

struct Compilation;  // compilation.hpp
struct Decoder;      // language/decoder.hpp
struct Mixture;      // language/mixture.hpp
struct Drawing;      // schedules/varying/other_paths.hpp
struct RunOrigin;    // api/load.hpp

struct Workload {
  std::string name;
  std::string description;
  std::string pipeline;  // the diffusers pipeline's class; empty for a bare module
  std::string recorded_on;
  std::map<std::string, std::string> libraries;
  Table<ComponentId, Component> components;
  Table<ModuleId, Module> modules;
  Table<TensorId, Tensor> tensors;
  Table<KernelId, Kernel> kernels;
  Table<PassId, Pass> passes;
  std::vector<Stage> stages;  // never empty
  // The stage that --steps stretches: the denoiser's, else the one with most passes, then most FLOPs.
  std::size_t repeated_stage = 0;
  // How many of its passes make one steady period: 2 where guidance alternates two kinds of pass.
  std::size_t period = 1;
  // With two denoisers: how many steps the first takes of a run of 1, 2, 3, ... steps. May be empty.
  std::vector<std::int64_t> first_denoiser_steps;
  std::shared_ptr<const Compilation> compilation;  // none: eager, and nothing observed
  std::map<std::string, std::string> settings;     // the shape options behind it, such as height: 1024
  std::vector<std::string> assumptions;            // what was assumed and not recorded, as sentences
  std::shared_ptr<const Drawing> drawing;          // where its passes were drawn at random
  std::shared_ptr<const RunOrigin> run;            // where it comes from a run file or a trace
  std::shared_ptr<const Decoder> decoder;          // where it generates text
  std::shared_ptr<const Mixture> mixture;          // where routers choose among experts
};

// Sets `repeated_stage` and `period` from the stages.
void find_repeated_stage(Workload& workload);

// Makes the repeated stage `steps` passes long in every call, cutting it or continuing its steady period.
void set_steps(Workload& workload, std::int64_t steps);

// Runs all the stages `calls` times in a row, as repeated calls of a pipeline do. `repeated_stage` becomes
// that of the last call, which is the steadiest.
void set_calls(Workload& workload, std::int64_t calls);

// One component alone, as a bare module, with its stages.
Workload select_component(const Workload& workload, std::string_view name);

// The component's distinct passes, those that --steps has cut off included.
std::vector<PassId> every_pass_of(const Workload& workload, ComponentId component);

struct Totals {
  std::int64_t parameters = 0;    // elements, shared storage counted once
  std::int64_t tensors = 0;       // parameter tensors
  Bytes weight_bytes;             // parameters and buffers, shared storage counted once
  std::int64_t matmul_flops = 0;  // matmul, convolution and attention of one pass
};
Totals totals(const Workload& workload, ComponentId component);
Totals totals(const Workload& workload);  // summed over components

}  // namespace offsim
