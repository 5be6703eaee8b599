#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "offsim/schedules/language/expert_runner.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/workloads/language/ggml_memory.hpp"

// A schedule given as a place for each weight. As in ggml's scheduler, a kernel runs where its weights or
// its cache are, and one with neither runs on the GPU unless both of its neighbours run on the CPU.
namespace offsim {

enum class Placing : std::uint8_t {
  Resident,
  Streamed,  // uploaded for each kernel that reads it, and dropped afterwards
  Cpu,
  OverLink,  // the GPU reads it in pinned memory
  Cached,    // an expert's: Placement::run_experts decides
};

// How the prompt, or the decoding, is run. A change of phase frees and uploads what differs.
struct Phase {
  Table<TensorId, Placing> placings;
  Bytes stream_buffer;  // device memory for streamed weights; raised to what the largest kernel needs
  // Uploads run beside the kernels, as far ahead as the buffer allows, so a router's choice comes too late
  // for them. Otherwise each comes just before its kernel, and takes only the chosen experts.
  bool streams_ahead = false;
  // A cache on the host is uploaded for its attention. None: where the layer's weights are streamed, as in
  // ggml.
  std::optional<bool> uploads_caches;
  Bytes expert_pool;  // device memory for cached experts
  // Held throughout, in place of the passes' activations. Streamed weights lie in it if it has room.
  std::optional<Bytes> working_memory;
};

// A key-value cache that is allocated whole in the set-up.
struct PlacedCache {
  Bytes bytes;
  bool on_host = false;  // its kernels then run on the CPU, but see Phase::uploads_caches
};

struct Placement {
  Phase prefill;
  Phase decode;  // and every stage of a workload without a Decoder
  // If set, a batch of at least this many tokens follows `prefill` and a smaller one `decode`, whatever the
  // stage. Both must then have the same resident weights and sizes of memory.
  std::optional<std::int64_t> prefill_from;
  // If set, the passes are ggml's and the host is native, whatever the workload's own passes. A prompt is
  // then cut into batches of this many tokens.
  std::optional<std::int64_t> micro_batch;
  CacheTypes cache_types;           // in those passes
  std::vector<PlacedCache> caches;  // for each layer; empty: they grow on the device, as in the passes
  // Of weights that are not resident. Disk leaves them where loading put them, as a rule in a mapped file.
  Place home = Place::PinnedPacked;
  std::map<TensorId, Place> other_homes;
  bool pins_handover = true;  // the buffer through which the GPU and the CPU pass activations
  // Kernels on the GPU read a copy of their own of these, whatever their placing: a tied output projection.
  std::vector<TensorId> duplicated;
  Bytes other_host_memory;  // that the runtime holds throughout

  // For layers with a Cached tensor. `set_up_experts` is called whenever the pool is new and empty.
  std::function<void(ExpertRunner&)> set_up_experts;
  std::function<void(ExpertRunner&)> run_experts;
};

// Every weight resident in both phases.
Placement all_resident(const Workload& workload);

// For the target's component.
Hooks placed_hooks(const Target& target, Placement placement);

// The same without a policy, for a workload of one component.
Program lower_placement(const Workload& workload, const Placement& placement);

}  // namespace offsim
