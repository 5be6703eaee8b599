// Buffers are built from CUPTI's own structs, and walked by the real library, which needs no GPU for it.

#include <cstring>

#include "activity_decoder.hpp"
#include "offsim/profiler/assemble.hpp"
#include "support/catch.hpp"

namespace offsim::recorded {
namespace {

constexpr std::uint64_t kBase = 1'800'000'000'000'000'001;  // more digits than a double holds
constexpr std::uint32_t kNone = CUPTI_SYNCHRONIZATION_INVALID_VALUE;

struct Buffer {
  std::vector<std::uint64_t> words;

  template <class... Records>
  explicit Buffer(const Records&... records) {
    (add(&records, sizeof records), ...);
  }

  void add(const void* record, std::size_t bytes) {
    const std::size_t start = words.size();
    words.resize(start + bytes / sizeof words[0]);
    std::memcpy(&words[start], record, bytes);
  }
};

Timeline decode(std::vector<Buffer> buffers, const inject::Cupti& cupti = inject::load_cupti()) {
  inject::ActivityDecoder decoder(cupti);
  std::string bytes(journal::kMagic);
  for (Buffer& buffer : buffers) {
    bytes += decoder.decode(reinterpret_cast<std::uint8_t*>(buffer.words.data()),
                            buffer.words.size() * sizeof buffer.words[0]);
  }
  journal::append(bytes, journal::End{1});
  return assemble_run({journal::parse_journal(bytes, "test")});
}

template <class Record>
Record timed(CUpti_ActivityKind kind, std::uint32_t correlation, std::uint64_t start, std::uint64_t end) {
  Record record{kind};
  record.correlationId = correlation;
  record.start = kBase + start;
  record.end = kBase + end;
  return record;
}

CUpti_ActivityAPI call(CUpti_CallbackId function, std::uint32_t correlation, std::uint64_t start,
                       CUpti_ActivityKind kind = CUPTI_ACTIVITY_KIND_RUNTIME) {
  auto record = timed<CUpti_ActivityAPI>(kind, correlation, start, start + 5);
  record.cbid = function;
  return record;
}

// A newer CUPTI's records are longer than the struct that the decoder reads.
#if CUPTI_API_VERSION >= 130200
using KernelRecord = CUpti_ActivityKernel11;
#else
using KernelRecord = CUpti_ActivityKernel10;
#endif

KernelRecord kernel(const char* name, std::uint32_t correlation, std::uint64_t start, std::uint64_t end) {
  auto record = timed<KernelRecord>(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, correlation, start, end);
  record.name = name;
  record.gridX = 132;
  record.blockZ = 4;
  return record;
}

CUpti_ActivityCudaEvent2 event(std::uint64_t sync_id, std::uint32_t correlation) {
  CUpti_ActivityCudaEvent2 record{CUPTI_ACTIVITY_KIND_CUDA_EVENT, correlation};
  record.streamId = 13;
  record.eventId = 1;
  record.cudaEventSyncId = sync_id;
  return record;
}

CUpti_ActivitySynchronization2 sync(CUpti_ActivitySynchronizationType type, std::uint32_t correlation,
                                    std::uint32_t stream, std::uint64_t sync_id) {
  auto record = timed<CUpti_ActivitySynchronization2>(CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, correlation,
                                                      100 + correlation, 200);
  record.type = type;
  record.streamId = stream;
  record.cudaEventId = 1;
  record.cudaEventSyncId = sync_id;
  return record;
}

TEST_CASE("kernels that arrive out of order and before their calls are sorted and joined to them",
          "[cupti]") {
  const Timeline run =
      decode({Buffer(kernel("_Z4gemmPf", 2, 31, 47), kernel("f", 1, 10, 30)),
              Buffer(call(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, 2, 7, CUPTI_ACTIVITY_KIND_DRIVER),
                     call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, 1, 0))});
  CHECK(run.is_complete());
  REQUIRE(run.kernels.size() == 2);
  CHECK(run.names[run.kernels[0].name] == "f");
  CHECK(run.names[run.calls[run.kernels[0].call].name] == "cudaLaunchKernel");
  CHECK(run.names[run.kernels[1].name] == "gemm(float*)");
  CHECK(run.names[run.calls[run.kernels[1].call].name] == "cuLaunchKernelEx");
  CHECK(run.kernels[1].start == Nanoseconds(31));
  CHECK(run.kernels[1].end == Nanoseconds(47));
  CHECK(run.kernels[1].grid[0] == 132);
  CHECK(run.kernels[1].block[2] == 4);
}

TEST_CASE("a kernel without times is counted and left out, and one of no length is kept", "[cupti]") {
  auto untimed = kernel("untimed", 1, 0, 0);
  untimed.start = untimed.end = CUPTI_TIMESTAMP_UNKNOWN;
  auto unfinished = kernel("unfinished", 2, 5, 0);
  unfinished.end = CUPTI_TIMESTAMP_UNKNOWN;
  const Timeline run = decode({Buffer(untimed, unfinished, kernel(nullptr, 3, 8, 8))});
  CHECK(run.untimed_records == 2);
  CHECK_FALSE(run.is_complete());
  REQUIRE(run.kernels.size() == 1);
  CHECK(run.kernels[0].start == Nanoseconds(0));
  CHECK_FALSE(run.kernels[0].call.valid());
}

TEST_CASE("dropped records are summed, since CUPTI resets its count when it is read", "[cupti]") {
  inject::Cupti cupti = inject::load_cupti();
  cupti.get_num_dropped_records = [](CUcontext, std::uint32_t, std::size_t* dropped) {
    *dropped = 3;
    return CUPTI_SUCCESS;
  };
  const Timeline run = decode({Buffer(kernel("k", 1, 0, 1)), Buffer()}, cupti);
  CHECK(run.dropped_records == 6);
  CHECK_FALSE(run.is_complete());
}

TEST_CASE("an unfinished record ends its buffer, and the loss is reported", "[cupti]") {
  const Timeline run = decode({Buffer(kernel("kept", 1, 0, 1), KernelRecord{}, kernel("lost", 2, 2, 3))});
  CHECK(run.kernels.size() == 1);
  REQUIRE(run.problems.size() == 1);
  CHECK_THAT(run.problems[0], Says("CUPTI_ERROR_INVALID_KIND"));
}

TEST_CASE("a copy keeps its direction, its kinds of memory and a size above 4 GiB", "[cupti]") {
  auto upload = timed<CUpti_ActivityMemcpy6>(CUPTI_ACTIVITY_KIND_MEMCPY, 9, 10, 20);
  upload.runtimeCorrelationId = 1;
  upload.bytes = 5'000'000'000;
  upload.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
  upload.srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
  upload.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  auto batch = timed<CUpti_ActivityMemcpy6>(CUPTI_ACTIVITY_KIND_MEMCPY, 2, 30, 40);
  batch.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
  batch.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
  batch.copyCount = 8;
  auto peer = timed<CUpti_ActivityMemcpyPtoP4>(CUPTI_ACTIVITY_KIND_MEMCPY2, 3, 50, 60);
  peer.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
  auto fill = timed<CUpti_ActivityMemset4>(CUPTI_ACTIVITY_KIND_MEMSET, 4, 70, 80);
  fill.bytes = 64;

  const Timeline run =
      decode({Buffer(upload, batch, peer, fill, call(CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020, 1, 0))});
  REQUIRE(run.copies.size() == 3);
  CHECK(run.copies[0].bytes == Bytes(5'000'000'000));
  CHECK(run.copies[0].direction == Direction::HostToDevice);
  CHECK(run.copies[0].from == Memory::Pinned);
  CHECK(run.copies[0].call == CallId(0));
  CHECK(run.copies[0].count == 1);
  CHECK(run.copies[1].direction == Direction::DeviceToHost);
  CHECK(run.copies[1].to == Memory::Pageable);
  CHECK(run.copies[1].count == 8);
  CHECK(run.copies[2].direction == Direction::Peer);
  CHECK(run.fills.at(0).bytes == Bytes(64));
}

TEST_CASE("each wait on a reused event joins the recording that it waited for", "[cupti]") {
  const Timeline run =
      decode({Buffer(sync(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT, 2, 7, 41),
                     sync(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE, 4, kNone, 42),
                     sync(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE, 5, kNone, kNone)),
              Buffer(event(41, 1), event(42, 3))});
  REQUIRE(run.syncs.size() == 3);
  CHECK(run.syncs[0].kind == SyncKind::StreamWaitsForEvent);
  CHECK(run.syncs[0].event == EventId(0));
  CHECK(run.streams[run.syncs[0].stream].number == 7);
  CHECK(run.streams[run.events[EventId(0)].stream].number == 13);
  CHECK(run.syncs[1].kind == SyncKind::HostWaitsForEvent);
  CHECK(run.syncs[1].event == EventId(1));
  CHECK(run.syncs[2].kind == SyncKind::HostWaitsForDevice);
  CHECK_FALSE(run.syncs[2].stream.valid());
  CHECK_FALSE(run.syncs[2].event.valid());
}

TEST_CASE("a query is not a wait, and one that finds unfinished work is left out", "[cupti]") {
  auto early_call = call(CUPTI_RUNTIME_TRACE_CBID_cudaEventQuery_v3020, 1, 0);
  auto early = sync(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE, 1, kNone, 41);
  early_call.returnValue = cudaErrorNotReady;
  early.returnValue = CUDA_ERROR_NOT_READY;
  const Timeline run =
      decode({Buffer(early_call, early, call(CUPTI_RUNTIME_TRACE_CBID_cudaEventQuery_v3020, 2, 10),
                     sync(CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE, 2, kNone, 41))});
  CHECK(run.calls.size() == 1);
  REQUIRE(run.syncs.size() == 1);
  CHECK(run.syncs[0].kind == SyncKind::Query);
}

TEST_CASE("a runtime call stands for the driver call inside it", "[cupti]") {
  auto outer = call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000, 1, 0);
  outer.end = kBase + 20;
  const auto inner = call(CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, 1, 2, CUPTI_ACTIVITY_KIND_DRIVER);
  const Timeline run = decode({GENERATE(true, false) ? Buffer(inner, outer) : Buffer(outer, inner)});
  REQUIRE(run.calls.size() == 1);
  CHECK(run.names[run.calls[CallId(0)].name] == "cudaLaunchKernel");
}

TEST_CASE("calls that issue work or wait are recorded, and PyTorch's bookkeeping is not", "[cupti]") {
  for (const char* name : {"__cudaLaunchKernel_v13000", "cuLaunchKernelEx", "cudaGraphLaunch_v10000",
                           "cuMemcpyHtoDAsync_v2", "cudaStreamWaitEvent_v3020",
                           "cudaEventRecordWithFlags_v11010", "cuCtxSynchronize_v2", "cudaHostAlloc_v3020"}) {
    CHECK(inject::is_recorded_call(name));
  }
  for (const char* name : {"cudaGetDevice_v3020", "cudaGetLastError_v3020", "cuCtxGetCurrent",
                           "cudaStreamIsCapturing_v10000", "cudaGraphAddMemcpyNode_v10000"}) {
    CHECK_FALSE(inject::is_recorded_call(name));
  }
}

}  // namespace
}  // namespace offsim::recorded
