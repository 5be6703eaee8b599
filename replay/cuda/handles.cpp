#include "offsim/replay/cuda/handles.hpp"

#include <fmt/format.h>

#include <cstdio>

#include "offsim/core/units.hpp"
#include "offsim/replay/backend.hpp"

namespace offsim::cuda {
namespace {

void check_allocation(cudaError_t status, std::string_view call, std::int64_t bytes) {
  if (status != cudaSuccess) check(status, fmt::format("{} of {}", call, format_bytes(Bytes(bytes))));
}

}  // namespace

void check(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or the next launch would report this error as its own
  const std::string message = fmt::format("{} failed: {}", call, cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw AllocationRefused(message);
  throw std::runtime_error(message);
}

void check(cublasStatus_t status, std::string_view call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string message = fmt::format("{} failed: {}", call, cublasLtGetStatusString(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw AllocationRefused(message);
  throw std::runtime_error(message);
}

void report_failed_release(int status) noexcept {
  std::fprintf(stderr, "warning: releasing a CUDA resource failed with status %d\n", status);
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  return Stream(stream);
}

Event make_event(bool timed) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, timed ? cudaEventDefault : cudaEventDisableTiming),
        "cudaEventCreateWithFlags");
  return Event(event);
}

DeviceBlock make_device_block(std::int64_t bytes) {
  void* block = nullptr;
  if (bytes > 0) check_allocation(cudaMalloc(&block, bytes), "cudaMalloc", bytes);
  return DeviceBlock(static_cast<std::byte*>(block));
}

PinnedBlock make_pinned_block(std::int64_t bytes) {
  void* block = nullptr;
  check_allocation(cudaHostAlloc(&block, bytes, cudaHostAllocDefault), "cudaHostAlloc", bytes);
  return PinnedBlock(static_cast<std::byte*>(block));
}

void record(const Event& event, cudaStream_t stream) {
  check(cudaEventRecord(event.get(), stream), "cudaEventRecord");
}

void synchronize(cudaStream_t stream) { check(cudaStreamSynchronize(stream), "cudaStreamSynchronize"); }

double seconds_between(const Event& from, const Event& to) {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, from.get(), to.get()), "cudaEventElapsedTime");
  return milliseconds / 1e3;
}

}  // namespace offsim::cuda
