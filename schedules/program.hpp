#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "offsim/core/timeline.hpp"
#include "offsim/workloads/workload.hpp"

// What the host thread does, in CUDA's terms. The checker, the simulator and the replayer read
// this and know no policy. Ids of modules, tensors and kernels are the Workload's.
namespace offsim {

using BufferId = Id<struct BufferTag>;
using StreamId = Id<struct StreamTag>;
using EventId = Id<struct EventTag>;
using BodyId = Id<struct BodyTag>;
using LabelId = Id<struct LabelTag>;
using TimedId = Id<struct TimedTag>;
using SignalId = Id<struct SignalTag>;
using SlicesId = Id<struct SlicesTag>;

inline constexpr StreamId kComputeStream{0};

enum class Place : std::uint8_t {
  Device,
  Pageable,
  Pinned,        // from PyTorch's host cache: rounded up to a power of two, and kept when freed
  PinnedPacked,  // page-locked once, at its exact size
  Disk,
};

// A range of a tensor that is cut into `of` equal slices, such as its experts or its rows.
struct Slices {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t of = 1;
  auto operator<=>(const Slices&) const = default;
  [[nodiscard]] Bytes share_of(Bytes whole) const { return Bytes(whole.count() / of * count); }
};

enum class Contents : std::uint8_t {
  Listed,    // Buffer::tensors; with none, an activation
  State,     // outlives a pass, and kernels name it when they read or write it: a key-value cache
  Handover,  // an activation on its way between the GPU and the CPU, whose copies Counts leaves out
};

// A logical block of memory, or a file. It can be allocated again after it is freed.
struct Buffer {
  std::string name;
  Place place = Place::Device;
  Bytes bytes;
  std::vector<TensorId> tensors;  // back to back in this order; none in an activation
  // A view: it lies at `offset` in this other buffer, which is alive meanwhile, and takes no memory of its
  // own. On the host, only a view that lies anywhere in a pinned buffer can be one.
  BufferId inside;
  Bytes offset;
  bool anywhere = false;  // the view takes any free place in `inside`, as from a pool, and has no `offset`
  SlicesId slices;        // it holds only this range of its one tensor
  Contents contents = Contents::Listed;
  bool is_uncached = false;  // a file that is opened with O_DIRECT, past the page cache
  bool views_file = false;   // it is pageable, and its pages are the page cache's
};

// Device work whose duration is known, as in a recorded run. It takes its stream and no engine,
// because the duration already holds whatever it lost to work beside it.
struct TimedWork {
  SpanKind kind = SpanKind::Kernel;  // or Upload, Download, DeviceCopy, Fill
  LabelId name;
  Bytes bytes;
  bool pageable = false;
  Nanoseconds duration;
  // It starts no sooner than `latency` after it is issued, than `gap` after the stream's previous
  // work ends (before that end, if negative, but not before its start), and than `not_before`.
  // After a StreamWait it also starts no sooner than the event, plus `gap` if that is positive.
  Nanoseconds latency;
  Nanoseconds gap;
  Nanoseconds not_before;
};

namespace op {

// Markers around a module's own forward. Its hooks' work lies outside them.
struct Enter {
  ModuleId module;
  bool operator==(const Enter&) const = default;
};
struct Exit {
  ModuleId module;
  bool operator==(const Exit&) const = default;
};

// A device buffer comes from the pool of `stream`, and once freed may be reused there at once.
// Pinned memory for another stream than compute is reused at once too. Otherwise the stream means nothing.
struct Allocate {
  BufferId buffer;
  StreamId stream = kComputeStream;
  bool operator==(const Allocate&) const = default;
};
// A host buffer that a queued copy still uses lives until that copy ends.
struct Free {
  BufferId buffer;
  bool operator==(const Free&) const = default;
};
// When freed, the buffer is not reused until all that was queued on `stream` by then has run.
struct RecordStream {
  BufferId buffer;
  StreamId stream;
  bool operator==(const RecordStream&) const = default;
};
struct EmptyCache {
  bool operator==(const EmptyCache&) const = default;
};

// An upload or a download between two buffers of the same tensors or state; the device's one may hold only a
// range. A blocking copy then waits for its stream. A pageable copy holds the host too, but promises no
// order.
struct Copy {
  BufferId from;
  BufferId to;
  StreamId stream = kComputeStream;
  bool blocking = true;
  bool operator==(const Copy&) const = default;
};
// The host thread copies the tensors that both buffers hold. By their places this is pinning
// (to pinned memory), a disk read or a disk write. With a stream, which must be Program::reader_stream, the
// host only queues it there.
struct HostCopy {
  BufferId from;
  BufferId to;
  StreamId stream;
  bool operator==(const HostCopy&) const = default;
};

// Runs on the compute stream or on Program::cpu_stream, and uses Body::reads[first_read, first_read +
// read_count).
struct Launch {
  KernelId kernel;
  std::int32_t first_read = 0;
  std::int32_t read_count = 0;
  StreamId stream = kComputeStream;
  bool operator==(const Launch&) const = default;
};

// A wait refers to the event's latest record before it. With none, the wait is a deadlock hazard.
struct RecordEvent {
  EventId event;
  StreamId stream;
  bool operator==(const RecordEvent&) const = default;
};
struct StreamWait {
  StreamId stream;
  EventId event;
  bool operator==(const StreamWait&) const = default;
};
struct HostWaitEvent {
  EventId event;
  bool operator==(const HostWaitEvent&) const = default;
};
struct HostWaitStream {
  StreamId stream;
  bool by_model = false;  // the model's own sync, which a schedule's counts of waits leave out
  bool operator==(const HostWaitStream&) const = default;
};

// The offloader's Python time, priced by Machine's hook_cost, hook_tensor_cost and parameter_cost.
struct HostWork {
  std::int32_t hooks = 0;
  std::int32_t tensors = 0;
  std::int32_t parameters = 0;
  bool operator==(const HostWork&) const = default;
};

// Issues Program::timed[work], at no cost to the host.
struct Issue {
  TimedId work;
  StreamId stream;
  bool operator==(const Issue&) const = default;
};
// The host thread is busy for a known time. With a label, that shows in a timeline.
struct Delay {
  Nanoseconds duration;
  LabelId label;
  SpanKind kind = SpanKind::HostWork;
  bool operator==(const Delay&) const = default;
};
// One host thread waits until another has passed a point. Each signal is raised once.
struct Signal {
  SignalId signal;
  bool operator==(const Signal&) const = default;
};
struct HostWaitSignal {
  SignalId signal;
  bool operator==(const HostWaitSignal&) const = default;
};

}  // namespace op

using Op =
    std::variant<op::Enter, op::Exit, op::Allocate, op::Free, op::RecordStream, op::EmptyCache, op::Copy,
                 op::HostCopy, op::Launch, op::RecordEvent, op::StreamWait, op::HostWaitEvent,
                 op::HostWaitStream, op::HostWork, op::Issue, op::Delay, op::Signal, op::HostWaitSignal>;

enum class ReadKind : std::uint8_t {
  Local,     // from the memory of the processor that runs the kernel
  OverLink,  // a GPU kernel reads pinned memory in place, from a buffer of one tensor
  Update,    // local, and it also writes: state or a handover
};

struct Read {
  TensorId tensor;  // none for state or a handover
  BufferId buffer;  // none: the tensor is not where the kernel runs
  SlicesId slices;  // none: all that the buffer holds of it
  ReadKind kind = ReadKind::Local;
  bool operator==(const Read&) const = default;
};

// The operations of the set-up or of one pass.
struct Body {
  std::vector<Op> ops;
  std::vector<Read> reads;
  // Where the schedule follows the routers: the experts that it reads, and those that needed no upload or
  // CPU.
  std::int64_t experts_read = 0;
  std::int64_t experts_present = 0;
  bool operator==(const Body&) const = default;
};

struct Repeat {
  BodyId body;
  std::int64_t times = 1;
};

class Schedule;

struct Program {
  std::string schedule;            // canonical spelling, which parses back to the same schedule
  std::vector<std::string> notes;  // what the user should know, such as an option that the runtime overrides
  Table<StreamId, std::string> streams;
  Table<BufferId, Buffer> buffers;
  std::int32_t event_count = 0;
  std::vector<BufferId> loaded;  // pageable buffers or files that hold the model before anything runs
  std::vector<BufferId> mapped;  // those of `loaded` that are pages of a checkpoint, until they are freed
  Bytes loading_device;          // what loading holds on the device at its peak, and frees before the set-up
  Body setup;                    // the device is idle between its end and the first pass
  Table<BodyId, Body> bodies;
  // One list for each of the workload's stages, whose repeats add up to that stage's passes.
  std::vector<std::vector<Repeat>> stages;
  std::vector<Body> threads;              // further host threads, which start with the first pass
  std::vector<std::string> thread_names;  // of the main thread, then of `threads`; may be left out
  std::int32_t signal_count = 0;
  Table<LabelId, std::string> labels;
  Table<TimedId, TimedWork> timed;
  std::string policy;                      // the name of that of the repeated stage, or "plan"
  bool looked_ahead = false;               // the policy asked for the calls still to come
  std::shared_ptr<const Schedule> source;  // to lower again; none where each path has a plan of its own
  StreamId cpu_stream;                     // its kernels run on the CPU, in order; none where there are none
  Table<SlicesId, Slices> slices;
  std::vector<Kernel> kernels;  // its own, whose ids follow the workload's
  bool native = false;          // the host's code is C++; see as_native
  bool in_pytorch = false;      // it is native, but lives in a PyTorch process and has that one's memory
  StreamId reader_stream;       // a thread that does its host copies, in order; none where there are none
};

inline const Kernel& kernel_of(const Workload& workload, const Program& program, KernelId id) {
  const auto index = static_cast<std::size_t>(id.index);
  return index < workload.kernels.size() ? workload.kernels[id]
                                         : program.kernels[index - workload.kernels.size()];
}

}  // namespace offsim
