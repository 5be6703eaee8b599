#include "offsim/sim/engine/event_device.hpp"
#include "offsim/sim/memory/caching_allocator.hpp"
#include "support/catch.hpp"

using namespace offsim;

TEST_CASE("the two directions overlap only with two copy engines") {
  const auto [engines, total] = GENERATE(table<int, int>({{2, 7}, {1, 12}}));
  const Workload workload;
  const Program program{.streams = {"compute", "first", "second"}};
  Tracer tracer(workload, program);
  EventDevice device(program, {.copy_engines = engines}, tracer);
  device.run(StreamId(1), Work::Upload, Nanoseconds(5), {});
  device.run(StreamId(2), Work::Download, Nanoseconds(7), {});
  device.drain();
  CHECK(device.now() == Nanoseconds(total));
}

TEST_CASE("a copy that waits for an event does not hold up a later one on another stream") {
  const Workload workload;
  const Program program{.streams = {"compute", "first", "second"}};
  Tracer tracer(workload, program);
  EventDevice device(program, {}, tracer);
  device.run(kComputeStream, Work::Kernel, Nanoseconds(10), {});
  device.hold(StreamId(1), device.end_of(kComputeStream));
  device.run(StreamId(1), Work::Upload, Nanoseconds(5), {});
  device.run(StreamId(2), Work::Upload, Nanoseconds(12), {});
  device.advance_until(device.end_of(StreamId(2)));
  CHECK(device.now() == Nanoseconds(12));
  device.drain();
  CHECK(device.now() == Nanoseconds(17));
}

// The sizes are kSmallBuffer, kLargeBuffer and kRoundLarge of PyTorch's allocator.
TEST_CASE("segments are 2 MiB for small tensors, 20 MiB for middling ones, and rounded for large ones") {
  CHECK(CachingAllocator::segment_for(Bytes(1)) == kMiB * 2);
  CHECK(CachingAllocator::segment_for(kMiB) == kMiB * 2);
  CHECK(CachingAllocator::segment_for(kMiB + Bytes(1)) == kMiB * 20);
  CHECK(CachingAllocator::segment_for(kMiB * 11) == kMiB * 12);
}

TEST_CASE("a freed block serves its own stream only, and merges with its free neighbours") {
  CachingAllocator cache(2);
  const BlockId first = cache.take_from_new_segment(kMiB * 6, kComputeStream);
  const BlockId second = cache.take_cached(kMiB * 6, kComputeStream).value();
  const BlockId third = cache.take_cached(kMiB * 7, kComputeStream).value();
  CHECK(cache.size_of(third) == kMiB * 8);  // a tail of 1 MiB is not worth keeping

  cache.give_back(first);
  cache.give_back(third);
  CHECK_FALSE(cache.take_cached(kMiB * 2, StreamId(1)));
  CHECK_FALSE(cache.take_cached(kMiB * 9, kComputeStream));
  CHECK(cache.release_free_segments().empty());

  cache.give_back(second);
  CHECK(cache.release_free_segments() == std::vector{kMiB * 20});
  CHECK_FALSE(cache.take_cached(kMiB * 2, kComputeStream));
}
