#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "offsim/core/timeline.hpp"

// The layout of a run file, which its writer and its reader share.
namespace offsim::recorded::layout {

inline constexpr char kFormat[] = "offsim-run";
inline constexpr int kVersion = 1;

using Words = std::vector<std::string>;

inline const Words& words_for(RangeKind) {
  static const Words words{"nested", "free", "mark"};
  return words;
}
inline const Words& words_for(RangeRole) {
  static const Words words{"annotation", "module", "step", "operator", "exported"};
  return words;
}
inline const Words& words_for(Direction) {
  static const Words words{"unknown", "h2d", "d2h", "d2d", "h2h", "peer"};
  return words;
}
inline const Words& words_for(Memory) {
  static const Words words{"unknown", "pageable", "pinned", "device", "managed"};
  return words;
}
inline const Words& words_for(SyncKind) {
  static const Words words{"stream_event", "host_event", "host_stream", "host_device", "query"};
  return words;
}

// How a column differs from a plain number, which is not negative, or an id, which must be present.
template <class Value>
struct OrNone {
  Value& value;
};
template <class Value>
OrNone(Value&) -> OrNone<Value>;

template <class Number>
struct Signed {
  Number& value;
};
template <class Number>
Signed(Number&) -> Signed<Number>;

struct RestIsOptional {};

template <class Time>
struct Interval {
  Time& start;
  Time& end;
};
template <class Time>
Interval(Time&, Time&) -> Interval<Time>;

template <class Row, class Wanted>
concept Is = std::is_same_v<std::remove_const_t<Row>, Wanted>;

// The columns of each table, for the writer and the reader alike.
void columns(Is<Thread> auto& row, auto&& visit) {
  visit(Signed{row.process}, Signed{row.number}, RestIsOptional{}, OrNone{row.name});
}
void columns(Is<Stream> auto& row, auto&& visit) {
  visit(Signed{row.process}, OrNone{row.device}, Signed{row.number}, RestIsOptional{}, OrNone{row.name});
}
void columns(Is<Range> auto& row, auto&& visit) {
  visit(Interval{row.start, row.end}, row.thread, row.name, OrNone{row.domain}, row.kind, RestIsOptional{},
        row.role);
}
void columns(Is<Call> auto& row, auto&& visit) {
  visit(Interval{row.start, row.end}, row.thread, row.name, OrNone{row.layer}, row.result);
}
void work_columns(auto& row, auto&& visit, auto&&... own) {
  visit(Interval{row.start, row.end}, row.stream, OrNone{row.call}, OrNone{row.layer}, own...);
}
void columns(Is<Kernel> auto& row, auto&& visit) {
  work_columns(row, visit, row.name, row.grid[0], row.grid[1], row.grid[2], row.block[0], row.block[1],
               row.block[2], row.registers);
}
void columns(Is<Copy> auto& row, auto&& visit) {
  work_columns(row, visit, row.bytes, row.direction, row.from, row.to, row.count, RestIsOptional{},
               OrNone{row.label}, OrNone{row.feeds});
}
void columns(Is<Fill> auto& row, auto&& visit) { work_columns(row, visit, row.bytes); }
void columns(Is<Event> auto& row, auto&& visit) { visit(row.stream, OrNone{row.call}); }
void columns(Is<Sync> auto& row, auto&& visit) {
  visit(Interval{row.start, row.end}, row.kind, OrNone{row.call}, OrNone{row.device}, OrNone{row.stream},
        OrNone{row.event});
}
void columns(Is<Gpu> auto& row, auto&& visit) { visit(row.device, row.name, row.memory); }
void columns(Is<Level> auto& row, auto&& visit) { visit(row.time, row.name, row.bytes); }

void tables(Is<Timeline> auto& run, auto&& visit) {
  visit("threads", run.threads);
  visit("streams", run.streams);
  visit("ranges", run.ranges);
  visit("calls", run.calls);
  visit("kernels", run.kernels);
  visit("copies", run.copies);
  visit("fills", run.fills);
  visit("events", run.events);
  visit("syncs", run.syncs);
  visit("gpus", run.gpus);
  visit("levels", run.levels);
}

inline constexpr std::pair<std::string_view, std::string Timeline::*> kOriginMembers[] = {
    {"machine", &Timeline::machine},
    {"workload", &Timeline::workload},
    {"workload_options", &Timeline::workload_options}};

}  // namespace offsim::recorded::layout
