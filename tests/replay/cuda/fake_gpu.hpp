#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <string>

// Controls the stand-in for the CUDA runtime. It refuses what CUDA refuses, and runs queued work in
// an order that CUDA allows and that a careless caller does not expect.
namespace offsim::fake {

enum class Order : std::uint8_t {
  Lazy,         // nothing runs until a wait needs it
  CopiesFirst,  // later streams run at once, and the first only when needed
  KernelsFirst,
  Random,
};

struct Gpu {
  Order order = Order::Lazy;
  unsigned seed = 1;
  int driver_version = CUDART_VERSION;
  int devices = 1;
  int capability = 90;
  std::int64_t memory = std::int64_t{1} << 30;
  std::int64_t pinned_limit = INT64_MAX;
  std::string name = "stand-in GPU";
  std::int64_t failing_call = -1;  // counted from 0; calls that release something never fail
};

void install(const Gpu& gpu);
std::int64_t calls_made();
std::int64_t live_resources();
std::int64_t most_pinned();  // at any time since `install`

// For the other parts of the stand-in.
bool call_fails();
void count_resource(int change);
bool is_device_memory(const void* start, std::int64_t bytes);
void enqueue(cudaStream_t stream, std::function<void()> work);

}  // namespace offsim::fake
