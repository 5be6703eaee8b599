#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/core/json.hpp"
#include "offsim/workloads/workload.hpp"

// What torch.compile does to a workload. docs/compile.md describes the model.
namespace offsim {

enum class CompileEventKind : std::uint8_t { Compile, Recompile, GraphBreak, EagerFallback, HostSync };
inline constexpr std::array<std::string_view, 5> kCompileEventNames{"compile", "recompile", "graph_break",
                                                                    "eager_fallback", "host_sync"};

// Something that the recorder saw in real compiled passes.
struct CompileEvent {
  CompileEventKind kind = CompileEventKind::Compile;
  std::string component;             // empty where unknown
  std::optional<std::string> layer;  // a module's name, which is empty for the root
  std::string place;                 // file and line
  std::string reason;
  std::int64_t count = 1;
  Nanoseconds time;  // spent compiling
};

struct CompileObservations {
  std::int64_t passes = 0;
  std::vector<CompileEvent> events;
};

enum class CompileMode : std::uint8_t { Eager, Regional, Full };
// torch.compile's dynamic=None, True and False. Automatic turns dynamic at the first change.
enum class CompileShapes : std::uint8_t { Automatic, Dynamic, Static };

struct CompileSettings {
  CompileMode mode = CompileMode::Eager;
  std::vector<std::string> components;  // none: the repeated stage's
  std::vector<std::string> blocks;      // the classes that Regional compiles; none: the repeated blocks
  bool fullgraph = false;
  CompileShapes shapes = CompileShapes::Automatic;
  bool warm = false;  // everything was compiled before the run
  // What the user measured: the first compilation, and one pass without offloading.
  std::optional<Nanoseconds> compile_time;
  std::optional<Nanoseconds> eager_step;
  std::optional<Nanoseconds> compiled_step;
};

// As a run file keeps them.
Json compile_settings_json(const CompileSettings& settings);
CompileSettings read_compile_settings(const JsonValue& json);

// What a compiled kernel was made from.
struct KernelOrigin {
  std::int64_t operators = 0;
  std::uint64_t code = 0;   // a hash of its operators and the sizes of their weights
  std::uint64_t shape = 0;  // a hash of their shapes
};

struct Compilation {
  std::optional<CompileObservations> observed;

  CompileSettings settings;
  std::set<ComponentId> components;
  std::set<ModuleId> regions;         // the modules that torch.compile is called on
  std::size_t first_kernel = 0;       // the workload's kernels from this one on were made by compiling
  std::vector<KernelOrigin> origins;  // one for each of them
  double launch_share = 1;            // of an eager launch's host time
  std::vector<std::string> notes;
  std::shared_ptr<const Workload> eager;  // what compiling is compared with
};

// Reads what a recording observed in its compiled passes.
void read_compilation(const JsonValue& recording, Workload& workload);

// The observations about this workload's components; none if it has no compiled passes.
std::optional<CompileObservations> observed_compilation(const Workload& workload);

// Fuses the kernels of the compiled modules. Lowering then adds the graph breaks and the warm-up.
// It must be the last change to the workload's kernels and passes.
void compile_workload(Workload& workload, const CompileSettings& settings);

bool is_compiled(const Workload& workload);
const Workload& eager_workload(const Workload& workload);  // itself, unless it is compiled

// Null for a kernel that runs eagerly.
const KernelOrigin* compiled_origin(const Workload& workload, KernelId kernel);
// What launching the kernel costs the host, as a share of Machine::launch_cost.
double launch_share(const Workload& workload, KernelId kernel);

inline std::uint64_t mix_hash(std::uint64_t hash, std::uint64_t value) {
  constexpr std::uint64_t kOddGoldenRatio = 0x9e3779b97f4a7c15;
  hash = (hash ^ value) * kOddGoldenRatio + 1;
  return hash ^ (hash >> 32);
}

}  // namespace offsim
