#include "offsim/profiler/complete.hpp"

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>

#include "offsim/core/spans.hpp"
#include "offsim/profiler/import/trace_names.hpp"

namespace offsim::recorded {
namespace {

void for_each_timed_table(Timeline& run, auto visit) {
  visit(run.ranges);
  visit(run.calls);
  visit(run.kernels);
  visit(run.copies);
  visit(run.fills);
  visit(run.syncs);
}

// Of a traced timeline's records that start together the longer comes first, as in its export.
auto order_in(const Timeline& run) {
  return [is_traced = run.is_traced()](const auto& row) {
    return std::pair(row.start, is_traced ? row.start - row.end : Nanoseconds());
  };
}

// Gives each reference to a call the position that the call will have once sorted.
void renumber_calls(Timeline& run) {
  std::vector<CallId> order = run.calls.ids();
  std::ranges::stable_sort(order, {}, [&](CallId id) { return order_in(run)(run.calls[id]); });
  Table<CallId, CallId> sorted_id(order.size());
  for (std::size_t position = 0; position < order.size(); ++position)
    sorted_id[order[position]] = CallId(position);
  const auto renumber = [&](auto& rows) {
    for (auto& row : rows) {
      if (row.call.valid()) row.call = sorted_id[row.call];
    }
  };
  renumber(run.kernels);
  renumber(run.copies);
  renumber(run.fills);
  renumber(run.events);
  renumber(run.syncs);
  for (Copy& copy : run.copies) {
    if (copy.feeds.valid()) copy.feeds = sorted_id[copy.feeds];
  }
}

// Needs the calls in order.
void add_syncs_of_bare_calls(Timeline& run) {
  Table<NameId, std::optional<SyncKind>> kinds;
  for (const std::string& text : run.names) kinds.add(sync_kind_of_call(text));
  Table<CallId, bool> has_record(run.calls.size());
  for (const Sync& sync : run.syncs) {
    if (sync.call.valid()) has_record[sync.call] = true;
  }
  Table<ThreadId, Nanoseconds> waits_until(run.threads.size());
  for (const CallId id : run.calls.ids()) {
    const Call& call = run.calls[id];
    if (!kinds[call.name] || call.start < waits_until[call.thread]) continue;
    waits_until[call.thread] = call.end;
    if (!has_record[id]) run.syncs.push_back({call.start, call.end, *kinds[call.name], id});
  }
  std::ranges::stable_sort(run.syncs, {}, &Sync::start);
}

}  // namespace

void sort_and_start_at_zero(Timeline& run) {
  renumber_calls(run);
  std::ranges::stable_sort(run.levels, {}, &Level::time);
  Nanoseconds first(std::numeric_limits<std::int64_t>::max());
  if (!run.levels.empty()) first = run.levels.front().time;
  for_each_timed_table(run, [&](auto& rows) {
    if (!std::ranges::is_sorted(rows, {}, order_in(run))) std::ranges::stable_sort(rows, {}, order_in(run));
    if (!rows.empty()) first = std::min(first, rows.front().start);
  });
  for_each_timed_table(run, [&](auto& rows) {
    for (auto& row : rows) {
      row.start -= first;
      row.end -= first;
    }
  });
  for (Level& level : run.levels) level.time -= first;
  run.track_order = {};
  run.span_order = {};
}

void add_syncs_of_exported_waits(Timeline& run) {
  const std::size_t known_calls = run.calls.size();
  for (const Range& range : run.ranges) {
    if (!range.domain.valid() || kind_of_domain(run.names[range.domain]) != SpanKind::Wait) continue;
    const CallId call = run.calls.add({range.start, range.end, range.thread, range.name});
    run.syncs.push_back({range.start, range.end, SyncKind::HostWaitsForEvent, call});
  }
  if (run.calls.size() == known_calls) return;
  sort_and_start_at_zero(run);
  attribute_to_layers(run);
}

Timeline completed(Timeline run) {
  sort_and_start_at_zero(run);
  add_syncs_of_bare_calls(run);
  attribute_to_layers(run);
  add_notes_on_gaps(run);
  return run;
}

}  // namespace offsim::recorded
