#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/core/nsight_schema.hpp"
#include "offsim/core/timeline.hpp"

// A Timeline in the terms that profilers share: processes, threads, streams and correlation ids.
namespace offsim {

// Ids are those recorded, where they fit Nsight's. A stream's track has a thread too, for spans that are no
// work.
struct LaidTrack {
  TrackKind kind = TrackKind::Host;
  std::string name;
  std::int64_t process = 0, thread = 0, device = 0, stream = 0;
};

enum class RowKind : std::uint8_t { Kernel, Copy, Fill, Call, Range };

struct TraceRow {
  RowKind kind = RowKind::Range;
  TrackId track;
  std::string_view name;
  const Span* span = nullptr;
  const SpanDetail* detail = nullptr;  // never null
  Nanoseconds start, end;
  std::int64_t correlation = 0;  // 0 for a range
  std::int64_t feeds = 0;        // the correlation of the kernel that waits for this copy, or 0

  [[nodiscard]] bool is_work() const { return kind <= RowKind::Fill; }
  [[nodiscard]] std::string_view domain() const;  // of a range
  [[nodiscard]] std::string_view label() const;   // what a copy moved; may be empty
  [[nodiscard]] nsight::CopyKind copy_kind() const;
  [[nodiscard]] nsight::MemoryKind host_memory() const;
  // As PyTorch's profiler names it, such as "Memcpy HtoD (Pinned -> Device)".
  [[nodiscard]] std::string profiler_name() const;
};

// Refers to the timeline, which must outlive it.
struct TraceLayout {
  explicit TraceLayout(const Timeline& timeline);

  Table<TrackId, LaidTrack> tracks;
  std::vector<TraceRow> rows;  // one for each span, in their order
  // Of the rows by start, the longer first, in which viewers nest them. Of those without length, the host's
  // come first, then copies, then kernels, as arrows run.
  std::vector<std::size_t> order;
};

// With U+FFFD for each byte that is not UTF-8.
std::string valid_utf8(std::string_view text);

}  // namespace offsim
