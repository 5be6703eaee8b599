#include "offsim/profiler/analysis/activity.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>
#include <stdexcept>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/statistics.hpp"

namespace offsim::recorded {
namespace {

// CUDA stages a pageable upload of up to 64 KiB and returns (CUDA C++ Programming Guide, "Concurrent
// Execution between Host and Device").
constexpr Bytes kStagedAtOnce = kKiB * 64;

bool is_driver_function(std::string_view name) {
  return name.size() > 2 && name.starts_with("cu") && std::isupper(static_cast<unsigned char>(name[2])) != 0;
}

Operation operation_of(const Copy& copy) {
  if (copy.direction == Direction::HostToDevice)
    return {copy, SpanKind::Upload, {}, copy.bytes, copy.from, copy.feeds};
  if (copy.direction == Direction::DeviceToHost) return {copy, SpanKind::Download, {}, copy.bytes, copy.to};
  return {copy, SpanKind::DeviceCopy, {}, copy.bytes};
}

}  // namespace

Activity::Activity(const Timeline& run) : run_(run) {
  if (run.is_traced()) throw std::logic_error("an analysis needs recorded::completed(timeline)");
  if (!run.has_gpu_work()) {
    throw InputError("the run has no GPU work; record it again with CUDA activity switched on");
  }
  find_outermost_calls();
  collect_operations();
  order_by_issue();
  collect_syncs();
  by_end_ = operations_.ids();
  std::ranges::stable_sort(by_end_, {}, [&](OperationId id) { return operations_[id].end; });
  first_start_ = std::ranges::min_element(operations_, {}, &Operation::start)->start;
  last_end_ = operations_[by_end_.back()].end;
}

void Activity::find_outermost_calls() {
  Table<ThreadId, CallId> runtime_call(run_.threads.size());
  for (const CallId id : run_.calls.ids()) {
    const Call& call = run_.calls[id];
    CallId& around = runtime_call[call.thread];
    const bool is_driver = is_driver_function(name_of(id));
    const bool is_inside = is_driver && around.valid() && call.end <= run_.calls[around].end;
    outermost_.add(is_inside ? around : id);
    if (!is_driver) around = id;
  }
}

void Activity::collect_operations() {
  operations_.reserve(run_.kernels.size() + run_.copies.size() + run_.fills.size());
  for (const Kernel& kernel : run_.kernels) operations_.add({kernel, SpanKind::Kernel, kernel.name});
  for (const Copy& copy : run_.copies) operations_.add(operation_of(copy));
  for (const Fill& fill : run_.fills) operations_.add({fill, SpanKind::Fill, {}, fill.bytes});
  for (Operation& operation : operations_) {
    operation.call = outermost(operation.call);
    operation.in_graph = operation.call.valid() && mentions(name_of(operation.call), "GraphLaunch");
  }
}

void Activity::order_by_issue() {
  std::ranges::stable_sort(operations_, {},
                           [](const Operation& one) { return std::pair(one.start, one.end); });
  Table<StreamId, CallId> latest(run_.streams.size());
  for (Operation& operation : operations_) {
    CallId& place = latest[operation.stream];
    place = std::max(place, operation.call);
    operation.place = operation.call.valid() ? operation.call : place;
  }
  std::ranges::stable_sort(operations_, {}, &Operation::place);
  Table<StreamId, OperationId> tails(run_.streams.size());
  for (const OperationId id : operations_.ids()) {
    operations_[id].previous = std::exchange(tails[operations_[id].stream], id);
  }
}

void Activity::collect_syncs() {
  working_streams_.resize(run_.streams.size());
  std::map<std::pair<std::int64_t, std::int64_t>, StreamId> by_number;  // within a process
  std::set<std::pair<std::int64_t, std::int64_t>> devices;              // of each process
  for (const Operation& operation : operations_) {
    if (operation.previous.valid()) continue;
    const Stream& stream = run_.streams[operation.stream];
    by_number[{stream.process, stream.number}] = working_streams_[operation.stream] = operation.stream;
    devices.emplace(stream.process, stream.device);
  }
  for (const StreamId id : run_.streams.ids()) {
    if (working_streams_[id].valid()) continue;
    working_streams_[id] =
        by_number.try_emplace({run_.streams[id].process, run_.streams[id].number}, id).first->second;
  }
  for (Sync sync : run_.syncs) {
    if (!sync.call.valid() || sync.kind == SyncKind::Query) continue;
    sync.stream = working_stream(sync.stream);
    if (!devices.contains({run_.threads[run_.calls[sync.call].thread].process, sync.device}))
      sync.device = kUnknownDevice;
    const auto [entry, is_new] = syncs_.try_emplace(outermost(sync.call), sync);
    if (!is_new && (sync.stream.valid() || sync.event.valid())) entry->second = sync;
  }
}

bool Activity::names_event(const Sync& sync) const {
  return sync.event.valid() && run_.events[sync.event].call.valid() && run_.events[sync.event].stream.valid();
}

std::string Activity::describe(const Operation& operation) const {
  if (operation.kind == SpanKind::Kernel)
    return operation.name.valid() ? run_.names[operation.name] : "kernel";
  if (!operation.crosses_link()) return operation.kind == SpanKind::Fill ? "fill" : "device copy";
  const std::string direction = operation.kind == SpanKind::Upload ? "upload" : "download";
  if (operation.host_memory == Memory::Pinned) return direction + ", pinned";
  return operation.host_memory == Memory::Pageable ? direction + ", pageable" : direction;
}

bool Activity::may_block(const Operation& operation) const {
  if (!operation.call.valid() || operation.in_graph) return false;
  const Call& call = run_.calls[operation.call];
  if ((call.end - call.start) * 2 < operation.duration()) return false;  // it plainly did not
  const std::string_view name = name_of(operation.call);
  // ROCm may report a copy over the link as a kernel or as a copy within the device.
  if (mentions(name, "Memcpy") && !mentions(name, "Async"))
    return operation.crosses_link() || name == "hipMemcpyWithStream";
  if (operation.host_memory != Memory::Pageable) return false;
  const bool is_staged = operation.bytes <= kStagedAtOnce && operation.duration() <= kLongestQueuedGap;
  return operation.kind == SpanKind::Download || !is_staged;
}

OperationId Activity::last_to_end(OperationId before, Nanoseconds from, Nanoseconds to) const {
  const StreamId own = operations_[before].stream;
  auto next = std::ranges::upper_bound(by_end_, to, {}, [&](OperationId id) { return operations_[id].end; });
  while (next != by_end_.begin() && operations_[*--next].end >= from) {
    const StreamId stream = operations_[*next].stream;
    if (*next < before && stream != own && run_.streams[stream].process == run_.streams[own].process) {
      return *next;
    }
  }
  return {};
}

std::optional<double> quantile(std::vector<double> samples, double share) {
  if (samples.empty()) return std::nullopt;
  return offsim::quantile(std::move(samples), share);
}

}  // namespace offsim::recorded
