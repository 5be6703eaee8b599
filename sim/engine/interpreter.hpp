#pragma once

#include <string_view>
#include <variant>

#include "offsim/schedules/traffic.hpp"
#include "offsim/schedules/visit_op.hpp"
#include "offsim/sim/engine/quantized_costs.hpp"
#include "offsim/sim/engine/threads.hpp"
#include "offsim/sim/memory/device_memory.hpp"
#include "offsim/sim/memory/host_memory.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/language/ggml_cost.hpp"

namespace offsim {

// Does a Program's operations as the host would, against the simulated device.
template <class Device>
class Interpreter {
 public:
  Interpreter(const Workload& workload, const Program& program, const Machine& machine)
      : workload_(workload),
        program_(program),
        machine_(machine),
        tracer_(workload, program),
        device_(program, machine, tracer_),
        threads_(program),
        host_(machine, device_, threads_, tracer_),
        device_memory_(program, machine, host_),
        host_memory_(workload, program, machine, host_),
        events_(program.event_count),
        copy_costs_(program.buffers.size()),
        quantized_(workload, machine),
        copy_call_cost_(from_seconds(machine.copy_call_cost.value)),
        event_cost_(from_seconds(machine.event_cost.value)),
        reads_host_memory_(program.cpu_stream.valid() || reads_over_link(program)) {
    const Nanoseconds launch = from_seconds(machine.launch_cost.value);
    const std::size_t kernels = workload.kernels.size() + program.kernels.size();
    kernel_costs_.reserve(kernels);
    for (KernelId id(0); id.index < static_cast<std::int32_t>(kernels); ++id.index) {
      const Kernel& kernel = kernel_of(workload, program, id);
      kernel_costs_.add({kernel_time(kernel, machine), launch + quantized_.of_launch(id),
                         kernel_workspace(kernel, machine)});
      if (program.cpu_stream.valid())
        cpu_costs_.add({Work::CpuKernel, cpu_kernel_time(kernel, machine), ram_time(kernel.bytes)});
    }
  }

  Tracer& tracer() { return tracer_; }
  Device& device() { return device_; }
  DeviceMemory<Device>& device_memory() { return device_memory_; }
  HostMemory<Device>& host_memory() { return host_memory_; }
  HostThread<Device>& host() { return host_; }
  Threads& threads() { return threads_; }
  [[nodiscard]] bool out_of_memory() const { return out_of_memory_; }

  // Loading's own use of the device, before the set-up.
  void load_through_device() {
    if (program_.loading_device == Bytes(0)) return;
    out_of_memory_ = !device_memory_.borrow(program_.loading_device);
    device_memory_.empty_cache();
  }

  // Does the body's operations from `first` to before `last`, or until the device is out of memory.
  void run(const Body& body, const Op* first, const Op* last) {
    body_ = &body;
    for (; first != last && !out_of_memory_; ++first) {
      // The commonest two spare the switch its indirect jump.
      if (const auto* launch = std::get_if<op::Launch>(first)) {
        (*this)(*launch);
      } else if (const auto* copy = std::get_if<op::Copy>(first)) {
        (*this)(*copy);
      } else {
        visit_op(*this, *first);
      }
    }
  }

  void walk(StateWalk& walk) {
    device_.walk(walk);
    device_.accounts().walk(walk);
    for (Mark& event : events_) device_.walk(walk, event);
    device_memory_.walk(walk);
    host_memory_.walk(walk);
  }

  void sample_memory() {
    if (!tracer_.active()) return;
    tracer_.sample(Tracer::Level::DeviceHeld, device_.now(), device_memory_.held());
    tracer_.sample(Tracer::Level::DeviceAllocated, device_.now(), device_memory_.allocated());
    tracer_.sample(Tracer::Level::Host, device_.now(), host_memory_.held());
    tracer_.sample(Tracer::Level::Pinned, device_.now(), host_memory_.pinned());
  }

  void operator()(const op::Enter& enter) {
    if (!tracer_.active()) return;
    const Module& module = workload_.modules[enter.module];
    tracer_.open(SpanKind::Module, module.name.empty() ? module.class_name : module.name, device_.now());
  }
  void operator()(const op::Exit&) {
    if (tracer_.active()) tracer_.close(device_.now());
  }

  void operator()(const op::Allocate& allocate) {
    if (program_.buffers[allocate.buffer].inside.valid()) return;
    if (on_device(allocate.buffer)) {
      out_of_memory_ = !device_memory_.allocate(allocate.buffer, allocate.stream);
    } else {
      host_memory_.allocate(allocate.buffer, allocate.stream != kComputeStream);
    }
    sample_memory();
  }
  void operator()(const op::Free& free) {
    if (program_.buffers[free.buffer].inside.valid()) return;
    if (on_device(free.buffer)) {
      device_memory_.free(free.buffer);
    } else {
      host_memory_.free(free.buffer);
    }
    sample_memory();
  }
  void operator()(const op::RecordStream& record) {
    host_.call(event_cost_);
    device_memory_.record_stream(record.buffer, record.stream);
  }
  void operator()(const op::EmptyCache&) {
    device_memory_.empty_cache();
    sample_memory();
  }

  [[gnu::always_inline]] void operator()(const op::Copy& copy) {
    CopyCost& cost = copy_costs_[copy.to];
    if (cost.from != copy.from) cost = cost_of(copy);
    const BufferId host_side = cost.upload ? copy.from : copy.to;
    if (cost.upload) host_memory_.page_in(copy.from, cost.bytes);
    const Nanoseconds called = device_.now();
    host_.call(cost.call);
    wait_for_room(copy.stream);
    const SpanId span = tracer_.active() ? tracer_.add(copy, {called, device_.now()}) : SpanId();
    if (reads_host_memory_ && cost.upload) {
      device_.run(copy.stream, RamWork{Work::Upload, cost.time, ram_time(cost.bytes), span});
    } else {
      device_.run(copy.stream, cost.upload ? Work::Upload : Work::Download, cost.time, span);
    }
    const Mark done = device_.end_of(copy.stream);
    host_memory_.used_until(host_side, done);
    if (copy.blocking) {
      synchronize(done, "blocking copy");
    } else if (cost.pageable) {
      host_.wait_unlocked({.mark = done, .reason = "pageable copy"});
    }
  }
  void operator()(const op::HostCopy& copy) {
    if (copy.stream.valid()) host_.call(event_cost_);  // to put it in a queue
    host_memory_.copy(copy);
  }

  [[gnu::always_inline]] void operator()(const op::Launch& launch) {
    if (launch.stream != kComputeStream) return launch_on_cpu(launch);
    const KernelCost& cost = kernel_costs_[launch.kernel];
    if (cost.workspace > Bytes(0)) {
      out_of_memory_ = !device_memory_.borrow(cost.workspace);
      if (tracer_.active()) {
        tracer_.sample(Tracer::Level::DeviceAllocated, device_.now(),
                       device_memory_.allocated() + device_memory_.borrowed());
      }
      sample_memory();
    }
    const Nanoseconds called = device_.now();
    host_.call(cost.call);
    wait_for_room(kComputeStream);
    if (reads_host_memory_ && run_over_link(launch, called)) return;
    device_.run(kComputeStream, Work::Kernel, cost.time,
                tracer_.active() ? tracer_.add(launch, *body_, {called, device_.now()}) : SpanId());
  }

  // An event that was never recorded counts as done, as in CUDA; the hazard check reports it.
  void operator()(const op::RecordEvent& record) {
    host_.call(event_cost_);
    events_[record.event] = device_.end_of(record.stream);
    if (tracer_.active()) tracer_.note(record);
  }
  void operator()(const op::StreamWait& wait) {
    host_.call(event_cost_);
    if (wait.stream != program_.reader_stream) wait_for_room(wait.stream);
    device_.hold(wait.stream, events_[wait.event]);
    if (tracer_.active()) tracer_.note(wait);
  }
  void operator()(const op::HostWaitEvent& wait) { synchronize(events_[wait.event], "wait for an event"); }
  void operator()(const op::HostWaitStream& wait) {
    if (wait.stream == program_.cpu_stream)
      return host_.wait_unlocked({.mark = device_.end_of(wait.stream),
                                  .reason = "wait for the CPU's kernels",
                                  .synchronizes = !program_.native});
    synchronize(device_.end_of(wait.stream), wait.by_model ? "the model waits for the device"
                                             : wait.stream == kComputeStream ? "wait for the compute stream"
                                                                             : "wait for a copy stream");
  }

  void operator()(const op::HostWork& work) {
    host_.work("offload hook", work.hooks * machine_.hook_cost.value +
                                   work.tensors * machine_.hook_tensor_cost.value +
                                   work.parameters * machine_.parameter_cost.value);
  }

  void operator()(const op::Issue& issue) {
    device_.run(issue.stream, program_.timed[issue.work],
                tracer_.active() ? tracer_.add(issue, {device_.now(), device_.now()}) : SpanId());
  }
  void operator()(const op::Delay& delay) {
    if (delay.label.valid()) {
      host_.work_unlocked(delay.kind, program_.labels[delay.label], delay.duration);
    } else {
      host_.sleep(delay.duration);
    }
  }
  void operator()(const op::Signal& signal) { threads_.raise(signal.signal, device_.now()); }
  void operator()(const op::HostWaitSignal& wait) {
    host_.wait_unlocked({.signal = wait.signal, .reason = "wait for another thread"});
  }

 private:
  struct KernelCost {
    Nanoseconds time;
    Nanoseconds call;
    Bytes workspace;
  };

  struct CopyCost {
    BufferId from;  // none: it holds for one copy only
    bool upload = false;
    bool pageable = false;
    Nanoseconds time;
    Nanoseconds call;
    Bytes bytes;
  };

  // A native runtime's threads take a whole piece of the graph, so its host pays nothing for each kernel.
  [[gnu::noinline]] void launch_on_cpu(const op::Launch& launch) {
    for (const Read& read : reads_of(*body_, launch)) {
      if (read.tensor.valid() && read.buffer.valid()) host_memory_.page_in_on_cpu(read);
    }
    if (!program_.native) host_.call(kernel_costs_[launch.kernel].call);
    wait_for_room(launch.stream);
    RamWork work = cpu_costs_[launch.kernel];
    if (tracer_.active()) work.span = tracer_.add_on_cpu(launch);
    device_.run(launch.stream, work);
  }

  // False if the kernel reads nothing over the link.
  [[gnu::noinline]] bool run_over_link(const op::Launch& launch, Nanoseconds called) {
    const Bytes bytes = bytes_over_link(program_, reads_of(*body_, launch));
    if (bytes == Bytes(0)) return false;
    RamWork work{.duration = time_over_link(bytes, machine_),
                 .ram = ram_time(bytes),
                 .kernel = kernel_costs_[launch.kernel].time};
    if (tracer_.active()) {
      work.kernel_span = tracer_.add(launch, *body_, {called, device_.now()});
      work.span = tracer_.add_over_link(launch, *body_, work.kernel_span);
    }
    device_.run(kComputeStream, work);
    return true;
  }

  [[nodiscard]] Nanoseconds ram_time(Bytes bytes) const {
    return from_seconds(seconds_at(machine_.ram_rate, bytes.real()));
  }

  CopyCost cost_of(const op::Copy& copy) {
    const bool upload = on_device(copy.to);
    const BufferId host_side = upload ? copy.from : copy.to;
    const Bytes bytes = copied_bytes(program_, copy);
    const bool pageable = program_.buffers[host_side].place == Place::Pageable;
    const double seconds = machine_.copy_latency.value +
                           seconds_at(link_rate(upload, pageable), bytes.real()) +
                           (upload ? 0 : host_memory_.first_touch(host_side));
    const std::vector<TensorId>& tensors = program_.buffers[copy.to].tensors;
    // Only PyTorch's own buffers hold tensor objects; a packed one holds bytes.
    const bool is_object = tensors.size() == 1 && program_.buffers[host_side].place != Place::PinnedPacked;
    return {upload ? copy.from : BufferId(),
            upload,
            pageable,
            from_seconds(seconds),
            copy_call_cost_ + (is_object ? quantized_.of_move(tensors.front()) : Nanoseconds()),
            bytes};
  }

  [[nodiscard]] bool on_device(BufferId buffer) const {
    return program_.buffers[buffer].place == Place::Device;
  }

  [[nodiscard]] const Figure& link_rate(bool upload, bool pageable) const {
    if (pageable) return upload ? machine_.pageable_upload_rate : machine_.pageable_download_rate;
    return upload ? machine_.pinned_upload_rate : machine_.pinned_download_rate;
  }

  void synchronize(Mark mark, std::string_view reason) {
    host_.wait_unlocked({.mark = mark, .reason = reason, .synchronizes = true});
  }

  void wait_for_room(StreamId stream) {
    if (!device_.has_room(stream)) host_.wait(device_.room_in(stream), "launch queue is full");
  }

  const Workload& workload_;
  const Program& program_;
  const Machine& machine_;
  Tracer tracer_;
  Device device_;
  Threads threads_;
  HostThread<Device> host_;
  DeviceMemory<Device> device_memory_;
  HostMemory<Device> host_memory_;
  const Body* body_ = nullptr;
  Table<EventId, Mark> events_;
  Table<BufferId, CopyCost> copy_costs_;  // of the last copy into each
  Table<KernelId, KernelCost> kernel_costs_;
  Table<KernelId, RamWork> cpu_costs_;
  QuantizedCosts quantized_;
  Nanoseconds copy_call_cost_;
  Nanoseconds event_cost_;
  bool reads_host_memory_;  // some kernel does
  bool out_of_memory_ = false;
};

}  // namespace offsim
