#include "offsim/core/spans.hpp"

#include <fmt/format.h>

namespace offsim {
namespace {

SpanKind kind_of_call(std::string_view name) {
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (!is_api_function(name)) return SpanKind::Call;
  if (has("Synchronize")) return SpanKind::Wait;
  if (has("HostAlloc") || has("allocHost") || has("AllocHost") || has("HostRegister")) return SpanKind::Pin;
  return has("Malloc") || has("MemAlloc") || has("Free") ? SpanKind::HostWork : SpanKind::Call;
}

SpanKind kind_of_range(const Timeline& timeline, const recorded::Range& range) {
  if (range.role == recorded::RangeRole::Step) return SpanKind::Pass;
  if (range.role == recorded::RangeRole::Operator) return SpanKind::Operator;
  if (!range.domain.valid()) return SpanKind::Module;
  return kind_of_domain(timeline.names[range.domain]).value_or(SpanKind::Module);
}

Track track_of(const Timeline& timeline, TrackRef track) {
  if (track.kind == TrackKind::Stream) {
    const auto& [process, device, number, name] = timeline.streams[recorded::StreamId(track.index)];
    return {track.kind,
            name.valid() ? timeline.names[name]
                         : fmt::format("process {} GPU {} stream {}", process, device, number),
            process, device, number};
  }
  const auto& [process, number, name] = timeline.threads[recorded::ThreadId(track.index)];
  return {track.kind,
          name.valid() ? timeline.names[name] : fmt::format("process {} thread {}", process, number), process,
          0, number};
}

}  // namespace

Table<TrackId, Track> tracks_of(const Timeline& timeline) {
  Table<TrackId, Track> tracks;
  for (const TrackRef track : timeline.track_order) tracks.add(track_of(timeline, track));
  if (timeline.is_traced()) return tracks;
  for (const recorded::ThreadId thread : timeline.threads.ids()) {
    for (const TrackKind kind : {TrackKind::Host, TrackKind::Engine})
      tracks.add(track_of(timeline, {kind, thread.index}));
  }
  for (const recorded::StreamId stream : timeline.streams.ids())
    tracks.add(track_of(timeline, {TrackKind::Stream, stream.index}));
  return tracks;
}

Span span_of(const Timeline& timeline, const SpanRef& span) {
  const Overloaded name_of{
      [&](const recorded::Copy& copy) -> std::string_view {
        return copy.label.valid() ? timeline.names[copy.label] : name_of_copy(copy.direction);
      },
      [](const recorded::Fill&) { return kFillName; },
      [&](const auto& record) -> std::string_view { return timeline.names[record.name]; }};
  return visit_record(timeline, span, [&](const auto& record) {
    return Span{span, name_of(record), record.start, record.end};
  });
}

std::vector<Span> spans_of(const Timeline& timeline) {
  std::vector<Span> spans;
  spans.reserve(timeline.ranges.size() + timeline.calls.size() + timeline.kernels.size() +
                timeline.copies.size() + timeline.fills.size());
  for (const SpanRef& span : timeline.span_order) spans.push_back(span_of(timeline, span));
  if (timeline.is_traced()) return spans;
  const auto add = [&](std::size_t track, SpanKind kind, RecordKind record, Bytes bytes = {}) {
    const std::int32_t index = spans.empty() || spans.back().record != record ? 0 : spans.back().index + 1;
    spans.push_back(span_of(timeline, {TrackId(track), kind, record, index, bytes}));
  };
  for (const recorded::Range& range : timeline.ranges) {
    add(2UL * range.thread.index + (range.kind == recorded::RangeKind::Free ? 1 : 0),
        kind_of_range(timeline, range), RecordKind::Range);
  }
  for (const recorded::Call& call : timeline.calls)
    add(2UL * call.thread.index, kind_of_call(timeline.names[call.name]), RecordKind::Call);
  const std::size_t first_stream = 2 * timeline.threads.size();
  for (const recorded::Kernel& kernel : timeline.kernels)
    add(first_stream + kernel.stream.index, SpanKind::Kernel, RecordKind::Kernel);
  for (const recorded::Copy& copy : timeline.copies)
    add(first_stream + copy.stream.index, kind_of_copy(copy.direction), RecordKind::Copy, copy.bytes);
  for (const recorded::Fill& fill : timeline.fills)
    add(first_stream + fill.stream.index, SpanKind::Fill, RecordKind::Fill, fill.bytes);
  return spans;
}

}  // namespace offsim
