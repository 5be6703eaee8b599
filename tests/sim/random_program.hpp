#pragma once

#include <array>
#include <random>
#include <vector>

#include "by_hand.hpp"

namespace offsim::by_hand {

// Any operations on any streams, safe or not. Times are a few nanoseconds, so that ties are common.
class RandomProgram {
 public:
  enum class Shape : std::uint8_t {
    Repeating,  // one thread, and many passes of a few bodies
    Threaded,   // up to four threads with signals and timed work, and each body runs once
  };

  // `with_cpu` adds kernels on the CPU and over the link, and ranges of a mapped tensor.
  RandomProgram(std::uint32_t seed, Shape shape, bool with_cpu = false) : random_(seed) {
    for (int kernel = 0; kernel < 3; ++kernel) workload.kernels.add({.measured = Nanoseconds(below(12))});
    program.streams.resize(1 + below(shape == Shape::Threaded ? 4 : 3));
    program.event_count = kEvents;
    for (int index = 0; index < kWeights; ++index) {
      const Bytes bytes = kMB * below(9);
      const TensorId tensor = workload.tensors.add({.bytes = bytes});
      const Place host = below(8) == 0 ? Place::Pageable : Place::Pinned;
      for (const Place place : {Place::Device, host, Place::Disk}) {
        program.setup.ops.emplace_back(
            op::Allocate{program.buffers.add({.place = place, .bytes = bytes, .tensors = {tensor}})});
      }
    }
    if (with_cpu) add_cpu();
    if (shape == Shape::Threaded) program.threads.resize(below(4));
    for (int stage = 0; stage < 2; ++stage) {
      workload.stages.emplace_back();
      program.stages.push_back(shape == Shape::Threaded ? threaded_passes() : repeating_passes());
    }
    choose_machine();
    if (!with_cpu) return;
    for (Body& body : program.bodies) body.reads = reads_;
    for (Body& thread : program.threads) thread.reads = reads_;
    machine.ram_rate.value = 1e15 / (1 + below(3)) * 2;
    machine.map_rate.value = 1e15 * below(2);
    machine.cpu_kernel_latency.value = 1e-9 * below(2) * below(8);
  }

  // Mixes copies by a reader thread, and waits in both directions, into the main thread's operations.
  void add_reader() {
    const StreamId reader = program.reader_stream = program.streams.add("reader");
    machine.ram_rate.value = 1e15 * (1 + below(6));
    machine.host_copy_rate.value = 1e15 / (1 + below(2));
    for (Body& body : program.bodies) {
      for (int count = below(8); count > 0; --count) {
        const BufferId host(3 * below(kWeights) + 1);
        const EventId event(below(kEvents));
        const std::array<Op, 4> choices{op::HostCopy{BufferId(host.index + 1), host, reader},
                                        op::HostCopy{BufferId(3 * below(kWeights) + 1), host, reader},
                                        op::RecordEvent{event, reader}, op::StreamWait{reader, event}};
        const int position = below(body.ops.size() + 1);
        body.ops.insert(body.ops.begin() + position, choices[below(choices.size())]);
      }
    }
  }

  Workload workload;
  Program program;
  Machine machine;

 private:
  static constexpr int kEvents = 3;
  static constexpr int kWeights = 4;

  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }

  void add_cpu() {
    program.cpu_stream = program.streams.add("cpu");
    for (int kernel = 0; kernel < 3; ++kernel) program.kernels.push_back({.bytes = kMB * below(9)});
    const TensorId tensor = workload.tensors.add({.bytes = kMB * 16});
    workload.components.add({.tensors = {tensor}});
    const BufferId mapped =
        program.buffers.add({.place = Place::Pageable, .bytes = kMB * 16, .tensors = {tensor}});
    const SlicesId quarter = program.slices.add({1, 1, 4});
    range_ = program.buffers.add({.bytes = kMB * 4, .tensors = {tensor}, .slices = quarter});
    program.loaded = program.mapped = {mapped};
    reads_ = {{tensor, mapped, quarter}, {TensorId(0), BufferId(1), SlicesId(), ReadKind::OverLink}};
  }

  void add_cpu_operation(std::vector<Op>& ops, StreamId stream) {
    const int kind = below(8);
    if (kind < 5)
      ops.emplace_back(op::Launch{KernelId(3 + below(3)), 0, kind == 0 ? 1 : 0, program.cpu_stream});
    if (kind == 5) ops.emplace_back(op::Launch{KernelId(below(3)), 1, 1});
    if (kind == 6) ops.emplace_back(op::Copy{program.mapped.front(), range_, stream, false});
    if (kind == 7) ops.emplace_back(op::HostWaitStream{program.cpu_stream});
  }

  StreamId gpu_stream() {
    return StreamId(below(program.streams.size() - (program.cpu_stream.valid() ? 1 : 0)));
  }

  std::vector<Repeat> repeating_passes() {
    std::vector<Repeat> pattern;
    const bool host_waits = below(2) == 0;
    for (int kind = below(2); kind >= 0; --kind) {
      Body body;
      for (int count = 2 + below(12); count > 0; --count) add_operation(body.ops, below(host_waits ? 16 : 9));
      pattern.push_back({program.bodies.add(body), 1 + below(3)});
    }
    std::vector<Repeat> repeats;
    for (int turn = 10 + below(20); turn > 0; --turn)
      repeats.insert(repeats.end(), pattern.begin(), pattern.end());
    return repeats;
  }

  // A thread waits only for signals that were added before, so none waits for ever.
  std::vector<Repeat> threaded_passes() {
    std::vector<Repeat> passes;
    const bool has_timed_work = below(3) > 0;
    for (int pass = below(2); pass >= 0; --pass) {
      Body body;
      for (int count = below(40); count > 0; --count) {
        const int thread = below(1 + program.threads.size());
        std::vector<Op>& ops = thread == 0 ? body.ops : program.threads[thread - 1].ops;
        const int kind = below(has_timed_work ? 30 : 24);
        if (kind < 21) add_operation(ops, kind < 16 ? kind : kind - 13);  // copies and events twice as often
        if (kind == 21) ops.emplace_back(op::Delay{Nanoseconds(below(10))});
        if (kind == 22) ops.emplace_back(op::Signal{SignalId(program.signal_count++)});
        if (kind == 23 && program.signal_count > 0)
          ops.emplace_back(op::HostWaitSignal{SignalId(below(program.signal_count))});
        if (kind > 23) ops.emplace_back(op::Issue{timed_work(), gpu_stream()});
      }
      passes.push_back({program.bodies.add(body)});
    }
    return passes;
  }

  TimedId timed_work() {
    constexpr std::array kKinds{SpanKind::Kernel, SpanKind::Upload, SpanKind::Download};
    return program.timed.add({.kind = kKinds[below(kKinds.size())],
                              .duration = Nanoseconds(below(12)),
                              .latency = Nanoseconds(below(8) - 3),
                              .gap = Nanoseconds(below(8) - 4),
                              .not_before = Nanoseconds(below(6) == 0 ? below(100) : 0)});
  }

  void add_operation(std::vector<Op>& ops, int kind) {
    const StreamId stream = gpu_stream();
    if (program.cpu_stream.valid() && below(2) == 0) add_cpu_operation(ops, stream);
    const EventId event(below(kEvents));
    const BufferId device(3 * below(kWeights));
    const BufferId host(device.index + 1);
    const auto add = [&](const auto&... more) { (ops.emplace_back(more), ...); };
    if (kind < 3) add(op::Launch{KernelId(kind)});
    if (kind == 3) add(op::Copy{host, device, stream, false});
    if (kind == 4) add(op::Copy{device, host, stream, false});
    if (kind == 5) add(op::RecordEvent{event, stream});
    if (kind == 6) add(op::StreamWait{stream, event});
    if (kind == 7)
      add(op::RecordEvent{event, StreamId(below(program.streams.size()))}, op::StreamWait{stream, event});
    if (kind == 8) add(op::Free{device}, op::Allocate{device, stream});
    if (kind == 9) add(op::HostWaitEvent{event});
    if (kind == 10) add(op::HostWaitStream{stream});
    if (kind == 11) add(op::RecordStream{device, stream}, op::Free{device}, op::Allocate{device});
    if (kind == 12) add(op::Free{host}, op::Allocate{host});
    if (kind == 13) add(op::HostCopy{BufferId(device.index + 2), host});
    if (kind == 14) add(op::Copy{host, device, stream, true});
    if (kind == 15) add(op::EmptyCache{});
  }

  void choose_machine() {
    for (Figure* rate : {&machine.pinned_upload_rate, &machine.pinned_download_rate,
                         &machine.pageable_upload_rate, &machine.disk_read_rate, &machine.pin_rate}) {
      rate->value = 1e15 / (1 + below(2));
    }
    for (Figure* cost : {&machine.launch_cost, &machine.copy_call_cost, &machine.event_cost,
                         &machine.wake_cost, &machine.device_malloc_cost}) {
      cost->value = 1e-9 * below(2) * below(5);
    }
    machine.caching_allocators = below(2) == 0;
    machine.copy_engines = 1 + below(2);
    machine.launch_queue = below(2) * (1 + below(12));
    machine.page_cache = static_cast<PageCache>(below(3));
    if (below(3) == 0) machine.device_memory = kMB * (20 + below(60));
    if (below(2) == 0) machine.ram = kMB * (15 + below(30));
  }

  std::mt19937 random_;
  std::vector<Read> reads_;
  BufferId range_;
};

}  // namespace offsim::by_hand
