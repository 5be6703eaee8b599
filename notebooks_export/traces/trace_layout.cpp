#include "offsim/notebooks_export/traces/trace_layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "offsim/core/json.hpp"
#include "offsim/notebooks_export/traces/feeds.hpp"
#include "offsim/sim/engine/stalls.hpp"

namespace offsim {
namespace {

// HolisticTraceAnalysis stores the positions of events in the narrowest type that holds the correlation ids,
// so these must not fit 16 bits.
constexpr std::int64_t kCorrelationsAbove = 100'000;

// Keeps the recorded ids that fit, and makes up unused ones for the rest.
class IdSpace {
 public:
  void reserve(std::int64_t recorded) { taken_.insert(recorded); }
  std::int64_t fresh() {
    while (taken_.contains(next_)) ++next_;
    return next_++;
  }
  std::int64_t of(std::int64_t recorded) {
    if (recorded >= 0 && recorded < nsight::kIdLimit) return recorded;
    if (!replaced_.contains(recorded)) replaced_[recorded] = fresh();
    return replaced_[recorded];
  }

 private:
  std::set<std::int64_t> taken_;
  std::map<std::int64_t, std::int64_t> replaced_;
  std::int64_t next_ = 1;
};

Table<TrackId, LaidTrack> lay_tracks(const Table<TrackId, Track>& tracks) {
  IdSpace processes, threads;
  for (const Track& track : tracks) {
    processes.reserve(track.process);
    if (track.kind != TrackKind::Stream) threads.reserve(track.number);
  }
  Table<TrackId, LaidTrack> laid;
  for (const Track& track : tracks) {
    const bool is_stream = track.kind == TrackKind::Stream;
    laid.add({track, is_stream ? threads.fresh() : threads.of(track.number), is_stream ? track.number : 0});
    laid.back().process = processes.of(track.process);
  }
  return laid;
}

// One track, with the ends of the spans that are open on it, the innermost last.
struct OpenTrack {
  TrackId track;
  std::vector<Nanoseconds> open;

  bool fits(const Span& span, bool may_nest) {
    while (!open.empty() && open.back() <= span.start) open.pop_back();
    return open.empty() || (may_nest && span.end <= open.back());
  }
};

// Leaves out empty tracks, and adds those on which the spans nest or follow each other.
Table<TrackId, Track> separate_overlaps(const Table<TrackId, Track>& tracks, std::vector<Span>& spans) {
  Table<TrackId, std::vector<Span*>> members(tracks.size());
  for (Span& span : spans) members[span.track].push_back(&span);
  Table<TrackId, Track> separated;
  for (const TrackId id : tracks.ids()) {
    Track track = tracks[id];
    if (track.kind == TrackKind::Engine && !members[TrackId(id.index - 1)].empty()) track.name += " ranges";
    const bool may_nest = track.kind != TrackKind::Stream;
    std::ranges::stable_sort(members[id], {}, [&](const Span* span) {
      return std::pair(span->start, may_nest ? span->start - span->end : span->end - span->start);
    });
    std::vector<OpenTrack> used;
    for (Span* span : members[id]) {
      auto place = std::ranges::find_if(used, [&](OpenTrack& each) { return each.fits(*span, may_nest); });
      if (place == used.end()) {
        place = used.insert(place, {separated.add(track), {}});
        if (used.size() > 1) separated.back().name += fmt::format(" (overlap {})", used.size() - 1);
      }
      place->open.push_back(span->end);
      span->track = place->track;
    }
  }
  return separated;
}

// One GPU's kernels must not hide another's stalls.
void add_stalls_of_each_gpu(Table<TrackId, Track>& tracks, std::vector<Span>& spans,
                            std::set<std::string>& names) {
  std::set<std::int64_t> gpus;
  for (const Track& track : tracks) {
    if (track.kind == TrackKind::Stream) gpus.insert(track.device);
  }
  const auto recorded_spans = std::ssize(spans);
  for (const std::int64_t gpu : gpus) {
    std::vector<Span> part;
    std::copy_if(spans.begin(), spans.begin() + recorded_spans, std::back_inserter(part),
                 [&](const Span& span) { return !span.is_work() || tracks[span.track].device == gpu; });
    const std::int64_t no_thread = std::numeric_limits<std::int64_t>::min() + std::ssize(tracks);
    const std::string name = gpus.size() == 1 ? "stalls" : fmt::format("GPU {} stalls", gpu);
    const TrackId track = tracks.add({TrackKind::Engine, name, tracks.front().process, 0, no_thread});
    for (const Stall& stall : find_stalls(part))
      spans.push_back({{track, SpanKind::Stall}, *names.insert(stall.name).first, stall.start, stall.end});
  }
}

void add_row(TraceLayout& layout, const Span& span) {
  const Timeline& timeline = layout.timeline;
  const std::size_t at = layout.rows.size();
  layout.rows_of[span.record].push_back(at);
  TraceRow& row = layout.rows.emplace_back(TraceRow{span});
  if (span.record == RecordKind::Range) row.domain = domain_of_kind(span.kind);
  if (span.kind == SpanKind::Module) {
    const recorded::Range& range = timeline.ranges[recorded::RangeId(span.index)];
    if (range.domain.valid()) row.domain = timeline.names[range.domain];
    if (range.role == recorded::RangeRole::Module)
      row.name = *layout.made_names.insert(fmt::format("{}{}", kModulePrefix, span.name)).first;
  }
  const recorded::Work* work = span.record == RecordKind::Fill ? &timeline.fills[span.index] : nullptr;
  if (span.record == RecordKind::Kernel) work = row.kernel = &timeline.kernels[span.index];
  if (span.record == RecordKind::Copy) work = row.copy = &timeline.copies[span.index];
  if (work == nullptr) return;
  if (work->layer.valid()) row.layer = timeline.names[timeline.ranges[work->layer].name];
  if (work->call.valid()) layout.flows.push_back({Flow::Kind::Issues, layout.row_of(work->call), at});
}

void add_wait(TraceLayout& layout, const recorded::Sync& sync) {
  using enum recorded::SyncKind;
  const Timeline& timeline = layout.timeline;
  const bool says_more_than_its_call =
      sync.device != recorded::kUnknownDevice || sync.stream.valid() || sync.event.valid();
  if (!sync.call.valid() || !says_more_than_its_call) return;
  CallWait wait{.kind = sync.kind, .call = layout.row_of(sync.call), .device = sync.device};
  // A query is exported as CUPTI reports it: as a wait.
  if (sync.kind == Query) wait.kind = sync.stream.valid() ? HostWaitsForStream : HostWaitsForEvent;
  if (sync.stream.valid()) {
    wait.stream = timeline.streams[sync.stream].number;
    wait.device = timeline.streams[sync.stream].device;
  }
  if (sync.event.valid() && timeline.events[sync.event].call.valid()) {
    const recorded::Stream& stream = timeline.streams[timeline.events[sync.event].stream];
    wait.event_call = layout.row_of(timeline.events[sync.event].call);
    wait.event_stream = stream.number;
    if (!wait.stream) wait.device = stream.device;
  }
  layout.waits.push_back(wait);
}

// Ties work to its call, and uploads to their readers. As in CUPTI, ids rise with the time of the call.
void correlate(TraceLayout& layout) {
  std::int64_t last = kCorrelationsAbove;
  for (const std::size_t at : layout.order) {
    if (layout.rows[at].record == RecordKind::Call) layout.rows[at].correlation = ++last;
  }
  for (const Flow& flow : layout.flows) layout.rows[flow.to].correlation = layout.rows[flow.from].correlation;
  for (TraceRow& row : layout.rows) {
    if (row.is_work() && row.correlation == 0) row.correlation = ++last;
  }
  for (const recorded::Feed& feed : recorded::find_feeds(layout.timeline)) {
    const std::size_t copy = layout.rows_of[RecordKind::Copy][feed.copy];
    const std::size_t kernel = layout.rows_of[RecordKind::Kernel][feed.kernel];
    layout.rows[copy].feeds = layout.rows[kernel].correlation;
    layout.flows.push_back({Flow::Kind::Feeds, copy, kernel});
  }
}

}  // namespace

std::string TraceRow::profiler_name() const {
  using enum recorded::Direction;
  if (record == RecordKind::Fill) return "Memset (Device)";
  if (copy == nullptr) return std::string(name);
  const bool is_pinned = copy->host_memory() == recorded::Memory::Pinned;
  const char* host = copy->host_memory() == recorded::Memory::Pageable ? "Pageable"
                     : is_pinned                                       ? "Pinned"
                                                                       : "Host";
  if (copy->direction == HostToDevice) return fmt::format("Memcpy HtoD ({} -> Device)", host);
  if (copy->direction == DeviceToHost) return fmt::format("Memcpy DtoH (Device -> {})", host);
  if (copy->direction == DeviceToDevice) return "Memcpy DtoD (Device -> Device)";
  if (copy->direction == Peer) return "Memcpy PtoP (Device -> Device)";
  return copy->direction == HostToHost ? "Memcpy HtoH (Host -> Host)" : "Memcpy Unknown";
}

std::string valid_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char letter) { return letter <= '~'; })) return std::string(text);
  return Json::parse(dump_json(Json(text), -1)).get<std::string>();
}

TraceLayout::TraceLayout(const Timeline& shown)
    : timeline(shown), source(shown.source + (shown.is_complete() ? "" : " (incomplete)")) {
  Table<TrackId, Track> all_tracks = tracks_of(timeline);
  rows.reserve(timeline.span_order.size());
  for (const SpanRef& span : timeline.span_order) add_row(*this, span_of(timeline, span));
  if (!timeline.is_traced()) {
    std::vector<Span> spans = spans_of(timeline);
    all_tracks = separate_overlaps(all_tracks, spans);
    if (std::ranges::count(spans, SpanKind::Stall, &Span::kind) == 0)
      add_stalls_of_each_gpu(all_tracks, spans, made_names);
    rows.reserve(spans.size());
    for (const Span& span : spans) add_row(*this, span);
  }
  tracks = lay_tracks(all_tracks);
  for (const recorded::Sync& sync : timeline.syncs) add_wait(*this, sync);
  std::map<recorded::NameId, std::size_t> counter_of;
  for (const recorded::Level& level : timeline.levels) {
    const auto [known, is_new] = counter_of.emplace(level.name, counters.size());
    if (is_new) counters.push_back({timeline.names[level.name]});
    counters[known->second].samples.push_back(level);
  }
  order.resize(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t at) {
    const TraceRow& row = rows[at];
    const int cause_first = row.end > row.start || !row.is_work() ? 0
                            : row.record == RecordKind::Kernel    ? 2
                                                                  : 1;
    return std::tuple(row.start, row.start - row.end, cause_first);
  });
  correlate(*this);
}

}  // namespace offsim
