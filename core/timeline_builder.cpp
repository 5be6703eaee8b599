#include "offsim/core/timeline_builder.hpp"

#include <tuple>

namespace offsim {
namespace {

constexpr std::int64_t kTracedProcess = 1;
constexpr std::int64_t kFirstStreamNumber = 7;  // what CUPTI calls the default stream in PyTorch's traces

template <class Rows>
void add_record(Span& span, RecordKind kind, Rows& rows, const typename Rows::value_type& record) {
  span.record = kind;
  span.index = static_cast<std::int32_t>(rows.size());
  rows.push_back(record);
}

}  // namespace

recorded::NameId NameIndex::add(Timeline& timeline, std::string_view text) {
  if (const auto known = ids_.find(text); known != ids_.end()) return known->second;
  return ids_[std::string(text)] = timeline.names.add(std::string(text));
}

TrackId TimelineBuilder::add_track(TrackKind kind, std::string_view title) {
  const std::int32_t index =
      kind == TrackKind::Stream
          ? timeline.streams
                .add({kTracedProcess, 0, kFirstStreamNumber + std::ssize(timeline.streams), name(title)})
                .index
          : timeline.threads.add({kTracedProcess, 1 + std::ssize(timeline.track_order), name(title)}).index;
  open_.emplace_back();
  return timeline.track_order.add({kind, index});
}

SpanId TimelineBuilder::add(Span span, bool pageable) {
  if (timeline.track_order[span.track].kind == TrackKind::Stream) {
    add_work_record(span, pageable);
  } else {
    add_host_record(span);
  }
  return timeline.span_order.add(SpanRef(span));
}

void TimelineBuilder::add_host_record(Span& span) {
  using enum recorded::RangeRole;
  const TrackRef track = timeline.track_order[span.track];
  const recorded::ThreadId thread(track.index);
  const bool may_be_call =
      span.kind == SpanKind::Wait || span.kind == SpanKind::Pin || span.kind == SpanKind::HostWork;
  if (span.kind == SpanKind::Call || (may_be_call && is_api_function(span.name)))
    return add_record(span, RecordKind::Call, timeline.calls,
                      {span.start, span.end, thread, name(span.name)});
  recorded::Range range{span.start, span.end, thread, name(span.name)};
  if (track.kind == TrackKind::Engine) range.kind = recorded::RangeKind::Free;
  range.role = span.kind == SpanKind::Module ? Annotation : span.kind == SpanKind::Pass ? Step : Exported;
  if (range.role == Exported) range.domain = name(domain_of_kind(span.kind));
  add_record(span, RecordKind::Range, timeline.ranges, range);
}

void TimelineBuilder::add_work_record(Span& span, bool pageable) {
  using recorded::Memory;
  using enum recorded::Direction;
  const recorded::Work work{span.start, span.end, recorded::StreamId(timeline.track_order[span.track].index),
                            recorded::CallId(std::ssize(timeline.calls) - 1)};
  if (span.kind == SpanKind::Kernel)
    return add_record(span, RecordKind::Kernel, timeline.kernels, {work, name(span.name)});
  if (span.kind == SpanKind::Fill)
    return add_record(span, RecordKind::Fill, timeline.fills, {work, span.bytes});
  const Memory host = pageable ? Memory::Pageable : Memory::Pinned;
  recorded::Copy copy{work, span.bytes, DeviceToDevice, Memory::Device, Memory::Device};
  if (span.kind == SpanKind::Upload) copy = {work, span.bytes, HostToDevice, host, Memory::Device};
  if (span.kind == SpanKind::Download) copy = {work, span.bytes, DeviceToHost, Memory::Device, host};
  if (!span.name.empty() && span.name != name_of_copy(copy.direction)) copy.label = name(span.name);
  add_record(span, RecordKind::Copy, timeline.copies, copy);
}

SpanId TimelineBuilder::add_call(TrackId host, SpanKind work, Nanoseconds start, Nanoseconds end) {
  const char* function = work == SpanKind::Kernel ? "cudaLaunchKernel"
                         : work == SpanKind::Fill ? "cudaMemsetAsync"
                                                  : "cudaMemcpyAsync";
  return add({{host, SpanKind::Call}, function, start, end});
}

void TimelineBuilder::append(const Timeline& other, const std::string& prefix) {
  const std::size_t first_track = timeline.track_order.size(), first_call = timeline.calls.size();
  for (const Track& track : tracks_of(other)) add_track(track.kind, prefix + track.name);
  for (Span span : spans_of(other)) {
    span.track = TrackId(first_track + span.track.index);
    const recorded::Copy copy = span.record == RecordKind::Copy ? other.copies[span.index] : recorded::Copy();
    add(span, copy.host_memory() == recorded::Memory::Pageable);
    if (copy.feeds.valid()) timeline.copies.back().feeds = recorded::CallId(first_call + copy.feeds.index);
  }
  for (const recorded::Level& level : other.levels)
    timeline.levels.push_back({level.time, name(prefix + other.names[level.name]), level.bytes});
}

void TimelineBuilder::open(Span span) {
  span.end = span.start;
  open_[span.track].push_back(add(span));
}

void TimelineBuilder::close(TrackId track, Nanoseconds end) {
  if (open_[track].empty()) return;
  place(innermost(track), (*this)[innermost(track)].start, end);
  open_[track].pop_back();
}

void TimelineBuilder::place(SpanId span, Nanoseconds start, Nanoseconds end) {
  visit_record(timeline, timeline.span_order[span],
               [&](auto& record) { std::tie(record.start, record.end) = std::pair(start, end); });
}

void TimelineBuilder::set_reader(SpanId copy, SpanId kernel) {
  if (!copy.valid()) return;
  timeline.copies[timeline.span_order[copy].index].feeds =
      timeline.kernels[timeline.span_order[kernel].index].call;
}

}  // namespace offsim
