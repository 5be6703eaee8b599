#include "offsim/replay/footprint.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "offsim/core/error.hpp"
#include "offsim/core/temporary.hpp"
#include "offsim/replay/host_limits.hpp"
#include "offsim/replay/layout.hpp"
#include "offsim/replay/scale.hpp"
#include "offsim/schedules/traffic.hpp"

namespace offsim {
namespace {

struct Level {
  Bytes now;
  Bytes peak;

  void add(Bytes bytes) { peak = std::max(peak, now += bytes); }
};

struct Usage {
  Level live;
  std::map<std::pair<StreamId, Bytes>, Level> by_cache;
  bool holds_back = false;

  [[nodiscard]] Bytes cached() const {
    Bytes total;
    for (const auto& entry : by_cache) total += entry.second.peak;
    return total;
  }
};

}  // namespace

Memory memory_for(Place place) {
  if (place == Place::Device) return Memory::Device;
  return place == Place::Pageable ? Memory::Pageable : Memory::Pinned;
}

Footprint footprint_of(const Workload& workload, const Program& program) {
  std::map<Memory, Usage> usage;
  Table<BufferId, StreamId> cache_of(program.buffers.size());  // none: takes no memory now
  const auto allocate = [&](BufferId id, StreamId stream) {
    const Buffer& buffer = program.buffers[id];
    if (buffer.place == Place::Disk || is_in_ring(buffer)) return;
    cache_of[id] = buffer.place == Place::Device ? stream : kComputeStream;
    Usage& used = usage[memory_for(buffer.place)];
    used.live.add(buffer.bytes);
    used.by_cache[{cache_of[id], buffer.bytes}].add(buffer.bytes);
  };
  const auto walk = [&](const Body& body) {
    for (const Op& each : body.ops) {
      if (const auto* allocation = std::get_if<op::Allocate>(&each))
        allocate(allocation->buffer, allocation->stream);
      if (std::holds_alternative<op::RecordStream>(each)) usage[Memory::Device].holds_back = true;
      const auto* freed = std::get_if<op::Free>(&each);
      if (freed == nullptr || !cache_of[freed->buffer].valid()) continue;
      const Buffer& buffer = program.buffers[freed->buffer];
      Usage& used = usage[memory_for(buffer.place)];
      used.live.now -= buffer.bytes;
      used.by_cache[{std::exchange(cache_of[freed->buffer], {}), buffer.bytes}].now -= buffer.bytes;
      used.holds_back |= buffer.place != Place::Device;
    }
  };

  const Table<BufferId, char> borrowed = borrowed_buffers(program);
  for (const BufferId buffer : program.loaded) {
    if (borrowed[buffer] == 0) allocate(buffer, kComputeStream);
  }
  walk(program.setup);
  for (const std::vector<Repeat>& stage : program.stages) {
    for (const Repeat& repeat : stage) {
      // A body that repeats leaves the same buffers alive each time, so twice shows its peak.
      for (std::int64_t time = 0; time < std::min<std::int64_t>(repeat.times, 2); ++time) {
        walk(program.bodies[repeat.body]);
      }
    }
  }

  Bytes files;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.place == Place::Disk) files += buffer.bytes;
  }

  const Bytes half_a_model(bytes_of_tensors(workload).count() / 2);
  const auto slack = [&](Memory memory) { return usage[memory].holds_back ? half_a_model : Bytes(); };
  return {.device = usage[Memory::Device].cached() + slack(Memory::Device),
          .pinned = usage[Memory::Pinned].cached() + slack(Memory::Pinned),
          .pageable = usage[Memory::Pageable].live.peak + slack(Memory::Pageable),
          .live_device = usage[Memory::Device].live.peak,
          .files = files};
}

Footprint checked_footprint(const Backend& backend, const Workload& workload, const Program& program,
                            Bytes other_ram) {
  Footprint bounds = footprint_of(workload, program);
  bounds.device += largest_absent_read(workload, program);
  const std::optional<Bytes> capacity = backend.device_capacity();
  if (capacity && bounds.live_device > *capacity) {
    throw InputError(fmt::format(
        "{} needs {} of device memory and {} has {} free; offload more or lower --scale", program.schedule,
        format_bytes(bounds.live_device), backend.device(), format_bytes(*capacity)));
  }
  const Bytes in_ram = other_ram + bounds.pinned + bounds.pageable + (capacity ? Bytes() : bounds.device);
  require_ram(in_ram);
  if (bounds.files > Bytes() && is_in_ram(temporary_root()))
    require_ram(in_ram + bounds.files, "point TMPDIR at a disk, or lower --scale");
  if (capacity) bounds.device = std::min(bounds.device, *capacity);
  return bounds;
}

Bytes largest_absent_read(const Workload& workload, const Program& program) {
  Bytes largest;
  for (const Body& body : program.bodies) {
    for (const Op& each : body.ops) {
      const auto* launch = std::get_if<op::Launch>(&each);
      if (launch == nullptr) continue;
      for (const Read& read : reads_of(body, *launch)) {
        if (!can_reach(program, read, launch->stream))
          largest = std::max(largest, weight_bytes_read(workload, program, read));
      }
    }
  }
  return largest;
}

Bytes timeline_bytes(const Program& program, bool traced) {
  // Upper bounds of the peak, in which a growing vector is held twice.
  constexpr double kBytesPerOperation = 600;
  constexpr double kBytesPerTracedOperation = 2000;
  const auto makes_spans = [](const Op& each) {
    return std::holds_alternative<op::Launch>(each) || std::holds_alternative<op::Copy>(each) ||
           std::holds_alternative<op::HostCopy>(each) || std::holds_alternative<op::Enter>(each);
  };
  Table<BodyId, double> in_body;
  for (const Body& body : program.bodies)
    in_body.add(static_cast<double>(std::ranges::count_if(body.ops, makes_spans)));
  double operations = 0;
  for (const std::vector<Repeat>& stage : program.stages) {
    for (const Repeat& repeat : stage) operations += static_cast<double>(repeat.times) * in_body[repeat.body];
  }
  return Bytes::rounded(operations * (traced ? kBytesPerTracedOperation : kBytesPerOperation));
}

}  // namespace offsim
