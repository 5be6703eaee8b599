#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "offsim/schedules/program.hpp"
#include "offsim/schedules/recycled_memory.hpp"

namespace offsim {

struct Block {
  BufferId buffer;
  Place place = Place::Device;
};

// A counted reference to an allocated buffer. As in Python, dropping the last one frees it, so
// a policy gets the library's frees by holding what the library holds. Null has no memory behind
// it: a tensor on the meta device, or one whose pages were never touched.
using Storage = std::shared_ptr<const Block>;

inline bool on_device(const Storage& storage) { return storage && storage->place == Place::Device; }
inline BufferId buffer_of(const Storage& storage) { return storage ? storage->buffer : BufferId(); }

// A buffer that holds the tensors, and is named after them.
Buffer buffer_for(const Workload& workload, std::span<const TensorId> tensors, Place place);

// All that decides a pass's operations, besides the pass itself. Equal states mean a cycle.
using State = std::vector<std::int64_t>;

// Collects a Program's operations. It must outlive every Storage that it gives out.
// Ids depend only on what is alive, so that equal passes give equal bodies.
class Builder {
 public:
  explicit Builder(const Workload& workload);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  [[nodiscard]] const Workload& workload() const { return workload_; }

  StreamId stream(const std::string& name);  // the same name gives the same stream
  StreamId cpu_stream();
  StreamId reader_stream();
  EventId new_event();
  SlicesId slices(Slices range);       // equal ones get the same id
  KernelId add_kernel(Kernel kernel);  // one that the workload lacks
  [[nodiscard]] const Kernel& kernel(KernelId id) const { return kernel_of(workload_, program_, id); }
  void mark_native() { program_.native = true; }
  void mark_uncached(BufferId file) { program_.buffers[file].is_uncached = true; }
  void mark_in_pytorch() { program_.in_pytorch = true; }
  void tally_experts(std::int64_t read, std::int64_t present);  // see Body
  void note(std::string text);
  void mark_looked_ahead();
  // For a runtime that runs other steps than the recorded ones, such as a decoding in tiles.
  void replace_pass(PassId id, Pass pass) { replaced_.insert_or_assign(id, std::move(pass)); }
  [[nodiscard]] const Pass& pass(PassId id) const {
    return replaced_.contains(id) ? replaced_.at(id) : workload_.passes[id];
  }

  template <class Operation>
  void emit(const Operation& op) {
    body_.ops.emplace_back(op);
  }
  void work(op::HostWork amount);
  void launch(KernelId kernel, std::span<const Read> reads, StreamId stream = kComputeStream);
  BufferId declare(Buffer buffer);  // the caller emits its Allocate and Free
  BufferId activation(std::int32_t slot, Bytes bytes);

  Storage loaded(TensorId tensor);  // where the tensor is before anything runs
  // How the runtime loads a component. Without any of these calls, it starts as copies in pageable memory.
  void load_mapped(ComponentId id);      // its tensors view the checkpoint, unless loading converts them
  void load_as_stored(ComponentId id);   // they view a file that holds them in the workload's types
  void load_pretrained(ComponentId id);  // as from_pretrained: mapped, or quantised on the device
  void load_resident(ComponentId id);    // likewise, for weights that then stay on the device
  // By from_pretrained, but for a schedule of offsim's own, which can ask for device_map="cpu".
  void load_on_host(ComponentId id);
  Storage allocate(const std::vector<TensorId>& tensors, Place place, StreamId pool = kComputeStream);
  Storage upload(const Storage& source, StreamId stream, bool blocking);
  Storage download(const Storage& source, bool blocking);
  Storage host_copy(const Storage& source, const std::vector<TensorId>& tensors, Place place);
  Storage pin(const Storage& source);  // Tensor.pin_memory()

  void describe(State& state) const;
  Body take_body();
  Program take_program() { return std::move(program_); }  // without its set-up, bodies and stages

 private:
  struct OwnedBlock;
  struct BufferUse {
    bool alive = false;
    Place place = Place::Device;
    TensorId sole_tensor;  // none if it holds several
    BufferId next;         // the next one declared that starts with the same tensor
  };
  using Activation = std::pair<std::int32_t, Bytes>;  // its slot and size
  struct ActivationHash {
    std::size_t operator()(const Activation& key) const noexcept {
      return static_cast<std::size_t>(key.second.count()) * 31 + static_cast<std::size_t>(key.first);
    }
  };

  void map_tensors(const Component& component);
  Storage acquire(std::span<const TensorId> tensors, Place place);
  Storage copy(const Storage& source, Place place, StreamId stream, bool blocking);

  const Workload& workload_;
  Program program_;
  Body body_;
  RecycledMemory blocks_;
  std::map<PassId, Pass> replaced_;
  Table<BufferId, BufferUse> uses_;
  Table<TensorId, BufferId> first_buffers_;  // that start with the tensor
  std::unordered_map<Activation, BufferId, ActivationHash> activations_;
  std::map<Slices, SlicesId> slices_;
};

}  // namespace offsim
