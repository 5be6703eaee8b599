#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "offsim/replay/host/host_backend.hpp"

namespace offsim {

enum class Lagging : std::uint8_t { CopyStreams, FirstCopyStream, ComputeStream };

// The host back end's copies and kernels in a fixed, extreme order: a lagging stream runs nothing
// until something waits for it, and the others run at once. So a race always has the same winner.
class LaggingBackend : public Backend {
 public:
  explicit LaggingBackend(Lagging lagging, std::optional<Bytes> capacity = std::nullopt)
      : lagging_(lagging), capacity_(capacity) {}

  [[nodiscard]] std::string name() const override { return "lagging"; }
  [[nodiscard]] std::string device() const override { return "a test device"; }
  [[nodiscard]] std::optional<Bytes> device_capacity() const override { return capacity_; }
  BackendModel prepare(const Workload& workload, const Machine& /*target*/) override {
    // On a machine that does everything at once, nothing is slowed down.
    Workload instant = workload;
    for (Kernel& kernel : instant.kernels) kernel.measured = Nanoseconds();
    return inner_->prepare(instant, Machine{});
  }

  std::byte* allocate(Memory memory, Bytes bytes) override {
    if (memory == Memory::Device) peak_device_ = std::max(peak_device_, device_ += bytes);
    ++blocks_;
    return inner_->allocate(memory, bytes);
  }
  void release(Memory memory, std::byte* block, Bytes bytes) noexcept override {
    if (memory == Memory::Device) device_ -= bytes;
    --blocks_;
    std::fill_n(block, bytes.count(), kPoison);  // shows a release that comes too early
    inner_->release(memory, block, bytes);
  }
  [[nodiscard]] Bytes peak_device() const { return peak_device_; }
  [[nodiscard]] int live_blocks() const { return blocks_; }

  void begin_run(int streams) override {
    inner_->begin_run(1);
    streams_.assign(streams, {});
    events_.clear();
  }
  DeviceEvent create_event(bool timed) override {
    events_.emplace_back();
    return inner_->create_event(timed);
  }
  void record(DeviceEvent event, StreamId stream) override {
    enqueue(stream, [this, event] { inner_->record(event, kComputeStream); });
    events_[event] = {stream, streams_[stream].issued};
  }
  void stream_wait(StreamId stream, DeviceEvent event) override {
    enqueue(stream, [this, awaited = events_[event]] { run_until(awaited); });
  }
  void host_wait(DeviceEvent event) override { run_until(events_[event]); }
  void host_wait(StreamId stream) override { run_until({stream, streams_[stream].issued}); }
  bool done(DeviceEvent event) override {
    return streams_[events_[event].stream].run >= events_[event].position;
  }
  Nanoseconds elapsed(DeviceEvent from, DeviceEvent to) override { return inner_->elapsed(from, to); }

  void copy(const Transfer& transfer, StreamId stream) override {
    enqueue(stream, [transfer] { std::copy_n(transfer.from, transfer.bytes.count(), transfer.to); });
  }
  void fill(std::byte* block, Bytes bytes, std::byte value, StreamId stream) override {
    enqueue(stream, [block, bytes, value] { std::fill_n(block, bytes.count(), value); });
    if (value == kPoison) host_wait(stream);  // as early as its waits allow, when it can do the most harm
  }
  void run_on_cpu(std::function<void()> work, Nanoseconds /*length*/, StreamId stream) override {
    enqueue(stream, std::move(work));
  }
  void launch(KernelId kernel, std::span<const WeightView> weights) override {
    enqueue(kComputeStream, [this, kernel, kept = std::vector(weights.begin(), weights.end())] {
      inner_->launch(kernel, kept);
      inner_->host_wait(kComputeStream);
    });
  }
  std::uint64_t output() override { return inner_->output(); }

 private:
  struct Position {
    StreamId stream;
    std::int64_t position = 0;
  };
  struct Stream {
    std::deque<std::function<void()>> queue;
    std::int64_t issued = 0;
    std::int64_t run = 0;
  };

  void enqueue(StreamId stream, std::function<void()> work) {
    streams_[stream].queue.push_back(std::move(work));
    ++streams_[stream].issued;
    if (!lags(stream)) host_wait(stream);
  }
  [[nodiscard]] bool lags(StreamId stream) const {
    if (lagging_ == Lagging::FirstCopyStream) return stream == StreamId(1);
    return (stream == kComputeStream) == (lagging_ == Lagging::ComputeStream);
  }
  void run_until(Position end) {
    for (Stream& stream = streams_[end.stream]; stream.run < end.position; ++stream.run) {
      stream.queue.front()();
      stream.queue.pop_front();
    }
  }

  std::unique_ptr<Backend> inner_ = make_host_backend();
  Lagging lagging_;
  std::optional<Bytes> capacity_;
  Table<StreamId, Stream> streams_;
  Table<DeviceEvent, Position> events_;
  Bytes device_;
  Bytes peak_device_;
  int blocks_ = 0;
};

}  // namespace offsim
