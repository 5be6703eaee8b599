#include "offsim/sim/engine/stalls.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace offsim {
namespace {

// An instant belongs to the first of these that is going on.
enum StallRank : std::uint8_t {
  kComputing,
  kOnCpu,
  kUploading,
  kDownloading,
  kPinning,
  kOnDisk,
  kOnHost,
  kRanks
};
constexpr std::array<std::string_view, kRanks> kStallCauses{
    "", "CPU compute", "exposed upload", "copy-back", "pinning", "disk", "host overhead"};

std::optional<StallRank> stall_rank(const Span& span) {
  if (span.repeats_work()) return std::nullopt;
  switch (span.kind) {
    case SpanKind::Kernel:
    case SpanKind::DeviceCopy:
    case SpanKind::Fill:
      return kComputing;
    case SpanKind::CpuKernel:
      return kOnCpu;
    case SpanKind::Upload:
      return kUploading;
    case SpanKind::Download:
      return kDownloading;
    case SpanKind::Pin:
      return kPinning;
    case SpanKind::Disk:
      return kOnDisk;
    case SpanKind::HostWork:
      return kOnHost;
    default:
      return std::nullopt;
  }
}

struct SpanEdge {
  Nanoseconds time;
  std::size_t span = 0;
  std::optional<StallRank> rank;  // none: an end of the timeline
};

std::vector<SpanEdge> span_edges(const std::vector<Span>& spans) {
  std::vector<SpanEdge> edges{{spans.front().start}, {spans.front().end}};
  for (std::size_t index = 0; index < spans.size(); ++index) {
    const Span& span = spans[index];
    edges[0].time = std::min(edges[0].time, span.start);
    edges[1].time = std::max(edges[1].time, span.end);
    const auto rank = stall_rank(span);
    if (rank && span.start < span.end)
      edges.insert(edges.end(), {{span.start, index, rank}, {span.end, index, rank}});
  }
  std::ranges::sort(edges, {}, [](const SpanEdge& edge) { return edge.time.count(); });
  return edges;
}

}  // namespace

std::vector<Stall> find_stalls(const std::vector<Span>& spans) {
  if (spans.empty()) return {};
  const std::vector<SpanEdge> edges = span_edges(spans);
  std::vector<Stall> stalls;
  std::set<std::pair<StallRank, std::size_t>> running;
  for (std::size_t index = 0; index + 1 < edges.size(); ++index) {
    const SpanEdge& edge = edges[index];
    if (edge.rank && running.erase({*edge.rank, edge.span}) == 0) running.emplace(*edge.rank, edge.span);
    const Nanoseconds end = edges[index + 1].time;
    const StallRank rank = running.empty() ? kOnHost : running.begin()->first;
    if (end == edge.time || rank == kComputing) continue;

    std::string name = std::string(kStallCauses[rank]) + ": ";
    name += running.empty() ? "issuing work" : spans[running.begin()->second].name;
    if (!stalls.empty() && stalls.back().end == edge.time && stalls.back().name == name) {
      stalls.back().end = end;
    } else {
      stalls.push_back({std::move(name), edge.time, end});
    }
  }
  return stalls;
}

void add_stalls(TimelineBuilder& builder) {
  const TrackId track = builder.add_track(TrackKind::Engine, "stalls");
  for (const Stall& stall : find_stalls(spans_of(builder.timeline)))
    builder.add({{track, SpanKind::Stall}, stall.name, stall.start, stall.end});
}

}  // namespace offsim
