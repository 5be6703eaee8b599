#include "offsim/profiler/assemble.hpp"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>

#include "offsim/core/timeline_builder.hpp"
#include "offsim/profiler/complete.hpp"

namespace offsim::recorded {
namespace {

using journal::Journal;
using journal::Nvtx;

std::string demangle(const std::string& name) {
  if (!name.starts_with("_Z")) return name;  // otherwise a kernel named "f" would become "float"
  const std::unique_ptr<char, decltype(&std::free)> plain(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
  return plain ? plain.get() : name;
}

void add_once(std::vector<std::string>& texts, const std::string& text) {
  if (std::ranges::find(texts, text) == texts.end()) texts.push_back(text);
}

template <class Map>
typename Map::mapped_type find_or(const Map& map, typename Map::key_type key,
                                  typename Map::mapped_type missing = {}) {
  const auto found = map.find(key);
  return found == map.end() ? missing : found->second;
}

// Adds one journal to a run, unsorted. CUPTI's ids mean something only within their process.
class ProcessAssembler {
 public:
  ProcessAssembler(const Journal& journal, Timeline& run, NameIndex& name_ids)
      : journal_(journal), run_(run), name_ids_(name_ids) {}

  void add_all() {
    add_notes();
    for (const journal::Call& call : journal_.calls) add(call);
    for (const journal::Kernel& kernel : journal_.kernels) add(kernel);
    for (const journal::Copy& copy : journal_.copies) add(copy);
    for (const journal::Fill& fill : journal_.fills) add(fill);
    for (const journal::Event& event : journal_.events) add(event);
    for (const journal::Sync& sync : journal_.syncs) add(sync);
    for (const journal::NvtxCall& call : journal_.nvtx) add(call);
    close_open_ranges();
  }

 private:
  void add_notes() {
    const auto report = [&](std::string_view problem) {
      add_once(run_.problems, fmt::format("process {}: {}", journal_.process, problem));
    };
    for (const std::string& library : journal_.libraries) add_once(run_.libraries, library);
    for (const std::string& problem : journal_.problems) report(problem);
    if (journal_.is_damaged) {
      report("its journal is cut short or damaged, so its last records are missing");
    } else if (!journal_.has_ended) {
      report("it was killed, skipped its exit handlers or still runs, so its last records are missing");
    }
    run_.dropped_records += journal_.dropped_records;
  }

  void add(const journal::Call& record) {
    if (!accept_times(record.start, record.end)) return;
    const Call call{Nanoseconds(record.start),
                    Nanoseconds(record.end),
                    thread(record.thread),
                    name(record.name),
                    {},
                    record.result};
    const auto [known, is_new] = calls_.try_emplace(record.correlation, run_.calls.size());
    if (is_new) {
      run_.calls.add(call);
    } else if (Call& twin = run_.calls[known->second]; call.start <= twin.start && call.end >= twin.end) {
      twin = call;  // a runtime call stands for the driver call inside it
    }
  }

  void add(const journal::Kernel& kernel) {
    if (!accept_times(kernel.work.start, kernel.work.end)) return;
    run_.kernels.push_back({work(kernel.work),
                            name(kernel.name),
                            {kernel.grid[0], kernel.grid[1], kernel.grid[2]},
                            {kernel.block[0], kernel.block[1], kernel.block[2]},
                            kernel.registers});
  }

  void add(const journal::Copy& record) {
    if (!accept_times(record.work.start, record.work.end)) return;
    // The journal has its own copies of these enumerations.
    static_assert(static_cast<int>(journal::Direction::Peer) == static_cast<int>(Direction::Peer) &&
                  static_cast<int>(journal::Memory::Managed) == static_cast<int>(Memory::Managed));
    Copy copy{work(record.work),
              Bytes(record.bytes),
              static_cast<Direction>(record.direction),
              static_cast<Memory>(record.from),
              static_cast<Memory>(record.to),
              record.count};
    if (!copy.call.valid()) copy.call = find_or(calls_, record.runtime_correlation);
    run_.copies.push_back(copy);
  }

  void add(const journal::Fill& fill) {
    if (accept_times(fill.work.start, fill.work.end))
      run_.fills.push_back({work(fill.work), Bytes(fill.bytes)});
  }

  void add(const journal::Event& event) {
    devices_[event.context] = event.device;
    const EventId id =
        run_.events.add({stream(event.stream, event.device), find_or(calls_, event.correlation)});
    if (event.id != journal::kNoEvent) events_[event.id] = id;
  }

  void add(const journal::Sync& record) {
    if (!accept_times(record.start, record.end)) return;
    static_assert(static_cast<SyncKind>(journal::Sync::HostWaitsForDevice) == SyncKind::HostWaitsForDevice);
    Sync sync{Nanoseconds(record.start), Nanoseconds(record.end), static_cast<SyncKind>(record.kind),
              find_or(calls_, record.correlation), find_or(devices_, record.context, kUnknownDevice)};
    if (record.stream != journal::kNoStream) sync.stream = stream(record.stream, sync.device);
    sync.event = find_or(events_, record.event);
    // CUPTI reports a query as a wait, and only the call tells them apart.
    if (sync.call.valid() && run_.names[run_.calls[sync.call].name].find("Query") != std::string::npos) {
      sync.kind = SyncKind::Query;
    }
    run_.syncs.push_back(sync);
  }

  // An end without a beginning is normal in the child of a fork.
  void add(const journal::NvtxCall& call) {
    const Nanoseconds time(call.time);
    last_time_ = std::max(last_time_, time);
    const auto begin = [&](RangeKind kind) {
      const NameId domain = call.domain.empty() ? NameId() : intern(call.domain);
      return run_.ranges.add({time, time, thread(call.thread), intern(call.message), domain, kind});
    };
    const auto end = [&](RangeId id) { run_.ranges[id].end = std::max(time, run_.ranges[id].start); };
    switch (call.action) {
      case Nvtx::Mark:
        begin(RangeKind::Mark);
        break;
      case Nvtx::Push:
        pushed_[{call.thread, call.domain}].push_back(begin(RangeKind::Nested));
        break;
      case Nvtx::Pop:
        if (auto& stack = pushed_[{call.thread, call.domain}]; !stack.empty()) {
          end(stack.back());
          stack.pop_back();
        }
        break;
      case Nvtx::Start:
        started_[call.id] = begin(RangeKind::Free);
        break;
      case Nvtx::Stop:
        if (const auto started = started_.extract(call.id)) end(started.mapped());
        break;
    }
  }

  void close_open_ranges() {
    for (const auto& [owner, stack] : pushed_) {
      for (const RangeId id : stack) run_.ranges[id].end = last_time_;
    }
    for (const auto& [handle, id] : started_) run_.ranges[id].end = last_time_;
  }

  bool accept_times(std::int64_t start, std::int64_t end) {
    if (start <= 0 || end < start) {
      ++run_.untimed_records;
      return false;
    }
    last_time_ = std::max(last_time_, Nanoseconds(end));
    return true;
  }

  Work work(const journal::Work& record) {
    devices_[record.context] = record.device;
    return {Nanoseconds(record.start), Nanoseconds(record.end), stream(record.stream, record.device),
            find_or(calls_, record.correlation)};
  }

  NameId intern(std::string_view text) { return name_ids_.add(run_, text); }

  NameId name(std::uint32_t id) {
    NameId& known = names_[id];
    if (!known.valid()) known = intern(demangle(journal_.names.at(id)));
    return known;
  }

  ThreadId thread(std::uint32_t number) {
    ThreadId& known = threads_[number];
    if (!known.valid()) known = run_.threads.add({journal_.process, number});
    return known;
  }

  StreamId stream(std::uint32_t number, std::int64_t device) {
    StreamId& known = streams_[{device, number}];
    if (!known.valid()) known = run_.streams.add({journal_.process, device, number});
    return known;
  }

  const Journal& journal_;
  Timeline& run_;
  NameIndex& name_ids_;
  Nanoseconds last_time_;
  std::unordered_map<std::uint32_t, NameId> names_;
  std::unordered_map<std::uint32_t, ThreadId> threads_;
  std::map<std::pair<std::int64_t, std::uint32_t>, StreamId> streams_;  // by device and number
  std::unordered_map<std::uint32_t, std::int64_t> devices_;             // by context
  std::unordered_map<std::uint32_t, CallId> calls_;                     // by correlation
  std::unordered_map<std::uint64_t, EventId> events_;
  std::map<std::pair<std::uint32_t, std::string>, std::vector<RangeId>> pushed_;  // by thread and domain
  std::unordered_map<std::uint64_t, RangeId> started_;
};

}  // namespace

Timeline assemble_run(const std::vector<Journal>& journals) {
  Timeline run;
  NameIndex name_ids;
  for (const Journal& journal : journals) ProcessAssembler(journal, run, name_ids).add_all();
  sort_and_start_at_zero(run);
  attribute_to_layers(run);
  return run;
}

}  // namespace offsim::recorded
