#include "offsim/profiler/summary.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>

namespace offsim::recorded {
namespace {

void add(Totals& totals, const Kernel& kernel) {
  ++totals.kernels;
  totals.kernel_time += kernel.end - kernel.start;
}

void add(Totals& totals, const Copy& copy) {
  if (copy.direction == Direction::HostToDevice) {
    totals.h2d_bytes += copy.bytes;
    totals.h2d_time += copy.end - copy.start;
  } else if (copy.direction == Direction::DeviceToHost) {
    totals.d2h_bytes += copy.bytes;
    totals.d2h_time += copy.end - copy.start;
  }
}

void measure_extent(const Timeline& run, Summary& summary) {
  if (!run.has_gpu_work()) return;
  std::set<StreamId> streams;
  Nanoseconds first(std::numeric_limits<std::int64_t>::max());
  Nanoseconds last;
  const auto cover = [&](const auto& all_work) {
    for (const Work& work : all_work) {
      streams.insert(work.stream);
      first = std::min(first, work.start);
      last = std::max(last, work.end);
    }
  };
  cover(run.kernels);
  cover(run.copies);
  cover(run.fills);
  summary.streams = static_cast<std::int64_t>(streams.size());
  std::set<std::pair<std::int64_t, std::int64_t>> ids;
  for (const StreamId id : streams) ids.emplace(run.streams[id].device, run.streams[id].number);
  summary.stream_ids = static_cast<std::int64_t>(ids.size());
  summary.span = last - first;
}

}  // namespace

Summary summarize(const Timeline& run) {
  Summary summary;
  std::map<NameId, Totals> by_name;
  const auto count = [&](const auto& work) {
    add(summary, work);
    add(by_name[work.layer.valid() ? run.ranges[work.layer].name : NameId()], work);
  };
  std::ranges::for_each(run.kernels, count);
  std::ranges::for_each(run.copies, count);
  for (const Range& range : run.ranges) {
    if (const auto layer = by_name.extract(range.name))
      summary.layers.push_back({layer.mapped(), run.names[range.name]});
  }
  if (const auto outside = by_name.extract(NameId()))
    summary.layers.push_back({outside.mapped(), std::nullopt});
  measure_extent(run, summary);
  return summary;
}

}  // namespace offsim::recorded
