#include "offsim/profiler/import/run_builder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <span>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/complete.hpp"
#include "offsim/profiler/import/trace_names.hpp"

namespace offsim::recorded {

ThreadId RunBuilder::thread(std::int64_t process, std::int64_t number) {
  ThreadId& known = threads_[{process, number}];
  if (!known.valid()) known = run_.threads.add({process, number});
  return known;
}

StreamId RunBuilder::stream(std::int64_t process, std::int64_t device, std::int64_t number) {
  device = std::max(device, kUnknownDevice);
  StreamId& known = streams_[{process, device, number}];
  if (!known.valid()) known = run_.streams.add({process, device, number});
  return known;
}

void RunBuilder::name_thread(ThreadId id, std::string_view text) {
  if (!run_.threads[id].name.valid()) run_.threads[id].name = name(text);
}

void RunBuilder::name_stream(StreamId id, std::string_view text) {
  if (!run_.streams[id].name.valid()) run_.streams[id].name = name(text);
}

void RunBuilder::add_range(Range range, std::string_view text, std::string_view domain, RangeRole role) {
  const RangeName parsed = parse_range_name(text, domain, role);
  range.name = name(parsed.name);
  range.role = parsed.role;
  if (!parsed.domain.empty()) range.domain = name(parsed.domain);
  run_.ranges.add(range);
}

void RunBuilder::add_call(Call call, std::string_view function, std::int64_t correlation) {
  call.name = name(plain_call_name(function));
  const CallId id = run_.calls.add(call);
  if (correlation != kNoCorrelation)
    index_.push_back({correlation, run_.threads[call.thread].process, call.start, id});
}

void RunBuilder::add_kernel(const Kernel& kernel, Correlation cause) {
  run_.kernels.push_back(kernel);
  kernel_causes_.push_back(cause);
}

void RunBuilder::add_copy(const Copy& copy, Correlation cause, std::optional<std::int64_t> feeds) {
  if (feeds) feeds_.emplace_back(run_.copies.size(), *feeds);
  run_.copies.push_back(copy);
  copy_causes_.push_back(cause);
}

void RunBuilder::add_fill(const Fill& fill, Correlation cause) {
  run_.fills.push_back(fill);
  fill_causes_.push_back(cause);
}

EventId RunBuilder::add_event(StreamId stream, Correlation cause) {
  event_causes_.push_back(cause);
  return run_.events.add({stream});
}

void RunBuilder::add_sync(const Sync& sync, Correlation cause) {
  run_.syncs.push_back(sync);
  sync_causes_.push_back(cause);
}

void RunBuilder::refuse_without_gpu_work(std::string_view origin, std::string_view kind) const {
  if (run_.has_gpu_work()) return;
  if (!run_.problems.empty())
    throw InputError(fmt::format("{}: no GPU work: {}", origin, run_.problems.front()));
  if (run_.untimed_records > 0 && run_.ranges.empty() && run_.calls.empty())
    throw InputError(fmt::format("{}: no GPU work: none of its {} records has usable times", origin,
                                 run_.untimed_records));
  if (run_.ranges.empty() && run_.calls.empty())
    throw InputError(
        fmt::format("{}: empty: {} with no GPU work and no host events; record it again", origin, kind));
  throw InputError(
      fmt::format("{}: CPU-only: {} with no GPU work (no kernel, copy or fill); record with "
                  "ProfilerActivity.CUDA or nsys -t cuda",
                  origin, kind));
}

// A runtime call stands for the driver call inside it, which may share its id.
void RunBuilder::index_calls() {
  std::ranges::sort(index_, {}, [](const IndexedCall& call) {
    return std::tuple(call.correlation, call.process, call.start, call.id);
  });
  const auto encloses = [&](const IndexedCall& outer, const IndexedCall& inner) {
    return outer.correlation == inner.correlation &&
           run_.calls[outer.id].thread == run_.calls[inner.id].thread &&
           run_.calls[inner.id].end <= run_.calls[outer.id].end;
  };
  index_.erase(std::unique(index_.begin(), index_.end(), encloses), index_.end());
}

// Merged traces repeat ids. Then the cause is the last such call before `time`.
CallId RunBuilder::find_call(Correlation cause, Nanoseconds time) {
  const std::span same_id(std::ranges::lower_bound(index_, cause.id, {}, &IndexedCall::correlation),
                          std::ranges::upper_bound(index_, cause.id, {}, &IndexedCall::correlation));
  CallId best;
  const auto lateness = [&](CallId id) {
    return std::pair(run_.calls[id].start <= time, run_.calls[id].start);
  };
  for (auto first = same_id.begin(); first != same_id.end();) {
    const auto last =
        std::ranges::upper_bound(first, same_id.end(), first->process, {}, &IndexedCall::process);
    if (cause.process == kAnyProcess || cause.process == first->process) {
      const auto later = std::ranges::upper_bound(first, last, time, {}, &IndexedCall::start);
      const CallId found = (later == first ? first : later - 1)->id;
      ambiguous_ += best.valid() ? 1 : 0;
      if (!best.valid() || lateness(found) > lateness(best)) best = found;
    }
    first = last;
  }
  return best;
}

void RunBuilder::join_work() {
  const auto join_all = [&](auto& all_work, std::vector<Correlation>& causes) {
    for (std::size_t at = 0; at < all_work.size(); ++at) {
      Work& work = all_work[at];
      work.call = find_call(causes[at], work.start);
      std::int64_t& process = run_.streams[work.stream].process;
      if (process == kAnyProcess && work.call.valid())
        process = run_.threads[run_.calls[work.call].thread].process;
    }
    causes = std::vector<Correlation>();
  };
  join_all(run_.kernels, kernel_causes_);
  join_all(run_.copies, copy_causes_);
  join_all(run_.fills, fill_causes_);
  for (const auto& [copy, reader] : feeds_)
    run_.copies[copy].feeds = find_call({reader}, run_.copies[copy].end);
  const std::int64_t likeliest = run_.calls.empty()
                                     ? (run_.threads.empty() ? 0 : run_.threads.front().process)
                                     : run_.threads[run_.calls.front().thread].process;
  for (Stream& stream : run_.streams) {
    if (stream.process == kAnyProcess) stream.process = likeliest;
  }
}

void RunBuilder::join_syncs() {
  for (std::size_t at = 0; at < run_.syncs.size(); ++at) {
    Sync& sync = run_.syncs[at];
    if (sync.event.valid() && !run_.events[sync.event].call.valid())
      run_.events[sync.event].call = find_call(event_causes_[sync.event.index], sync.start);
    sync.call = find_call(sync_causes_[at], sync.start);
    if (!sync.call.valid()) continue;
    const Call& call = run_.calls[sync.call];
    sync.start = call.start;
    sync.end = call.end;
    // CUPTI reports a query as a wait, and only the call tells them apart.
    if (run_.names[call.name].find("Query") != std::string::npos) sync.kind = SyncKind::Query;
  }
}

void RunBuilder::describe(std::string_view kind) {
  std::set<std::int64_t> devices;
  for (const Stream& stream : run_.streams) devices.insert(stream.device);
  std::vector<Gpu> used;
  std::vector<std::string> models;
  for (const Gpu& gpu : run_.gpus) {
    if (gpu.device < 0 || devices.erase(gpu.device) == 0) continue;
    used.push_back(gpu);
    if (!gpu.name.empty() && std::ranges::count(models, gpu.name) == 0) models.push_back(gpu.name);
  }
  run_.gpus = used;
  if (!run_.source.empty()) return;  // offsim's own export says what it was
  run_.source =
      fmt::format("recorded on {} ({})", models.empty() ? "an unnamed GPU" : join(models, ", "), kind);
}

Timeline RunBuilder::finish(std::string_view origin, std::string_view kind) {
  refuse_without_gpu_work(origin, kind);
  index_calls();
  join_work();
  join_syncs();
  index_ = std::vector<IndexedCall>();
  describe(kind);
  if (ambiguous_ > 0) {
    run_.notes.push_back(fmt::format(
        "several processes share correlation ids; {} records were joined to the last such call before them",
        ambiguous_));
  }
  return completed(std::move(run_));
}

}  // namespace offsim::recorded
