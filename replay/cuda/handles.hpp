#pragma once

#include <cublasLt.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>

namespace offsim::cuda {

// Lack of memory is AllocationRefused, and any other failure a std::runtime_error that names `call`.
void check(cudaError_t status, std::string_view call);
void check(cublasStatus_t status, std::string_view call);

// For destructors, which cannot throw: a failure goes to standard error.
void report_failed_release(int status) noexcept;

template <auto Release>
struct Releaser {
  template <class Pointer>
  void operator()(Pointer handle) const noexcept {
    if (const int status = Release(handle); status != 0) report_failed_release(status);
  }
};

template <class Pointer, auto Release>
using Handle = std::unique_ptr<std::remove_pointer_t<Pointer>, Releaser<Release>>;

using Stream = Handle<cudaStream_t, cudaStreamDestroy>;
using Event = Handle<cudaEvent_t, cudaEventDestroy>;
using DeviceBlock = Handle<std::byte*, cudaFree>;
using PinnedBlock = Handle<std::byte*, cudaFreeHost>;

Stream make_stream();
Event make_event(bool timed);
DeviceBlock make_device_block(std::int64_t bytes);  // empty for 0 bytes
PinnedBlock make_pinned_block(std::int64_t bytes);

void record(const Event& event, cudaStream_t stream);
void synchronize(cudaStream_t stream);
double seconds_between(const Event& from, const Event& to);

}  // namespace offsim::cuda
