// The entry point for CUDA_INJECTION64_PATH: starts CUPTI and feeds its buffers to the journal.

#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "activity_decoder.hpp"
#include "process_journal.hpp"

namespace offsim::inject {
namespace {

using journal::Note;

// While the GPU is busy CUPTI returns only full buffers, so this bounds what a kill loses:
// about 4,000 launches, at 216 bytes for a kernel and 40 for its call.
constexpr std::size_t kBufferBytes = 1 << 20;
constexpr std::chrono::seconds kLongestWaitAtExit{2};
constexpr std::chrono::milliseconds kPollPeriodAtExit{5};
constexpr CUpti_CallbackId kMostFunctions = 2048;  // a newer CUPTI knows more than our headers do

struct Session {
  const Cupti cupti = load_cupti();
  std::mutex decoder_mutex;  // buffers arrive on CUPTI's worker and on any thread that flushes
  ActivityDecoder decoder{cupti};
  std::atomic<int> lent_buffers = 0;
  std::atomic<bool> has_stopped = false;
};

Session* session = nullptr;  // never destroyed: CUPTI calls back while the process exits

void report(std::string_view problem) { ProcessJournal::get().note(Note::Problem, problem); }

// For calls without which the rest of the recording is still worth having.
bool check_and_report(CUptiResult result, std::string_view call) {
  if (result != CUPTI_SUCCESS) report(session->cupti.failure(result, call));
  return result == CUPTI_SUCCESS;
}

void CUPTIAPI lend_buffer(std::uint8_t** buffer, std::size_t* size, std::size_t* most_records) {
  *buffer = static_cast<std::uint8_t*>(std::aligned_alloc(ACTIVITY_RECORD_ALIGNMENT, kBufferBytes));
  *size = *buffer != nullptr ? kBufferBytes : 0;  // without one, CUPTI counts the records as dropped
  *most_records = 0;
  if (*buffer != nullptr) ++session->lent_buffers;
}

void decode(std::uint8_t* buffer, std::size_t valid_bytes) {
  const std::lock_guard lock(session->decoder_mutex);
  ProcessJournal::get().add_encoded(session->decoder.decode(buffer, valid_bytes));
}

void CUPTIAPI take_buffer(CUcontext, std::uint32_t, std::uint8_t* buffer, std::size_t,
                          std::size_t valid_bytes) {
  if (buffer == nullptr) return;
  decode(buffer, valid_bytes);
  std::free(buffer);
  --session->lent_buffers;
}

void flush(std::uint32_t flags) {
  if (session->has_stopped) return;
  if (!check_and_report(session->cupti.flush_all(flags), "cuptiActivityFlushAll"))
    session->has_stopped = true;
}

// A plain flush keeps a buffer until its work is done, so polling waits for the GPU. Synchronising
// would add calls to the trace, and hang on a kernel that never ends.
void drain() {
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitAtExit;
  for (flush(0); session->lent_buffers > 0 && !session->has_stopped; flush(0)) {
    if (std::chrono::steady_clock::now() > deadline) break;
    std::this_thread::sleep_for(kPollPeriodAtExit);
  }
  flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  if (session->has_stopped) return;
  decode(nullptr, 0);  // collects the last count of dropped records
  if (session->lent_buffers > 0)
    report("CUPTI kept some records; another profiler in the program may have taken them");
}

void CUPTIAPI on_callback(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  if (domain == CUPTI_CB_DOMAIN_STATE && id == CUPTI_CBID_STATE_FATAL_ERROR) {
    session->has_stopped = true;  // CUPTI detaches itself after this callback
    const char* message = static_cast<const CUpti_StateData*>(data)->notification.message;
    report(std::string("CUPTI stopped recording: ") + (message != nullptr ? message : "it gave no reason"));
  } else if (domain == CUPTI_CB_DOMAIN_RUNTIME_API &&
             static_cast<const CUpti_CallbackData*>(data)->callbackSite == CUPTI_API_ENTER) {
    flush(0);  // cudaDeviceReset is about to free the device memory that holds the times
  }
}

// CUpti_SubscriberParams has 32 bytes up to CUPTI 13.1, which rejects any other size, and 40 from 13.2.
// The loaded library decides, and not the headers of the build.
struct SubscriberParameters {
  CUpti_SubscriberParams declared;
  std::array<std::byte, 8> later_fields;  // zero, which allows no second subscriber
};
std::size_t subscriber_parameters_size(std::uint32_t version) { return version < 130200 ? 32 : 40; }

// Subscribing is the only way to learn that another tool has CUPTI, and keeps later ones out.
void subscribe(const Cupti& cupti) {
  std::array<char, CUPTI_OLD_SUBSCRIBER_NAME_MIN_LEN + 1> other{};
  SubscriberParameters parameters{
      {subscriber_parameters_size(cupti.version), "offsim", other.data(), other.size() - 1}, {}};
  CUpti_SubscriberHandle subscriber = nullptr;
  const CUptiResult result = cupti.subscribe(&subscriber, on_callback, nullptr, &parameters.declared);
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    throw CuptiError(std::string("another profiler is attached (") +
                     (other[0] != 0 ? other.data() : "unnamed") +
                     "), and CUPTI serves only one; run without nsys, ncu, cuda-gdb or torch.profiler");
  }
  if (result != CUPTI_SUCCESS) {
    throw CuptiError(cupti.failure(result, "cuptiSubscribe_v2") + "; check that the driver supports " +
                     cupti.description);
  }
  check_and_report(cupti.enable_callback(1, subscriber, CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR),
                   "cuptiEnableCallback for fatal errors");
  check_and_report(cupti.enable_callback(1, subscriber, CUPTI_CB_DOMAIN_RUNTIME_API,
                                         CUPTI_RUNTIME_TRACE_CBID_cudaDeviceReset_v3020),
                   "cuptiEnableCallback for cudaDeviceReset");
}

// Enables the calls that offsim keeps, or mutes the others. False if there are none or CUPTI refuses one.
bool switch_calls(const Cupti& cupti, CUpti_CallbackDomain domain, bool is_on) {
  const auto enable =
      domain == CUPTI_CB_DOMAIN_RUNTIME_API ? cupti.enable_runtime_api : cupti.enable_driver_api;
  int switched = 0;
  int refused = 0;
  for (CUpti_CallbackId function = 1; function < kMostFunctions; ++function) {
    const char* name = nullptr;
    const bool exists = cupti.get_callback_name(domain, function, &name) == CUPTI_SUCCESS && name != nullptr;
    if (!exists || is_recorded_call(name) != is_on) continue;
    ++(enable(function, is_on ? 1 : 0) == CUPTI_SUCCESS ? switched : refused);
  }
  return switched > 0 && refused == 0;
}

void enable_records(const Cupti& cupti) {
  const auto enable = [&](CUpti_ActivityKind kind, const std::string& what) {
    return check_and_report(cupti.enable(kind), "cuptiActivityEnable for " + what);
  };
  // Plain KERNEL would run kernels one at a time.
  cupti.check(cupti.enable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL), "cuptiActivityEnable for kernels");
  enable(CUPTI_ACTIVITY_KIND_MEMCPY, "copies");
  enable(CUPTI_ACTIVITY_KIND_MEMCPY2, "copies between GPUs");
  enable(CUPTI_ACTIVITY_KIND_MEMSET, "fills");
  enable(CUPTI_ACTIVITY_KIND_SYNCHRONIZATION, "syncs");
  enable(CUPTI_ACTIVITY_KIND_CUDA_EVENT, "events");
  // PyTorch makes several calls such as cudaGetDevice for each launch. With a whole kind enabled,
  // CUPTI still numbers the muted ones, so that is only the fallback.
  const auto enable_calls = [&](CUpti_CallbackDomain domain, CUpti_ActivityKind kind, const char* what) {
    if (!switch_calls(cupti, domain, true) && enable(kind, what)) switch_calls(cupti, domain, false);
  };
  enable_calls(CUPTI_CB_DOMAIN_RUNTIME_API, CUPTI_ACTIVITY_KIND_RUNTIME, "runtime calls");
  // cuBLAS and Triton launch through the driver.
  enable_calls(CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_ACTIVITY_KIND_DRIVER, "driver calls");
}

void start() {
  ProcessJournal& journal = ProcessJournal::get();
  try {
    session = new Session;
    const Cupti& cupti = session->cupti;
    journal.note(Note::Library, cupti.description);
    subscribe(cupti);
    // Both come before any record, so that CUPTI's threads and clock are those of the NVTX hooks.
    cupti.check(cupti.set_thread_id_type(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM), "cuptiSetThreadIdType");
    cupti.check(cupti.register_timestamp_callback([] { return static_cast<std::uint64_t>(now()); }),
                "cuptiActivityRegisterTimestampCallback");
    cupti.check(cupti.register_callbacks(lend_buffer, take_buffer), "cuptiActivityRegisterCallbacks");
    enable_records(cupti);
    journal.attach({[] { flush(0); }, drain});
  } catch (const CuptiError& error) {
    journal.note(Note::CannotRecord, error.what());
    // Now, since the program may run for a long time before offsim reads the journal.
    std::fprintf(stderr, "offsim: process %d runs unrecorded: %s\n", getpid(), error.what());
  }
}

}  // namespace
}  // namespace offsim::inject

// The driver calls this from cuInit. It always succeeds, so that the program runs on regardless.
extern "C" int InitializeInjection() {
  static std::atomic_flag has_started;
  if (offsim::inject::is_recording() && !has_started.test_and_set()) offsim::inject::start();
  return 1;
}
