// Stands in for CUPTI. It keeps the rules on which the recorder relies: one subscriber, whose parameters
// have the size of the version, a buffer held back while its work runs, and no times for work that a forced
// flush cuts short. DOUBLE_CUPTI_VERSION and DOUBLE_CUPTI_DROPPED set what it reports, and
// DOUBLE_CUPTI_WHOLE_KINDS makes it refuse to enable single calls.

#include <cupti.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

#include "pretend.hpp"

namespace {

std::mutex mutex;
const char* subscriber_name = nullptr;
CUpti_TimestampCallbackFunc read_clock = nullptr;
CUpti_BuffersCallbackRequestFunc request = nullptr;
CUpti_BuffersCallbackCompleteFunc complete = nullptr;
std::set<CUpti_ActivityKind> enabled;
std::set<CUpti_CallbackId> enabled_calls;
bool has_system_thread_ids = false;

std::uint8_t* held = nullptr;
std::size_t capacity = 0, used = 0;
CUpti_ActivityKernel10* running = nullptr;
int flushes_until_done = 0;
std::uint32_t last_correlation = 0;

std::uint32_t setting(const char* variable, std::uint32_t usual) {
  const char* text = std::getenv(variable);
  return text != nullptr ? std::stoul(text) : usual;
}

template <class Record>
Record* emit(const Record& record) {
  std::size_t most_records = 0;
  if (held == nullptr) request(&held, &capacity, &most_records);
  if (used + sizeof record > capacity) std::abort();
  void* place = std::memcpy(held + used, &record, sizeof record);
  used += sizeof record;
  return static_cast<Record*>(place);
}

void emit_call(CUpti_CallbackId function) {
  const auto thread = static_cast<std::uint32_t>(has_system_thread_ids ? gettid() : 1);
  ++last_correlation;
  if (!enabled.contains(CUPTI_ACTIVITY_KIND_RUNTIME) && !enabled_calls.contains(function)) return;
  emit(CUpti_ActivityAPI{CUPTI_ACTIVITY_KIND_RUNTIME, function, read_clock(), read_clock(), 0, thread,
                         last_correlation});
}

}  // namespace

void pretend_launch(const char* name, std::uint64_t duration_ns, int flushes) {
  const std::lock_guard lock(mutex);
  if (read_clock == nullptr) return;
  emit_call(CUPTI_RUNTIME_TRACE_CBID_cudaGetDevice_v3020);
  emit_call(CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000);
  if (!enabled.contains(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL)) return;
  CUpti_ActivityKernel10 kernel{CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL};
  kernel.start = read_clock();
  kernel.end = kernel.start + duration_ns;
  kernel.correlationId = last_correlation;
  kernel.name = name;
  running = emit(kernel);
  flushes_until_done = flushes;
}

CUptiResult cuptiActivityFlushAll(std::uint32_t flag) {
  const std::lock_guard lock(mutex);
  if (held == nullptr) return CUPTI_SUCCESS;
  if (flushes_until_done-- > 0) {
    if (flag != CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) return CUPTI_SUCCESS;
    running->start = running->end = CUPTI_TIMESTAMP_UNKNOWN;
  }
  complete(nullptr, 0, held, capacity, used);
  held = nullptr;
  used = 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(std::uint8_t* buffer, std::size_t validBufferSizeBytes,
                                       CUpti_Activity** record) {
  std::uint8_t* next = buffer;
  if (*record != nullptr) {
    const bool is_call = (*record)->kind == CUPTI_ACTIVITY_KIND_RUNTIME;
    next = reinterpret_cast<std::uint8_t*>(*record) +
           (is_call ? sizeof(CUpti_ActivityAPI) : sizeof(CUpti_ActivityKernel10));
  }
  if (next == buffer + validBufferSizeBytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, std::uint32_t, std::size_t* dropped) {
  static std::size_t unreported = setting("DOUBLE_CUPTI_DROPPED", 0);
  *dropped = unreported;
  unreported = 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe_v2(CUpti_SubscriberHandle*, CUpti_CallbackFunc, void*,
                              CUpti_SubscriberParams* pParams) {
  // 13.0.48 to 13.1.115 take 32 bytes only. The headers of 13.2.23 to 13.5.76 ask for 40, of which the
  // 33rd allows other subscribers.
  const bool is_long = setting("DOUBLE_CUPTI_VERSION", CUPTI_API_VERSION) >= 130200;
  if (pParams->structSize != (is_long ? 40 : 32)) return CUPTI_ERROR_INVALID_PARAMETER;
  if (is_long && reinterpret_cast<const char*>(pParams)[32] != 0) return CUPTI_ERROR_NOT_SUPPORTED;
  if (subscriber_name != nullptr) {
    std::strncpy(pParams->oldSubscriberName, subscriber_name, pParams->oldSubscriberSize);
    return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  }
  subscriber_name = pParams->subscriberName;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, std::uint32_t cbid, const char** name) {
  *name = cbid == CUPTI_RUNTIME_TRACE_CBID_cudaGetDevice_v3020      ? "cudaGetDevice_v3020"
          : cbid == CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000 ? "cudaLaunchKernel_v7000"
                                                                    : nullptr;
  return domain == CUPTI_CB_DOMAIN_RUNTIME_API && *name != nullptr ? CUPTI_SUCCESS
                                                                   : CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  enabled.insert(kind);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId cbid, std::uint8_t enable) {
  if (setting("DOUBLE_CUPTI_WHOLE_KINDS", 0) != 0) return CUPTI_ERROR_NOT_SUPPORTED;
  if (enable != 0) enabled_calls.insert(cbid);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc funcBufferRequested,
                                           CUpti_BuffersCallbackCompleteFunc funcBufferCompleted) {
  request = funcBufferRequested;
  complete = funcBufferCompleted;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc funcTimestamp) {
  read_clock = funcTimestamp;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
  has_system_thread_ids = type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetVersion(std::uint32_t* version) {
  *version = setting("DOUBLE_CUPTI_VERSION", CUPTI_API_VERSION);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult, const char**) { return CUPTI_ERROR_INVALID_PARAMETER; }
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId, std::uint8_t) { return CUPTI_SUCCESS; }
CUptiResult cuptiEnableCallback(std::uint32_t, CUpti_SubscriberHandle, CUpti_CallbackDomain,
                                CUpti_CallbackId) {
  return CUPTI_SUCCESS;
}
