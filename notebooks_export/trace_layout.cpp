#include "offsim/notebooks_export/trace_layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "offsim/core/json.hpp"
#include "offsim/core/span_categories.hpp"

namespace offsim {
namespace {

constexpr std::int64_t kFirstStreamNumber = 7;  // what CUPTI calls the default stream in PyTorch's traces
// HolisticTraceAnalysis stores the positions of events in the narrowest type that holds the correlation ids,
// so these must not fit 16 bits.
constexpr std::int64_t kCorrelationsAbove = 100'000;

// Keeps the recorded ids that fit, and makes up unused ones for the rest.
class IdSpace {
 public:
  explicit IdSpace(std::int64_t first) : next_(first) {}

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
  std::int64_t next_;
};

Table<TrackId, LaidTrack> lay_tracks(const Table<TrackId, Track>& tracks) {
  IdSpace processes(1), threads(1), streams(kFirstStreamNumber);
  for (const Track& track : tracks) {
    if (!track.origin) continue;
    processes.reserve(track.origin->process);
    (track.kind == TrackKind::Stream ? streams : threads).reserve(track.origin->number);
  }
  const auto recorded =
      std::ranges::find_if(tracks, [](const Track& track) { return track.origin.has_value(); });
  const std::int64_t usual =
      recorded == tracks.end() ? processes.fresh() : processes.of(recorded->origin->process);
  Table<TrackId, LaidTrack> laid;
  for (const Track& track : tracks) {
    const auto& origin = track.origin;
    const bool is_stream = track.kind == TrackKind::Stream;
    LaidTrack& added = laid.emplace_back(LaidTrack{track.kind, track.name});
    added.process = origin ? processes.of(origin->process) : usual;
    added.thread = origin && !is_stream ? threads.of(origin->number) : threads.fresh();
    added.device = origin ? origin->device : 0;
    if (is_stream) added.stream = origin ? origin->number : streams.fresh();
  }
  return laid;
}

RowKind row_kind(const Span& span, TrackKind track) {
  switch (span.kind) {
    case SpanKind::Call:
      return RowKind::Call;
    case SpanKind::Wait:
    case SpanKind::Pin:
    case SpanKind::HostWork:
      return track == TrackKind::Host && is_api_function(span.name) ? RowKind::Call : RowKind::Range;
    case SpanKind::Kernel:
      return track == TrackKind::Stream ? RowKind::Kernel : RowKind::Range;
    case SpanKind::Upload:
    case SpanKind::Download:
    case SpanKind::DeviceCopy:
      return track == TrackKind::Stream ? RowKind::Copy : RowKind::Range;
    case SpanKind::Fill:
      return track == TrackKind::Stream ? RowKind::Fill : RowKind::Range;
    default:
      return RowKind::Range;
  }
}

// As in CUPTI, ids rise with the time of the call.
void correlate(TraceLayout& layout, const std::vector<Flow>& flows) {
  std::int64_t last = kCorrelationsAbove;
  for (const std::size_t at : layout.order) {
    if (layout.rows[at].kind == RowKind::Call) layout.rows[at].correlation = ++last;
  }
  for (const Flow& flow : flows) {
    if (flow.kind == Flow::Kind::Issues)
      layout.rows[flow.to].correlation = layout.rows[flow.from].correlation;
  }
  for (TraceRow& row : layout.rows) {
    if (row.is_work() && row.correlation == 0) row.correlation = ++last;
  }
  for (const Flow& flow : flows) {
    if (flow.kind == Flow::Kind::Feeds) layout.rows[flow.from].feeds = layout.rows[flow.to].correlation;
  }
}

}  // namespace

std::string_view TraceRow::domain() const {
  return span->kind == SpanKind::Module ? std::string_view(detail->domain) : domain_of_kind(span->kind);
}

std::string_view TraceRow::label() const {
  for (const std::string_view plain : {kUploadName, kDownloadName, kFillName, kDeviceCopyName, kPeerCopyName,
                                       kHostCopyName, kUnknownCopyName}) {
    if (name == plain) return {};
  }
  return name;
}

nsight::CopyKind TraceRow::copy_kind() const {
  if (span->kind == SpanKind::Upload) return nsight::kHostToDevice;
  if (span->kind == SpanKind::Download) return nsight::kDeviceToHost;
  if (name == kPeerCopyName) return nsight::kPeerToPeer;
  if (name == kHostCopyName) return nsight::kHostToHost;
  return name == kUnknownCopyName ? nsight::kUnknownCopy : nsight::kDeviceToDevice;
}

nsight::MemoryKind TraceRow::host_memory() const {
  if (!detail->host_memory_known) return nsight::kUnknownMemory;
  return span->pageable ? nsight::kPageable : nsight::kPinned;
}

std::string TraceRow::profiler_name() const {
  if (kind == RowKind::Fill) return "Memset (Device)";
  if (kind != RowKind::Copy) return std::string(name);
  const char* host = !detail->host_memory_known ? "Host" : span->pageable ? "Pageable" : "Pinned";
  switch (copy_kind()) {
    case nsight::kHostToDevice:
      return fmt::format("Memcpy HtoD ({} -> Device)", host);
    case nsight::kDeviceToHost:
      return fmt::format("Memcpy DtoH (Device -> {})", host);
    case nsight::kDeviceToDevice:
      return "Memcpy DtoD (Device -> Device)";
    case nsight::kPeerToPeer:
      return "Memcpy PtoP (Device -> Device)";
    case nsight::kHostToHost:
      return "Memcpy HtoH (Host -> Host)";
    default:
      return "Memcpy Unknown";
  }
}

std::string valid_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char letter) { return letter <= '~'; })) return std::string(text);
  return Json::parse(dump_json(Json(text), -1)).get<std::string>();
}

TraceLayout::TraceLayout(const Timeline& timeline) : tracks(lay_tracks(timeline.tracks)) {
  static const SpanDetail no_detail;
  rows.reserve(timeline.spans.size());
  for (const Span& span : timeline.spans) {
    rows.push_back({row_kind(span, tracks[span.track].kind), span.track, span.name, &span, &no_detail,
                    span.start, span.end});
  }
  for (const SpanDetail& detail : timeline.details) rows[detail.span].detail = &detail;
  order.resize(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t at) {
    const TraceRow& row = rows[at];
    const int cause_first = row.end > row.start || !row.is_work() ? 0 : row.kind == RowKind::Kernel ? 2 : 1;
    return std::tuple(row.start, row.start - row.end, cause_first);
  });
  correlate(*this, timeline.flows);
}

}  // namespace offsim
