#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/schedules/program.hpp"
#include "offsim/workloads/machine.hpp"

namespace offsim {

// An event of the back end. The executor maps a Program's events to these, and adds its own.
using DeviceEvent = Id<struct DeviceEventTag>;

enum class Memory : std::uint8_t { Device, Pinned, Pageable };
enum class Direction : std::uint8_t { Upload, Download };

// What a weight that is absent or freed reads as. It is a NaN in every floating-point type.
inline constexpr std::byte kPoison{0xFF};

// The device or the system refused an allocation. The message has no advice, which is the caller's to add.
class AllocationRefused : public Unavailable {
 public:
  using Unavailable::Unavailable;
};

struct Transfer {
  Direction direction = Direction::Upload;
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  Bytes bytes;         // may be 0
  bool pinned = true;  // the host side
};

// A weight, a range of one, or the start of some state. Blocks are aligned to 256 bytes, but the tensors in
// one block lie back to back, so `data` may have any alignment.
struct WeightView {
  TensorId tensor;  // none: state
  const std::byte* data = nullptr;
  Bytes bytes;             // may be 0
  bool over_link = false;  // it lies in pinned memory
};

// What the simulator needs to predict a back end, measured before any schedule runs.
struct BackendModel {
  // Its launch and copy-call costs are the replayer's. The replayer sets the Python costs to 0.
  Machine machine;
  // By KernelId, each kernel timed alone; they replace Kernel::measured. Empty: keep the workload's.
  std::vector<Nanoseconds> kernel_times;
  double stretch = 1;  // how many times slower than the target the back end runs
  std::vector<std::string> notes;
};

// A device in CUDA's terms. One thread makes every call. Work on a stream runs in order, and in no
// order with other streams but for events. A failure is an exception. tests/replay/contract.hpp
// holds the suite that every implementation passes.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string name() const = 0;    // "host" or "cuda"
  [[nodiscard]] virtual std::string device() const = 0;  // completes "replayed on ..."

  // Readies every kernel of `workload` (plans, scratch memory), which outlives all later launches.
  // `target` is the machine that the user chose: the one to imitate, or this GPU as calibrated.
  virtual BackendModel prepare(const Workload& workload, const Machine& target) = 0;

  // Device memory that the executor may take after `prepare`. None: it comes out of RAM.
  [[nodiscard]] virtual std::optional<Bytes> device_capacity() const = 0;

  // Never asked for 0 bytes. The executor caches blocks, and releases none that queued work uses.
  virtual std::byte* allocate(Memory memory, Bytes bytes) = 0;
  virtual void release(Memory memory, std::byte* block, Bytes bytes) noexcept = 0;
  // Gives the system any released memory that the back end has kept for reuse.
  virtual void trim() {}

  // Starts a run on an idle device: streams 0 to `streams` - 1 exist, earlier events are void, and
  // the output is as if no kernel had run.
  virtual void begin_run(int streams) = 0;

  // Called during timed runs too, so it should recycle the events of earlier runs.
  virtual DeviceEvent create_event(bool timed) = 0;
  // An event may be recorded again. A wait or a query refers to the latest record before it, and
  // the executor makes none before the first.
  virtual void record(DeviceEvent event, StreamId stream) = 0;
  virtual void stream_wait(StreamId stream, DeviceEvent event) = 0;
  virtual void host_wait(DeviceEvent event) = 0;
  virtual void host_wait(StreamId stream) = 0;
  virtual bool done(DeviceEvent event) = 0;
  // Between two timed events that are done.
  virtual Nanoseconds elapsed(DeviceEvent from, DeviceEvent to) = 0;

  // As cudaMemcpyAsync: a pageable copy may hold the caller.
  virtual void copy(const Transfer& transfer, StreamId stream) = 0;
  // Within host memory, and complete on return. Any thread may call it, one at a time.
  virtual void host_copy(std::byte* to, const std::byte* from, Bytes bytes) {
    std::copy_n(from, bytes.count(), to);
  }
  // Fills device memory.
  virtual void fill(std::byte* block, Bytes bytes, std::byte value, StreamId stream) = 0;
  // Never called while the clock of a timed run goes.
  void poison(std::byte* block, Bytes bytes, StreamId stream) { fill(block, bytes, kPoison, stream); }
  // Runs on the compute stream, reads every byte of `weights` when it runs, and folds them into
  // the output. The span itself is valid only during the call.
  virtual void launch(KernelId kernel, std::span<const WeightView> weights) = 0;
  // Calls `work` on some thread of the host, in the stream's order, and holds the stream for at least
  // `length`. It makes no call of the back end but `host_copy`.
  virtual void run_on_cpu(std::function<void()> work, Nanoseconds length, StreamId stream) = 0;

  // A digest of what the kernels of this run computed; the device is idle. It depends on the order
  // of kernels and on each byte that they read, and not on addresses, alignment or timing.
  virtual std::uint64_t output() = 0;

  // By how much the back end's own work has departed from what `prepare` measured, since the last call,
  // as when other programs take the cores. The device is idle. None: the back end cannot tell.
  virtual std::optional<Nanoseconds> take_interference() { return std::nullopt; }

  // Nested ranges on the host thread, for NVTX. Only a traced run names them.
  virtual void push_range(const std::string& /*name*/) {}
  virtual void pop_range() {}
};

}  // namespace offsim
