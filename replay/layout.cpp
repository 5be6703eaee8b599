#include "offsim/replay/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <stdexcept>

#include "offsim/schedules/traffic.hpp"

namespace offsim {

Layout::Layout(const Workload& workload, const Program& program) {
  for (const Buffer& buffer : program.buffers) {
    std::vector<Entry> entries;
    Bytes end;
    for (const TensorId tensor : buffer.tensors) {
      entries.push_back({tensor, end});
      end += workload.tensors[tensor].bytes;
    }
    if (end > buffer.bytes && !buffer.slices.valid())
      throw std::logic_error(fmt::format("buffer {} is smaller than its tensors", buffer.name));
    std::sort(entries.begin(), entries.end(),
              [](const Entry& a, const Entry& b) { return a.tensor < b.tensor; });
    buffers_.add(std::move(entries));
  }
}

std::optional<Bytes> Layout::offset(BufferId buffer, TensorId tensor) const {
  const std::vector<Entry>& entries = buffers_[buffer];
  const auto found = std::partition_point(entries.begin(), entries.end(),
                                          [&](const Entry& entry) { return entry.tensor < tensor; });
  if (found == entries.end() || found->tensor != tensor) return std::nullopt;
  return found->offset;
}

SlicesId range_read(const Program& program, const Read& read) {
  return read.slices.valid() || !read.buffer.valid() ? read.slices : program.buffers[read.buffer].slices;
}

Bytes weight_bytes_read(const Workload& workload, const Program& program, const Read& read) {
  if (!read.tensor.valid()) return {};
  return range_of(program, range_read(program, read)).share_of(workload.tensors[read.tensor].bytes);
}

bool can_reach(const Program& program, const Read& read, StreamId stream) {
  if (!read.buffer.valid()) return false;
  const Buffer& buffer = program.buffers[read.buffer];
  return is_readable(buffer.place, read.kind, stream) && holds_range(program, buffer, read);
}

Table<BufferId, char> borrowed_buffers(const Program& program) {
  Table<BufferId, char> borrowed(program.buffers.size());
  for (const BufferId buffer : program.loaded) {
    const std::vector<TensorId>& tensors = program.buffers[buffer].tensors;
    const auto apart = [](TensorId a, TensorId b) { return b.index != a.index + 1; };
    const bool neighbours = std::adjacent_find(tensors.begin(), tensors.end(), apart) == tensors.end();
    borrowed[buffer] =
        static_cast<char>(!tensors.empty() && neighbours && program.buffers[buffer].place != Place::Disk);
  }
  const auto exclude_written = [&](const Body& body) {
    for (const Op& each : body.ops) {
      if (const auto* copy = std::get_if<op::Copy>(&each)) borrowed[copy->to] = 0;
      if (const auto* copy = std::get_if<op::HostCopy>(&each)) borrowed[copy->to] = 0;
    }
  };
  exclude_written(program.setup);
  for (const Body& body : program.bodies) exclude_written(body);
  return borrowed;
}

Program without_arenas(Program program) {
  // A pool has a cache for each stream, so a stream that does not exist names one for an arena.
  std::map<BufferId, StreamId> caches;
  const auto separate = [&](Body& body) {
    for (Op& each : body.ops) {
      auto* allocate = std::get_if<op::Allocate>(&each);
      if (allocate == nullptr) continue;
      if (const Buffer& view = program.buffers[allocate->buffer]; !view.anywhere || is_in_ring(view))
        continue;
      const StreamId unused(program.streams.size() + 1 + caches.size());
      allocate->stream = caches.try_emplace(program.buffers[allocate->buffer].inside, unused).first->second;
    }
  };
  separate(program.setup);
  for (Body& body : program.bodies) separate(body);
  std::map<BufferId, Bytes> largest_in_ring;
  for (Buffer& buffer : program.buffers) {
    if (is_in_ring(buffer)) {
      largest_in_ring[buffer.inside] = std::max(largest_in_ring[buffer.inside], buffer.bytes);
      continue;
    }
    if (buffer.inside.valid()) program.buffers[buffer.inside].bytes = Bytes();
    buffer.inside = {};
    buffer.anywhere = false;
  }
  for (const auto& [ring, bytes] : largest_in_ring) program.buffers[ring].bytes += bytes;
  return program;
}

}  // namespace offsim
