#include "offsim/schedules/hazards.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "offsim/schedules/happens_before.hpp"
#include "offsim/schedules/traffic.hpp"
#include "offsim/schedules/visit_op.hpp"

namespace offsim {
namespace {

constexpr std::size_t kLongestCycle = 1024;  // passes; a longer cycle is checked in full
constexpr std::string_view kOutsideItsMemory = "from outside the memory that was set aside for it";

// What a hazard is about: a tensor, else state or a handover, else an activation.
struct Subject {
  TensorId tensor;
  BufferId buffer;
};

struct Access {
  Moment moment;
  Subject subject;
  SlicesId slices;  // only in a buffer that is written in ranges
};

// Freed blocks, any of which the next allocation may get.
struct Pool {
  std::vector<Access> freed;
  Table<StreamId, std::size_t> checked;  // how many of them each writing stream has been held against
  Bytes taken;                           // by live views, where it is a buffer's
};

struct BufferState {
  bool alive = false;
  bool had_views = false;
  StreamId pool = kComputeStream;
  std::size_t freed_before = 0;  // the pool's length when this was allocated
  Moment written;
  std::vector<Access> accesses;    // the latest on each stream
  std::vector<StreamId> recorded;  // by record_stream
  bool complete = false;           // every tensor holds its real values; otherwise only those in `filled`
  std::set<TensorId> filled;
  bool written_in_ranges = false;    // its accesses are then kept for each range
  std::vector<Access> range_writes;  // that the host has not waited for

  // Keeps the lists' capacity.
  void renew(StreamId stream, std::size_t pool_length) {
    alive = true;
    pool = stream;
    freed_before = pool_length;
    written = {};
    accesses.clear();
    range_writes.clear();
    recorded.clear();
    complete = false;
    if (!filled.empty()) filled.clear();
  }
  [[nodiscard]] bool holds(TensorId tensor) const { return alive && (complete || filled.contains(tensor)); }
};

class Checker {
 public:
  Checker(const Workload& workload, const Program& program)
      : workload_(workload),
        program_(program),
        order_(program),
        buffers_(program.buffers.size()),
        pools_(program.streams.size(),
               Pool{.checked = Table<StreamId, std::size_t>(program.streams.size(), 0)}),
        component_of_(workload.tensors.size()) {
    for (const BufferId buffer : program.loaded) buffers_[buffer] = {.alive = true, .complete = true};
    for (const ComponentId component : workload.components.ids()) {
      for (const TensorId tensor : workload.components[component].tensors) component_of_[tensor] = component;
    }
    if (program.slices.empty()) return;
    find_range_writes(program.setup);
    for (const Body& body : program.bodies) find_range_writes(body);
  }

  void check_setup() {
    check(program_.setup, ComponentId(), 0);
    for (const StreamId stream : program_.streams.ids()) order_.host_waits(stream);
  }

  void check(const Body& body, ComponentId component, std::int64_t pass) {
    body_ = &body;
    component_ = component;
    pass_ = pass;
    for (const Op& each : body.ops) visit_op([this](const auto& operation) { apply(operation); }, each);
  }

  std::vector<Hazard> take_hazards() { return std::move(hazards_); }

 private:
  void apply(const op::Enter& enter) { running_.push_back(enter.module); }
  void apply(const op::Exit&) { running_.pop_back(); }
  void apply(const op::EmptyCache&) {}  // it waits only when there is something to release
  void apply(const op::HostWork&) {}
  // These name no buffer.
  void apply(const op::Issue&) {}
  void apply(const op::Delay&) {}
  void apply(const op::Signal&) {}
  void apply(const op::HostWaitSignal&) {}
  void apply(const op::RecordStream& record) { buffers_[record.buffer].recorded.push_back(record.stream); }
  void apply(const op::RecordEvent& record) { order_.record(record.event, record.stream); }
  void apply(const op::HostWaitStream& wait) { order_.host_waits(wait.stream); }

  void apply(const op::StreamWait& wait) {
    if (!order_.is_recorded(wait.event)) return report_deadlock(name(wait.stream), wait.event);
    order_.stream_waits(wait.stream, wait.event);
  }

  void apply(const op::HostWaitEvent& wait) {
    if (!order_.is_recorded(wait.event)) return report_deadlock("the host", wait.event);
    order_.host_waits(wait.event);
  }

  void apply(const op::Allocate& allocate) {
    const Buffer& buffer = program_.buffers[allocate.buffer];
    BufferState& state = buffers_[allocate.buffer];
    if (buffer.anywhere) take_from_pool(allocate.buffer);
    state.renew(allocate.stream, pool_of(buffer, allocate.stream).freed.size());
    state.complete = buffer.contents != Contents::Listed;
    if (buffer.inside.valid() && !buffer.anywhere) place_view(allocate.buffer);
  }

  void apply(const op::Free& free) {
    BufferState& state = buffers_[free.buffer];
    const Buffer& buffer = program_.buffers[free.buffer];
    const bool was_alive = std::exchange(state.alive, false);
    if (!is_pooled(buffer)) return check_host_free(state);
    if (buffer.anywhere) {
      if (was_alive) view_pools_[buffer.inside].taken -= buffer.bytes;
    } else if (buffer.inside.valid() && buffer.bytes > Bytes(0)) {
      views_.erase({buffer.inside, buffer.offset});
    }
    // No operation names the activations that it touches, so any kernel so far may. The same goes for a block
    // that others were placed in.
    if (buffer.tensors.empty() && buffer.contents == Contents::Listed &&
        (state.pool == kComputeStream || state.had_views)) {
      touch(state, {order_.latest(kComputeStream)});
    }
    for (const Access& access : state.accesses) {
      if (std::count(state.recorded.begin(), state.recorded.end(), access.moment.stream) > 0) continue;
      pool_of(buffer, state.pool).freed.push_back(access);
      if (buffer.anywhere) touch(buffers_[buffer.inside], access);
    }
  }

  void apply(const op::Copy& copy) {
    const Moment moment = order_.enqueue(copy.stream);
    BufferState& from = buffers_[copy.from];
    BufferState& to = buffers_[copy.to];
    const Access access{moment, subject_of(copy.to), device_side(program_, copy).slices};
    check_read(from, access);
    check_write(copy.to, access, "copy");
    touch(from, access);
    touch(to, access);
    const bool is_whole = from.alive && from.complete;
    if (to.written_in_ranges && access.slices.valid()) {
      std::erase_if(to.range_writes, [&](const Access& old) { return order_.precedes_host(old.moment); });
      to.range_writes.push_back(access);
      to.complete = to.complete && is_whole;
    } else {
      to.written = moment;
      to.complete = is_whole;
      if (!to.filled.empty() || !from.filled.empty())
        to.filled = from.alive ? from.filled : std::set<TensorId>();
    }
    if (copy.blocking) order_.host_waits(copy.stream);
  }

  void apply(const op::HostCopy& copy) {
    if (copy.stream.valid()) {
      order_on_reader(copy);
    } else {
      order_on_host(copy);
    }
    const BufferState& from = buffers_[copy.from];
    BufferState& to = buffers_[copy.to];
    const std::vector<TensorId>& source = program_.buffers[copy.from].tensors;
    const std::vector<TensorId>& target = program_.buffers[copy.to].tensors;
    const bool fills_all = from.alive && from.complete && source.size() >= target.size();
    for (const TensorId tensor : copied_tensors(copy)) {
      if (!fills_all && from.holds(tensor)) to.filled.insert(tensor);
    }
    if (fills_all || to.filled.size() == target.size()) {
      to.complete = true;
      to.filled.clear();
    }
  }

  [[nodiscard]] const std::vector<TensorId>& copied_tensors(const op::HostCopy& copy) const {
    const std::vector<TensorId>& source = program_.buffers[copy.from].tensors;
    const std::vector<TensorId>& target = program_.buffers[copy.to].tensors;
    return source.size() < target.size() ? source : target;
  }

  void order_on_reader(const op::HostCopy& copy) {
    const Access access{order_.enqueue(copy.stream), subject_of(copy.to)};
    check_read(buffers_[copy.from], access);
    check_write(copy.to, access, "copy");
    touch(buffers_[copy.from], access);
    touch(buffers_[copy.to], access);
    buffers_[copy.to].written = access.moment;
  }

  void order_on_host(const op::HostCopy& copy) {
    if (const Moment written = buffers_[copy.from].written; !order_.precedes_host(written)) {
      for (const TensorId tensor : copied_tensors(copy)) report_unwaited({tensor}, written, "the host");
    }
    for (const Access& access : buffers_[copy.to].accesses) {
      if (order_.precedes_host(access.moment) || !is_new(HazardKind::Reuse, access.subject)) continue;
      report(HazardKind::Reuse, access.subject,
             "the host overwrites " + name(access.subject) + " while " + name(access.moment.stream) +
                 " may still copy it; the host must wait for that stream first");
    }
  }

  void apply(const op::Launch& launch) {
    const Moment moment = order_.enqueue(launch.stream);
    for (const Read& read : reads_of(*body_, launch)) {
      const Access access{moment, {read.tensor, read.buffer}, read.slices};
      if (const std::string_view how = how_absent(read, launch.stream); !how.empty()) {
        report_absent(access.subject, how);
        continue;
      }
      BufferState& state = buffers_[read.buffer];
      if (state.holds(read.tensor)) {
        check_read(state, access);
      } else {
        report_absent(access.subject,
                      launch.stream == kComputeStream
                          ? "from uninitialised memory; its real values never reach the device"
                          : "from uninitialised memory; its real values never reach the RAM");
      }
      if (read.kind == ReadKind::Update) {
        check_write(read.buffer, access, "kernel");
        state.written = moment;
      }
      touch(state, access);
    }
  }

  // Empty if the kernel can reach what it reads.
  [[nodiscard]] std::string_view how_absent(const Read& read, StreamId stream) const {
    if (!read.buffer.valid() || !buffers_[read.buffer].alive ||
        !is_readable(program_.buffers[read.buffer].place, read.kind, stream)) {
      if (stream != kComputeStream) return "on the CPU while it is not in RAM";
      return read.kind == ReadKind::OverLink
                 ? "over the link while it is not in pinned memory"
                 : "while it is not on the device; no upload comes before the read";
    }
    const Buffer& buffer = program_.buffers[read.buffer];
    if (buffer.anywhere && !buffers_[buffer.inside].alive) return "from a pool that has been freed";
    return holds_range(program_, buffer, read) ? std::string_view()
                                               : "beyond the range of it that was uploaded";
  }

  void check_read(const BufferState& state, const Access& read) {
    const StreamId reader = read.moment.stream;
    if (!order_.precedes(state.written, reader)) report_unwaited(read.subject, state.written, name(reader));
    for (const Access& write : state.range_writes) {
      if (!order_.precedes(write.moment, reader) && meet(write, read))
        report_unwaited(read.subject, write.moment, name(reader));
    }
  }

  void check_write(BufferId id, const Access& write, std::string_view writer) {
    const BufferState& state = buffers_[id];
    const StreamId stream = write.moment.stream;
    for (const Access& access : state.accesses) {
      if (!state.written_in_ranges || meet(access, write)) check_overwrite(access, writer, stream, false);
    }
    // Its memory may be a freed block's, and so may that of the pool that it lies in.
    for (BufferId block = id; is_pooled(program_.buffers[block]);) {
      const Buffer& buffer = program_.buffers[block];
      Pool& pool = pool_of(buffer, buffers_[block].pool);
      for (std::size_t& next = pool.checked[stream]; next < buffers_[block].freed_before; ++next)
        check_overwrite(pool.freed[next], writer, stream, true);
      if (!buffer.anywhere) break;
      block = buffer.inside;
    }
  }

  // Whether its memory is handed out again as soon as it is freed.
  static bool is_pooled(const Buffer& buffer) { return buffer.place == Place::Device || buffer.anywhere; }

  // An upload or a download keeps its host buffer alive. A kernel on the CPU and the reader do not.
  void check_host_free(const BufferState& state) {
    for (const Access& access : state.accesses) {
      const StreamId user = access.moment.stream;
      if (user != program_.cpu_stream && user != program_.reader_stream) continue;
      if (order_.precedes_host(access.moment)) continue;
      if (!is_new(HazardKind::Reuse, access.subject)) continue;
      report(HazardKind::Reuse, access.subject,
             "the host frees " + name(access.subject) + " while " + name(access.moment.stream) +
                 " may still use it; the host must wait for that stream first");
    }
  }

  Pool& pool_of(const Buffer& buffer, StreamId stream) {
    return buffer.anywhere ? view_pools_[buffer.inside] : pools_[stream];
  }

  void take_from_pool(BufferId id) {
    const Buffer& view = program_.buffers[id];
    Pool& pool = view_pools_[view.inside];
    pool.checked.resize(program_.streams.size());
    if (!buffers_[id].alive) pool.taken += view.bytes;
    if (!buffers_[view.inside].alive || pool.taken > program_.buffers[view.inside].bytes)
      report_absent(subject_of(id), kOutsideItsMemory);
  }

  void place_view(BufferId id) {
    const Buffer& view = program_.buffers[id];
    if (view.bytes == Bytes(0)) return;
    buffers_[view.inside].had_views = true;
    const Bytes end = view.offset + view.bytes;
    if (!buffers_[view.inside].alive || end > program_.buffers[view.inside].bytes)
      report_absent(subject_of(id), kOutsideItsMemory);
    if (const auto after = views_.lower_bound({view.inside, end}); after != views_.begin()) {
      const BufferId before = std::prev(after)->second;
      const Buffer& other = program_.buffers[before];
      if (other.inside == view.inside && other.offset + other.bytes > view.offset &&
          is_new(HazardKind::Reuse, subject_of(before))) {
        report(
            HazardKind::Reuse, subject_of(before),
            name(subject_of(id)) + " is placed over " + name(subject_of(before)) + ", which is still in use");
      }
    }
    views_[{view.inside, view.offset}] = id;
  }

  void find_range_writes(const Body& body) {
    for (const Op& each : body.ops) {
      const auto* copy = std::get_if<op::Copy>(&each);
      if (copy != nullptr && program_.buffers[copy->from].slices.valid() && !is_upload(program_, *copy))
        buffers_[copy->to].written_in_ranges = true;
    }
  }

  [[nodiscard]] bool meet(const Access& one, const Access& other) const {
    return overlap(range_of(program_, one.slices), range_of(program_, other.slices));
  }

  void touch(BufferState& state, const Access& access) {
    std::vector<Access>& accesses = state.accesses;
    if (state.written_in_ranges)
      std::erase_if(accesses, [&](const Access& old) { return order_.precedes_host(old.moment); });
    for (auto old = accesses.begin(); old != accesses.end(); ++old) {
      if (old->moment.stream != access.moment.stream) continue;
      if (state.written_in_ranges && old->slices != access.slices) continue;
      accesses.erase(old);
      break;
    }
    accesses.push_back(access);
  }

  void check_overwrite(const Access& access, std::string_view writer, StreamId stream, bool freed) {
    if (order_.precedes(access.moment, stream) || !is_new(HazardKind::Reuse, access.subject)) return;
    const std::string user = name(access.moment.stream);
    report(
        HazardKind::Reuse, access.subject,
        fmt::format("a {0} on {1} may overwrite {2} while {3} still uses it; wait for {3} before the {0}{4}",
                    writer, name(stream), name(access.subject), user,
                    freed ? ", or call record_stream with it before the free" : ""));
  }

  void report_unwaited(Subject subject, Moment written, const std::string& reader) {
    if (!is_new(HazardKind::Unwaited, subject)) return;
    report(HazardKind::Unwaited, subject,
           fmt::format("{} reads {} before its {} is known to be done; wait for {} before the read", reader,
                       name(subject), subject.tensor.valid() ? "copy" : "last write", name(written.stream)));
  }

  void report_absent(Subject subject, std::string_view how) {
    if (!is_new(HazardKind::Absent, subject)) return;
    report(HazardKind::Absent, subject, "a kernel reads " + name(subject) + " " + std::string(how));
  }

  void report_deadlock(const std::string& waiter, EventId event) {
    if (!reported_.emplace(HazardKind::Deadlock, event.index).second) return;
    report(HazardKind::Deadlock, {},
           waiter + " waits for event " + std::to_string(event.index) +
               ", which nothing has recorded; record it before the wait");
  }

  bool is_new(HazardKind kind, Subject subject) {
    return reported_.emplace(kind, subject.tensor.valid() ? subject.tensor.index : -2 - subject.buffer.index)
        .second;
  }

  void report(HazardKind kind, Subject subject, std::string message) {
    const TensorId tensor = subject.tensor;
    const ComponentId component = tensor.valid() ? component_of_[tensor] : component_;
    hazards_.push_back({.kind = kind,
                        .component = component.valid() ? workload_.components[component].name : "",
                        .tensor = tensor.valid() || subject.buffer.valid() ? name(subject) : "",
                        .module = running_.empty() ? "" : workload_.modules[running_.back()].name,
                        .pass = pass_,
                        .message = std::move(message)});
  }

  [[nodiscard]] Subject subject_of(BufferId id) const {
    const Buffer& buffer = program_.buffers[id];
    if (!buffer.tensors.empty()) return {buffer.tensors.front()};
    return {TensorId(), buffer.contents == Contents::Listed ? BufferId() : id};
  }
  [[nodiscard]] std::string name(Subject subject) const {
    if (subject.tensor.valid()) return workload_.tensors[subject.tensor].name;
    return subject.buffer.valid() ? program_.buffers[subject.buffer].name : "an activation";
  }
  [[nodiscard]] std::string name(StreamId stream) const {
    return "the " + program_.streams[stream] + " stream";
  }

  const Workload& workload_;
  const Program& program_;
  HappensBefore order_;
  Table<BufferId, BufferState> buffers_;
  Table<StreamId, Pool> pools_;
  std::map<BufferId, Pool> view_pools_;  // of buffers whose views lie anywhere
  Table<TensorId, ComponentId> component_of_;
  std::map<std::pair<BufferId, Bytes>, BufferId> views_;  // those alive, by arena and offset

  const Body* body_ = nullptr;
  ComponentId component_;
  std::int64_t pass_ = 0;
  std::vector<ModuleId> running_;

  std::set<std::pair<HazardKind, std::int32_t>> reported_;
  std::vector<Hazard> hazards_;
};

// How many passes from `now` only continue a cycle that has already gone round `turns` times.
std::size_t passes_to_skip(const std::vector<BodyId>& bodies, std::size_t now, std::size_t turns) {
  for (std::size_t cycle = 1; cycle <= std::min(kLongestCycle, now / turns); ++cycle) {
    std::size_t start = now;
    while (start + (turns - 1) * cycle > now && bodies[start - 1] == bodies[start - 1 - cycle]) --start;
    if (start + (turns - 1) * cycle > now) continue;
    std::size_t end = now;
    while (end < bodies.size() && bodies[end] == bodies[end - cycle]) ++end;
    if (end - now >= cycle) return (end - now) / cycle * cycle;
  }
  return 0;
}

}  // namespace

std::string_view name_of(HazardKind kind) {
  switch (kind) {
    case HazardKind::Unwaited:
      return "unwaited";
    case HazardKind::Reuse:
      return "reuse";
    case HazardKind::Absent:
      return "absent";
    case HazardKind::Deadlock:
      break;
  }
  return "deadlock";
}

std::vector<Hazard> find_hazards(const Workload& workload, const Program& program) {
  // A race within a cycle shows by its second turn. An order that spans the cycle passes through
  // each stream and the host at most once, and a hop takes at most two turns. More turns add nothing.
  const std::size_t turns = 2 * (program.streams.size() + 1);

  Checker checker(workload, program);
  checker.check_setup();
  std::int64_t earlier_passes = 0;
  for (std::size_t stage = 0; stage < program.stages.size(); ++stage) {
    std::vector<BodyId> bodies;
    for (const Repeat& repeat : program.stages[stage]) bodies.insert(bodies.end(), repeat.times, repeat.body);
    for (std::size_t index = 0; index < bodies.size();) {
      const std::size_t skipped = passes_to_skip(bodies, index, turns);
      if (skipped == 0) {
        checker.check(program.bodies[bodies[index]], workload.stages[stage].component,
                      earlier_passes + static_cast<std::int64_t>(index) + 1);
      }
      index += std::max<std::size_t>(skipped, 1);
    }
    earlier_passes += static_cast<std::int64_t>(bodies.size());
  }
  return checker.take_hazards();
}

}  // namespace offsim
