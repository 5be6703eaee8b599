#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <tuple>
#include <unordered_map>

#include "offsim/core/error.hpp"
#include "offsim/core/nsight_schema.hpp"
#include "offsim/profiler/import/database.hpp"
#include "offsim/profiler/import/deferred_ranges.hpp"
#include "offsim/profiler/import/importers.hpp"
#include "offsim/profiler/import/run_builder.hpp"
#include "offsim/profiler/import/trace_names.hpp"

namespace offsim::recorded {
namespace {

using Columns = std::vector<std::string_view>;

class NsightImporter {
 public:
  explicit NsightImporter(const Database& database) : database_(database) {}

  Timeline read(const std::string& origin) {
    database_.for_each_row("StringIds", {"id", "value"}, 2, [&](const DatabaseRow& row) {
      if (row.number(0)) strings_[*row.number(0)] = row.text(1).value_or("");
    });
    read_descriptions();
    read_calls();
    read_work();
    read_events();
    read_syncs();
    read_ranges();
    read_memory_use();
    return builder_.finish(origin, "an Nsight Systems report");
  }

 private:
  // The columns that every table of GPU activity starts with.
  enum Common : std::uint8_t { kStart, kEnd, kDevice, kStream, kCorrelation, kProcess, kOwn };

  // A name is an id in StringIds, or in some tools' files the text itself.
  std::optional<std::string_view> text_in(const DatabaseRow& row, int column) const {
    const auto id = row.number(column);
    if (!id) return row.text(column);
    const auto found = strings_.find(*id);
    return found == strings_.end() ? std::nullopt : std::optional<std::string_view>(found->second);
  }

  ThreadId thread_of(std::int64_t global) {
    return builder_.thread(nsight::process_of(global), nsight::thread_of(global));
  }

  static Correlation cause_in(const DatabaseRow& row) {
    return {row.number(kCorrelation).value_or(kNoCorrelation),
            row.number(kProcess) ? nsight::process_of(row.count(kProcess)) : kAnyProcess};
  }

  StreamId stream_in(const DatabaseRow& row) {
    return builder_.stream(cause_in(row).process, row.number(kDevice).value_or(kUnknownDevice),
                           row.count(kStream));
  }

  std::optional<Work> times_in(const DatabaseRow& row) {
    const auto start = row.number(kStart), end = row.number(kEnd);
    if (!start || !end || *end < *start) {
      ++builder_.run().untimed_records;
      return std::nullopt;
    }
    last_time_ = std::max(last_time_, Nanoseconds(*end));
    return Work{Nanoseconds(*start), Nanoseconds(*end)};
  }

  void for_each_work(std::string_view table, const Columns& own,
                     const std::function<void(const DatabaseRow&, const Work&)>& visit) {
    Columns columns{"start", "end", "deviceId", "streamId", "correlationId", "globalPid"};
    columns.insert(columns.end(), own.begin(), own.end());
    database_.for_each_row(table, columns, kCorrelation, [&](const DatabaseRow& row) {
      auto work = times_in(row);
      if (!work) return;
      work->stream = stream_in(row);
      visit(row, *work);
    });
  }

  void read_calls() {
    for (const char* table : {"CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_DRIVER"}) {
      database_.for_each_row(
          table, {"start", "end", "globalTid", "correlationId", "nameId", "returnValue"}, 2,
          [&](const DatabaseRow& row) {
            if (const auto times = times_in(row)) {
              builder_.add_call({times->start, times->end, thread_of(row.count(2)), {}, {}, row.count(5)},
                                text_in(row, 4).value_or("unnamed call"),
                                row.number(3).value_or(kNoCorrelation));
            }
          });
    }
  }

  void read_work() {
    for_each_work(
        "CUPTI_ACTIVITY_KIND_KERNEL",
        {"demangledName", "shortName", "gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ",
         "registersPerThread"},
        [&](const DatabaseRow& row, const Work& work) {
          const auto own = [&](int column) { return row.count(kOwn + column); };
          const auto name = text_in(row, kOwn).value_or(text_in(row, kOwn + 1).value_or("unnamed kernel"));
          builder_.add_kernel(
              {work, builder_.name(name), {own(2), own(3), own(4)}, {own(5), own(6), own(7)}, own(8)},
              cause_in(row));
        });
    for_each_work("CUPTI_ACTIVITY_KIND_MEMCPY",
                  {"bytes", "copyKind", "srcKind", "dstKind", "copyCount", "offsimLabel", "offsimFeeds"},
                  [&](const DatabaseRow& row, const Work& work) {
                    Copy copy{work,
                              Bytes(row.count(kOwn)),
                              direction_of_kind(row.count(kOwn + 1)),
                              memory_of_kind(row.number(kOwn + 2)),
                              memory_of_kind(row.number(kOwn + 3)),
                              std::max<std::int64_t>(row.count(kOwn + 4), 1)};
                    if (const auto label = text_in(row, kOwn + 5)) copy.label = builder_.name(*label);
                    builder_.add_copy(copy, cause_in(row), row.number(kOwn + 6));
                  });
    for_each_work("CUPTI_ACTIVITY_KIND_MEMSET", {"bytes"}, [&](const DatabaseRow& row, const Work& work) {
      builder_.add_fill({work, Bytes(row.count(kOwn))}, cause_in(row));
    });
    std::int64_t graphs = 0;
    database_.for_each_row("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", {"start"}, 0,
                           [&](const DatabaseRow&) { ++graphs; });
    if (graphs > 0) {
      builder_.run().problems.push_back(fmt::format(
          "the kernels of {} CUDA graph launches are missing; record with nsys --cuda-graph-trace=node",
          graphs));
    }
  }

  // Older releases have only eventId, which is reused. The recording meant is then the last before the wait.
  using EventKey = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::int64_t>;
  static EventKey event_key(const DatabaseRow& row) {
    const std::int64_t sync_id = row.count(kOwn + 1);
    return {cause_in(row).process, sync_id, sync_id > 0 ? 0 : row.count(kOwn), row.count(kCorrelation)};
  }

  void read_events() {
    database_.for_each_row(
        "CUPTI_ACTIVITY_KIND_CUDA_EVENT",
        {"start", "end", "deviceId", "streamId", "correlationId", "globalPid", "eventId", "eventSyncId"}, 0,
        [&](const DatabaseRow& row) {
          events_[event_key(row)] = builder_.add_event(stream_in(row), cause_in(row));
        });
  }

  EventId event_awaited(const DatabaseRow& row) const {
    auto [process, sync_id, event, correlation] = event_key(row);
    if (sync_id > 0) correlation = std::numeric_limits<std::int64_t>::max();
    const auto first = events_.lower_bound({process, sync_id, event, 0});
    const auto later = events_.upper_bound({process, sync_id, event, correlation});
    return first == later ? EventId() : std::prev(later)->second;
  }

  void read_syncs() {
    static const std::map<std::int64_t, SyncKind> kinds{
        {nsight::kEventSync, SyncKind::HostWaitsForEvent},
        {nsight::kStreamWaitEvent, SyncKind::StreamWaitsForEvent},
        {nsight::kStreamSync, SyncKind::HostWaitsForStream},
        {nsight::kContextSync, SyncKind::HostWaitsForDevice}};
    database_.for_each_row("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION",
                           {"start", "end", "deviceId", "streamId", "correlationId", "globalPid", "eventId",
                            "eventSyncId", "syncType"},
                           2, [&](const DatabaseRow& row) {
                             const auto kind = kinds.find(row.count(kOwn + 2));
                             const auto times = kind == kinds.end() ? std::nullopt : times_in(row);
                             if (!times) return;
                             Sync sync{
                                 times->start,
                                 times->end,
                                 kind->second,
                                 {},
                                 std::max(row.number(kDevice).value_or(kUnknownDevice), kUnknownDevice)};
                             if (const std::int64_t stream = row.number(kStream).value_or(-1);
                                 stream >= 0 && stream != nsight::kNoId)
                               sync.stream = stream_in(row);
                             if (sync.kind <= SyncKind::HostWaitsForEvent) sync.event = event_awaited(row);
                             builder_.add_sync(sync, cause_in(row));
                           });
  }

  void read_ranges() {
    const Columns columns{"start", "end", "eventType", "text", "textId", "globalTid", "domainId"};
    const auto text_of = [&](const DatabaseRow& row) {
      return row.text(3).value_or(text_in(row, 4).value_or(""));
    };
    const auto domain_key = [](const DatabaseRow& row) {
      return std::pair(nsight::process_of(row.count(5)), row.count(6));
    };
    std::map<std::pair<std::int64_t, std::int64_t>, std::string> domains;
    database_.for_each_row("NVTX_EVENTS", columns, 1, [&](const DatabaseRow& row) {
      if (row.number(2) == nsight::kNvtxDomain) domains[domain_key(row)] = text_of(row);
      if (row.number(kEnd)) last_time_ = std::max(last_time_, Nanoseconds(*row.number(kEnd)));
    });
    database_.for_each_row("NVTX_EVENTS", columns, 1, [&](const DatabaseRow& row) {
      const std::int64_t type = row.number(2).value_or(nsight::kNvtxPushPop);
      if (type != nsight::kNvtxPushPop && type != nsight::kNvtxStartEnd && type != nsight::kNvtxMark) return;
      if (!row.number(kStart)) return void(++builder_.run().untimed_records);
      Range range{Nanoseconds(*row.number(kStart)), {}, thread_of(row.count(5))};
      range.kind = type == nsight::kNvtxPushPop ? RangeKind::Nested
                   : type == nsight::kNvtxMark  ? RangeKind::Mark
                                                : RangeKind::Free;
      // A range without an end was still open when the capture stopped.
      const Nanoseconds end = row.number(kEnd) ? Nanoseconds(*row.number(kEnd)) : last_time_;
      range.end = range.kind == RangeKind::Mark ? range.start : std::max(range.start, end);
      std::string& domain = domains[domain_key(row)];
      if (domain.empty() && row.count(6) != 0) domain = fmt::format("domain {}", row.count(6));
      if (const auto deferred = parse_deferred_domain(domain))
        return add_deferred_range(builder_, *deferred, range, text_of(row));
      builder_.add_range(range, text_of(row), domain, RangeRole::Annotation);
    });
  }

  // There with nsys --cuda-memory-usage=true. What was allocated before the capture is not counted.
  void read_memory_use() {
    std::vector<Level> changes;
    database_.for_each_row(
        "CUDA_GPU_MEMORY_USAGE_EVENTS", {"start", "deviceId", "bytes", "memKind", "memoryOperationType"}, 0,
        [&](const DatabaseRow& row) {
          if (!row.number(0) || memory_of_kind(row.number(3)) != Memory::Device) return;
          changes.push_back({Nanoseconds(*row.number(0)),
                             builder_.name(fmt::format("GPU {} memory held", row.count(1))),
                             Bytes(row.count(4) == nsight::kAllocation ? row.count(2) : -row.count(2))});
        });
    std::ranges::stable_sort(changes, {}, &Level::time);
    std::map<NameId, Bytes> held;
    for (const Level& change : changes) {
      held[change.name] = std::max(held[change.name] + change.bytes, Bytes(0));
      builder_.run().levels.push_back({change.time, change.name, held[change.name]});
    }
  }

  void read_descriptions() {
    Timeline& run = builder_.run();
    database_.for_each_row("TARGET_INFO_GPU", {"id", "name", "totalMemory"}, 0, [&](const DatabaseRow& row) {
      run.gpus.push_back({row.count(0), std::string(text_in(row, 1).value_or("")), Bytes(row.count(2))});
    });
    // The rest is in offsim's own exports only.
    database_.for_each_row("META_DATA_EXPORT", {"name", "value"}, 0, [&](const DatabaseRow& row) {
      if (row.text(0) == nsight::kSourceKey) run.source = row.text(1).value_or("");
    });
    database_.for_each_row(
        "OFFSIM_TRACKS", {"globalTid", "deviceId", "streamId", "name"}, 0, [&](const DatabaseRow& row) {
          const std::string_view name = row.text(3).value_or("");
          if (!row.number(2)) return builder_.name_thread(thread_of(row.count(0)), name);
          builder_.name_stream(
              builder_.stream(nsight::process_of(row.count(0)), row.number(1).value_or(0), row.count(2)),
              name);
        });
    database_.for_each_row("OFFSIM_COUNTERS", {"time", "nameId", "bytes"}, 0, [&](const DatabaseRow& row) {
      run.levels.push_back({Nanoseconds(row.number(0).value_or(0)),
                            builder_.name(text_in(row, 1).value_or("")), Bytes(row.count(2))});
    });
  }

  const Database& database_;
  RunBuilder builder_;
  std::unordered_map<std::int64_t, std::string> strings_;
  std::map<EventKey, EventId> events_;  // by process, eventSyncId, eventId and correlation
  Nanoseconds last_time_{std::numeric_limits<std::int64_t>::min()};
};

}  // namespace

Timeline import_nsight(const std::filesystem::path& database, const std::string& origin) {
  const Database opened(database, origin);
  if (!opened.has_any_table())
    throw InputError(fmt::format("{}: empty: an SQLite file without tables", origin));
  if (!opened.has_table("StringIds") && !opened.has_table("CUPTI_ACTIVITY_KIND_KERNEL") &&
      !opened.has_table("CUPTI_ACTIVITY_KIND_MEMCPY")) {
    throw InputError(
        fmt::format("{}: foreign: an SQLite file, but not an Nsight Systems export; make one with nsys "
                    "export --type sqlite",
                    origin));
  }
  return NsightImporter(opened).read(origin);
}

}  // namespace offsim::recorded
