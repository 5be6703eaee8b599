#include "cupti_library.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

namespace offsim::inject {
namespace {

// Within a major version, a newer CUPTI only adds fields to the end of its records.
constexpr std::uint32_t kVersionsPerMajor = 10000;
constexpr std::uint32_t kMajor = CUPTI_API_VERSION / kVersionsPerMajor;
constexpr int kOldestDriver = kMajor * 1000;
constexpr int kOpenMode = RTLD_NOW | RTLD_LOCAL;

std::vector<std::string> places_to_try(const std::string& name) {
  std::vector<std::string> places{name};
  const char* home = std::getenv("CUDA_HOME");
  const std::string toolkit = home != nullptr ? home : "/usr/local/cuda";
  for (const char* folder : {"/lib64/", "/extras/CUPTI/lib64/"}) {
    places.push_back(std::string(toolkit).append(folder).append(name));
  }
  places.push_back(OFFSIM_CUPTI_FOLDER "/" + name);
  return places;
}

void* open_library() {
  const std::string name = "libcupti.so." + std::to_string(kMajor);
  if (void* loaded = dlopen(name.c_str(), kOpenMode | RTLD_NOLOAD)) return loaded;
  if (const char* chosen = std::getenv("OFFSIM_CUPTI")) {
    if (void* library = dlopen(chosen, kOpenMode)) return library;
    throw CuptiError(std::string("OFFSIM_CUPTI cannot be loaded: ") + dlerror());
  }
  for (const std::string& place : places_to_try(name)) {
    if (void* library = dlopen(place.c_str(), kOpenMode)) return library;
  }
  throw CuptiError(name +
                   " is not in the program, the library path or the CUDA Toolkit; install it (pip package "
                   "nvidia-cuda-cupti) and set OFFSIM_CUPTI to the file");
}

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (function == nullptr) throw CuptiError(std::string("the CUPTI library is unusable: ") + dlerror());
}

// From 13.2 on, CUPTI first looks up each of its functions in the driver. Where that fails, 13.2 overflows
// the stack, even in cuptiGetVersion. So the version is told by a function that came with it.
void require_driver_for(void* library) {
  if (dlsym(library, "cuptiActivityGetStructSize") == nullptr) return;
  void* driver = dlopen("libcuda.so.1", kOpenMode);
  const auto entry = [&](const char* name) { return driver != nullptr ? dlsym(driver, name) : nullptr; };
  const auto get_version = reinterpret_cast<decltype(&cuDriverGetVersion)>(entry("cuDriverGetVersion"));
  int version = 0;
  if (entry("cuGetExportTable") == nullptr || get_version == nullptr ||
      get_version(&version) != CUDA_SUCCESS || version < kOldestDriver) {
    throw CuptiError("this CUPTI needs an NVIDIA driver for CUDA " + std::to_string(kMajor) +
                     ", and there is none; try nvidia-smi");
  }
}

void read_version(Cupti& cupti, void* library) {
  decltype(&cuptiGetVersion) get_version = nullptr;
  find(library, "cuptiGetVersion", get_version);
  cupti.check(get_version(&cupti.version), "cuptiGetVersion");
  Dl_info place{};
  const bool is_known = dladdr(reinterpret_cast<void*>(get_version), &place) != 0;
  cupti.description =
      "CUPTI " + std::to_string(cupti.version) + " (" + (is_known ? place.dli_fname : "?") + ")";
  if (cupti.version / kVersionsPerMajor != kMajor) {
    throw CuptiError(cupti.description + " is not from CUDA " + std::to_string(kMajor) +
                     ", whose records this offsim reads; set OFFSIM_CUPTI to one that is");
  }
}

}  // namespace

std::string Cupti::failure(CUptiResult result, std::string_view call) const {
  const char* name = nullptr;
  if (get_result_string(result, &name) != CUPTI_SUCCESS || name == nullptr) name = "an unknown error";
  return std::string(call) + " failed: " + name + " (" + std::to_string(result) + ")";
}

void Cupti::check(CUptiResult result, std::string_view call) const {
  if (result != CUPTI_SUCCESS) throw CuptiError(failure(result, call));
}

Cupti load_cupti() {
  void* library = open_library();
  require_driver_for(library);
  Cupti cupti;
  find(library, "cuptiGetResultString", cupti.get_result_string);
  read_version(cupti, library);
  find(library, "cuptiGetCallbackName", cupti.get_callback_name);
  find(library, "cuptiSubscribe_v2", cupti.subscribe);
  find(library, "cuptiEnableCallback", cupti.enable_callback);
  find(library, "cuptiSetThreadIdType", cupti.set_thread_id_type);
  find(library, "cuptiActivityRegisterTimestampCallback", cupti.register_timestamp_callback);
  find(library, "cuptiActivityRegisterCallbacks", cupti.register_callbacks);
  find(library, "cuptiActivityEnable", cupti.enable);
  find(library, "cuptiActivityEnableRuntimeApi", cupti.enable_runtime_api);
  find(library, "cuptiActivityEnableDriverApi", cupti.enable_driver_api);
  find(library, "cuptiActivityFlushAll", cupti.flush_all);
  find(library, "cuptiActivityGetNextRecord", cupti.get_next_record);
  find(library, "cuptiActivityGetNumDroppedRecords", cupti.get_num_dropped_records);
  return cupti;
}

}  // namespace offsim::inject
