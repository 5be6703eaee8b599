#include "offsim/replay/executor.hpp"

#include "offsim/core/error.hpp"
#include "offsim/core/progress.hpp"
#include "offsim/schedules/traffic.hpp"
#include "offsim/workloads/kernel_cost.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace offsim {

Executor::Executor(Backend& backend, const Workload& workload, const Program& program,
                   const WeightContents& weights)
    : backend_(backend),
      workload_(workload),
      program_(program),
      buffers_(backend, workload, program, weights) {}

Executor::~Executor() {
  // After an exception, queued work may still use the memory that is about to be released.
  try {
    buffers_.wait_for_device();
  } catch (const std::exception&) {
    return;  // a device that has failed runs nothing more
  }
}

RunResult Executor::run(const RunOptions& options) {
  tracer_.reset();
  kernels_to_time_ = {};
  kernel_ends_.clear();
  events_.assign(program_.event_count, DeviceEvent());
  buffers_.begin_run(options.poison);
  cpu_products_.reset();
  cpu_ = options.cpu;
  updates_ = 0;

  const DeviceEvent before_setup = stamp();
  issue(program_.setup);
  buffers_.wait_for_device();

  kernels_ = 0;
  kernels_to_time_ = options.timed_kernels;
  if (options.trace) tracer_.emplace(backend_, program_);
  backend_.take_interference();  // that of the set-up does not count
  std::vector<DeviceEvent> boundaries{stamp()};
  for (std::size_t stage = 0; stage < program_.stages.size(); ++stage) {
    for (const Repeat& repeat : program_.stages[stage]) {
      for (std::int64_t time = 0; time < repeat.times; ++time) {
        if (tracer_) {
          tracer_->open(SpanKind::Pass,
                        fmt::format("pass {}: {}", boundaries.size(), workload_.stages[stage].name));
        }
        check_interrupt();
        issue(program_.bodies[repeat.body]);
        if (tracer_) tracer_->close();
        boundaries.push_back(stamp());
      }
    }
  }
  buffers_.wait_for_device();
  boundaries.back() = stamp();
  backend_.host_wait(kComputeStream);

  const std::optional<Nanoseconds> interference = backend_.take_interference();
  const DeviceEvent start = boundaries.front();
  RunResult result{.setup = backend_.elapsed(before_setup, start),
                   .interference = interference,
                   .output = backend_.output() + cpu_products_.output()};
  for (std::size_t pass = 1; pass < boundaries.size(); ++pass) {
    result.passes.push_back(backend_.elapsed(boundaries[pass - 1], boundaries[pass]));
    result.total += result.passes.back();
  }
  for (const DeviceEvent end : kernel_ends_) result.kernel_ends.push_back(backend_.elapsed(start, end));
  if (tracer_) result.timeline = tracer_->finish();
  return result;
}

void Executor::issue(const Body& body) {
  const Overloaded visitor{
      [&](const op::Enter& enter) {
        if (!tracer_) return;
        const Module& module = workload_.modules[enter.module];
        tracer_->open(SpanKind::Module, module.name.empty() ? module.class_name : module.name);
      },
      [&](const op::Exit&) {
        if (tracer_) tracer_->close();
      },
      [&](const op::Allocate& allocation) { buffers_.allocate(allocation); },
      [&](const op::Free& freed) { buffers_.free(freed.buffer); },
      [&](const op::RecordStream& use) { buffers_.record_stream(use); },
      [&](const op::EmptyCache&) { buffers_.empty_cache(); },
      [&](const op::Copy& each) { copy(each); },
      [&](const op::HostCopy& each) { host_copy(each); },
      [&](const op::Launch& each) { launch(each, body); },
      [&](const op::RecordEvent& record) {
        if (!events_[record.event].valid()) events_[record.event] = backend_.create_event(false);
        backend_.record(events_[record.event], record.stream);
      },
      // As in CUDA, a wait for an event that was never recorded does nothing.
      [&](const op::StreamWait& wait) {
        if (events_[wait.event].valid()) backend_.stream_wait(wait.stream, events_[wait.event]);
      },
      [&](const op::HostWaitEvent& wait) {
        if (events_[wait.event].valid()) host_wait(wait.event);
      },
      [&](const op::HostWaitStream& wait) { host_wait(wait.stream); },
      [](const op::HostWork&) {},  // a replay runs no Python, and its prediction prices none
      [](const op::Delay&) {},
      [](const auto&) { throw InputError("a recorded run has no kernels to replay; give a schedule"); },
  };
  for (const Op& each : body.ops) std::visit(visitor, each);
}

void Executor::copy(const op::Copy& copy) {
  const Transfer transfer = buffers_.transfer(copy);
  if (tracer_) {
    const SpanKind kind = transfer.direction == Direction::Upload ? SpanKind::Upload : SpanKind::Download;
    tracer_->open_on(copy.stream, kind, program_.buffers[copy.to].name, transfer.bytes);
  }
  backend_.copy(transfer, copy.stream);
  if (tracer_) tracer_->close_on(copy.stream);
  if (copy.blocking) host_wait(copy.stream);
}

void Executor::host_copy(const op::HostCopy& copy) {
  if (!tracer_) return buffers_.host_copy(copy);
  const Buffer& from = program_.buffers[copy.from];
  const Buffer& to = program_.buffers[copy.to];
  const SpanKind kind = from.place == Place::Disk || to.place == Place::Disk ? SpanKind::Disk : SpanKind::Pin;
  const Bytes bytes = std::min(from.bytes, to.bytes);
  if (copy.stream.valid()) {
    tracer_->open_on(copy.stream, kind, to.name, bytes);
    buffers_.host_copy(copy);
    tracer_->close_on(copy.stream);
  } else {
    tracer_->open(kind, to.name, bytes);
    buffers_.host_copy(copy);
    tracer_->close();
  }
}

void Executor::launch(const op::Launch& launch, const Body& body) {
  views_.clear();
  std::vector<std::span<std::byte>> updated;
  for (const Read& read : reads_of(body, launch)) {
    views_.push_back(buffers_.view(read, launch.stream));
    if (read.kind == ReadKind::Update) updated.push_back(buffers_.update(read, launch.stream));
  }
  if (launch.stream != kComputeStream) return launch_on_cpu(launch, std::move(updated));
  if (tracer_) tracer_->open_on(kComputeStream, SpanKind::Kernel, workload_.kernels[launch.kernel].op);
  backend_.launch(launch.kernel, views_);
  for (const std::span<std::byte> state : updated) {
    if (!state.empty()) backend_.fill(state.data(), Bytes(std::ssize(state)), next_state(), kComputeStream);
  }
  if (tracer_) tracer_->close_on(kComputeStream);
  if (!kernels_to_time_.empty() && kernels_to_time_.front() == kernels_) {
    kernel_ends_.push_back(stamp());
    kernels_to_time_ = kernels_to_time_.subspan(1);
  }
  ++kernels_;
}

void Executor::launch_on_cpu(const op::Launch& launch, std::vector<std::span<std::byte>> updated) {
  const Kernel& kernel = kernel_of(workload_, program_, launch.kernel);
  if (tracer_) tracer_->open_on(launch.stream, SpanKind::CpuKernel, kernel.op);
  const std::byte value = updated.empty() ? std::byte() : next_state();
  backend_.run_on_cpu(
      [this, id = launch.kernel, weights = views_, states = std::move(updated), value] {
        cpu_products_.run(id, weights, 0);
        for (const std::span<std::byte> state : states) std::ranges::fill(state, value);
      },
      cpu_ != nullptr ? cpu_kernel_time(kernel, *cpu_) : Nanoseconds(), launch.stream);
  if (tracer_) tracer_->close_on(launch.stream);
}

// It differs from the last 250, so a reader of older state shows in the output.
std::byte Executor::next_state() {
  constexpr std::int64_t kPrime = 251;
  return static_cast<std::byte>(++updates_ % kPrime);
}

void Executor::host_wait(StreamId stream) {
  if (tracer_) tracer_->open(SpanKind::Wait, "wait for " + program_.streams[stream]);
  backend_.host_wait(stream);
  if (tracer_) tracer_->close();
}

void Executor::host_wait(EventId event) {
  if (tracer_) tracer_->open(SpanKind::Wait, "wait for an event");
  backend_.host_wait(events_[event]);
  if (tracer_) tracer_->close();
}

DeviceEvent Executor::stamp() {
  const DeviceEvent event = backend_.create_event(true);
  backend_.record(event, kComputeStream);
  return event;
}

}  // namespace offsim
