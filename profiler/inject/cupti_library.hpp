#pragma once

#include <cupti.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace offsim::inject {

// The message is one line for the user.
class CuptiError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// CUPTI's functions, found at run time: linking would force our copy on a program that has its own.
struct Cupti {
  std::uint32_t version = 0;
  std::string description;  // version and file

  decltype(&cuptiGetResultString) get_result_string = nullptr;
  decltype(&cuptiGetCallbackName) get_callback_name = nullptr;
  decltype(&cuptiSubscribe_v2) subscribe = nullptr;
  decltype(&cuptiEnableCallback) enable_callback = nullptr;
  decltype(&cuptiSetThreadIdType) set_thread_id_type = nullptr;
  decltype(&cuptiActivityRegisterTimestampCallback) register_timestamp_callback = nullptr;
  decltype(&cuptiActivityRegisterCallbacks) register_callbacks = nullptr;
  decltype(&cuptiActivityEnable) enable = nullptr;
  decltype(&cuptiActivityEnableRuntimeApi) enable_runtime_api = nullptr;
  decltype(&cuptiActivityEnableDriverApi) enable_driver_api = nullptr;
  decltype(&cuptiActivityFlushAll) flush_all = nullptr;
  decltype(&cuptiActivityGetNextRecord) get_next_record = nullptr;
  decltype(&cuptiActivityGetNumDroppedRecords) get_num_dropped_records = nullptr;

  // `cuptiActivityEnable failed: CUPTI_ERROR_UNKNOWN (999)`
  [[nodiscard]] std::string failure(CUptiResult result, std::string_view call) const;
  void check(CUptiResult result, std::string_view call) const;
};

// The copy that the program has loaded; else OFFSIM_CUPTI; else the library path's or a toolkit's.
Cupti load_cupti();

}  // namespace offsim::inject
