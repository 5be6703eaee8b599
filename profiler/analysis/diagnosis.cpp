#include "offsim/profiler/analysis/diagnosis.hpp"

#include <algorithm>
#include <functional>
#include <map>

#include "offsim/profiler/analysis/layer_calls.hpp"
#include "offsim/profiler/analysis/step_times.hpp"

namespace offsim::recorded {
namespace {

// A device's compute stream is the one with most kernel time.
void measure_upload_streams(const Activity& activity, Diagnosis& diagnosis) {
  const Timeline& run = activity.run();
  Table<StreamId, Nanoseconds> kernel_time(run.streams.size());
  for (const Kernel& kernel : run.kernels) kernel_time[kernel.stream] += kernel.end - kernel.start;
  const auto device_of = [&](StreamId id) {
    return std::pair(run.streams[id].process, run.streams[id].device);
  };
  std::map<std::pair<std::int64_t, std::int64_t>, StreamId> compute_streams;
  for (const Kernel& kernel : run.kernels) {
    StreamId& most = compute_streams[device_of(kernel.stream)];
    if (!most.valid() || kernel_time[kernel.stream] > kernel_time[most]) most = kernel.stream;
  }
  for (const Operation& operation : activity.operations()) {
    if (operation.kind != SpanKind::Upload) continue;
    diagnosis.upload_time += operation.duration();
    if (compute_streams[device_of(operation.stream)] == operation.stream) {
      diagnosis.upload_time_in_compute_streams += operation.duration();
    }
  }
}

std::vector<CopyGroup> group_copies(const Activity& activity) {
  std::map<std::pair<SpanKind, Memory>, std::vector<const Operation*>> members;
  for (const Operation& operation : activity.operations()) {
    if (operation.crosses_link() || operation.kind == SpanKind::DeviceCopy) {
      members[{operation.kind, operation.host_memory}].push_back(&operation);
    }
  }
  std::vector<CopyGroup> groups;
  for (const auto& [key, copies] : members) {
    CopyGroup group{key.first, key.second, std::ssize(copies)};
    Nanoseconds sized_time;
    std::vector<double> large_rates;
    for (const Operation* copy : copies) {
      group.bytes += copy->bytes;
      group.time += copy->duration();
      if (copy->bytes > Bytes(0)) sized_time += copy->duration();
      if (copy->bytes >= kLargeCopy && copy->duration() > Nanoseconds()) {
        large_rates.push_back(copy->bytes.real() / to_seconds(copy->duration()));
      }
    }
    if (sized_time > Nanoseconds()) group.rate = group.bytes.real() / to_seconds(sized_time);
    group.large_rate = quantile(large_rates, 0.5);
    groups.push_back(group);
  }
  return groups;
}

std::vector<HostSyncs> group_syncs(const Activity& activity, const Dependencies& dependencies) {
  std::map<CallId, WaitKind> waits;
  for (const auto& [call, sync] : activity.syncs()) {  // also those of threads that issue no work
    if (sync.kind == SyncKind::StreamWaitsForEvent) continue;
    waits[call] = sync.kind == SyncKind::HostWaitsForStream  ? WaitKind::Stream
                  : sync.kind == SyncKind::HostWaitsForEvent ? WaitKind::Event
                                                             : WaitKind::Device;
  }
  for (const HostStep& step : dependencies.steps) {
    if (step.wait != WaitKind::None) waits[step.call] = step.wait;
  }
  std::map<std::pair<std::string_view, WaitKind>, HostSyncs> by_name;
  Table<ThreadId, Nanoseconds> waits_until(activity.run().threads.size());
  for (const auto& [id, kind] : waits) {
    const Call& call = activity.run().calls[id];
    if (call.end <= waits_until[call.thread] && call.start < call.end)
      continue;  // offsim's own timelines show why a call waited
    waits_until[call.thread] = std::max(waits_until[call.thread], call.end);
    HostSyncs& syncs = by_name[{activity.name_of(id), kind}];
    ++syncs.count;
    syncs.time += call.end - call.start;
  }
  for (const HostStep& step : dependencies.steps) {
    if (!step.poll.awaited.valid()) continue;
    HostSyncs& syncs =
        by_name[{step.poll.has_calls ? activity.name_of(step.call) : "(no call)", WaitKind::Poll}];
    ++syncs.count;
    syncs.time += step.poll.time;
  }
  std::vector<HostSyncs> all;
  all.reserve(by_name.size());
  for (const auto& [key, syncs] : by_name)
    all.push_back({std::string(key.first), key.second, syncs.count, syncs.time});
  std::ranges::stable_sort(all, std::greater(), &HostSyncs::time);
  return all;
}

std::vector<LayerRow> list_layers(const Activity& activity) {
  const LayerCalls layers = find_layer_calls(activity);
  std::vector<LayerRow> rows;
  std::map<std::pair<std::ptrdiff_t, std::string_view>, std::ptrdiff_t> row_under_parent;
  Table<LayerCallId, std::ptrdiff_t> row_of;
  for (const LayerCall& call : layers.calls) {
    const auto [entry, is_new] = row_under_parent.try_emplace(
        {call.parent.valid() ? row_of[call.parent] : -1, call.name}, std::ssize(rows));
    if (is_new) rows.push_back({call.name, call.depth});
    ++rows[entry->second].calls;
    row_of.add(entry->second);
  }
  std::vector<bool> has_work(rows.size());
  for (const OperationId id : activity.operations().ids()) {
    const Operation& operation = activity[id];
    for (LayerCallId call = layers.owner[id]; call.valid(); call = layers.calls[call].parent) {
      LayerRow& row = rows[row_of[call]];
      has_work[row_of[call]] = true;
      if (operation.kind == SpanKind::Kernel) {
        ++row.kernels;
        row.kernel_time += operation.duration();
      } else if (operation.kind == SpanKind::Upload) {
        row.h2d_bytes += operation.bytes;
        row.h2d_time += operation.duration();
      }
    }
  }
  std::vector<LayerRow> working;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    if (has_work[row]) working.push_back(std::move(rows[row]));
  }
  return working;
}

}  // namespace

Overlap overlap_of(const Activity& activity) {
  struct Edge {
    Nanoseconds time;
    int change;
    const Operation* operation;
  };
  std::map<std::int64_t, std::vector<Edge>> edges_of_device;
  for (const Operation& operation : activity.operations()) {
    std::vector<Edge>& edges = edges_of_device[activity.run().streams[operation.stream].device];
    edges.push_back({operation.start, 1, &operation});
    edges.push_back({operation.end, -1, &operation});
  }
  Overlap overlap{.devices = std::ssize(edges_of_device)};
  for (auto& device : edges_of_device) {
    std::ranges::sort(device.second, {}, &Edge::time);
    int running = 0, kernels = 0, copies = 0;
    Nanoseconds before = device.second.front().time;
    for (const Edge& edge : device.second) {
      const Nanoseconds passed = edge.time - before;
      before = edge.time;
      if (running > 0) overlap.busy += passed;
      if (copies > 0) overlap.copy_time += passed;
      if (copies > 0 && kernels > 0) overlap.hidden_copy_time += passed;
      running += edge.change;
      if (edge.operation->kind == SpanKind::Kernel) kernels += edge.change;
      if (edge.operation->crosses_link()) copies += edge.change;
    }
  }
  return overlap;
}

Diagnosis diagnose(const Activity& activity) {
  const Dependencies dependencies = find_dependencies(activity, UnknownWaits::InferFromStarts);
  Diagnosis diagnosis{.span = activity.span(),
                      .overlap = overlap_of(activity),
                      .copies = group_copies(activity),
                      .syncs = group_syncs(activity, dependencies),
                      .layers = list_layers(activity),
                      .path = find_critical_path(activity, dependencies),
                      .unknowns = dependencies.unknowns};
  const Timeline& run = activity.run();
  for (const StepTime& step : time_steps(run)) {
    const Range& range = run.ranges[step.range];
    diagnosis.steps.push_back({run.names[range.name], step.time, range.end - range.start});
  }
  measure_upload_streams(activity, diagnosis);
  return diagnosis;
}

}  // namespace offsim::recorded
