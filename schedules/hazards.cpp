#include "offsim/schedules/hazards.hpp"

#include <algorithm>
#include <map>
#include <memory_resource>
#include <utility>

#include "offsim/schedules/buffer_history.hpp"
#include "offsim/schedules/happens_before.hpp"
#include "offsim/schedules/hazard_log.hpp"
#include "offsim/schedules/passes_to_check.hpp"
#include "offsim/schedules/traffic.hpp"
#include "offsim/schedules/visit_op.hpp"

namespace offsim {
namespace {

constexpr std::string_view kOutsideItsMemory = "from outside the memory that was set aside for it";

// Freed blocks, any of which the next allocation may get.
struct Pool {
  std::vector<BufferAccess> freed;
  Table<StreamId, std::size_t> checked;  // how many of them each writing stream has been held against
  Bytes taken;                           // by live views, where it is a buffer's
};

class Checker {
 public:
  Checker(const Program& program, HazardLog& log)
      : program_(program),
        log_(log),
        order_(program),
        pools_(program.streams.size(),
               Pool{.checked = Table<StreamId, std::size_t>(program.streams.size(), 0)}) {
    buffers_.reserve(program.buffers.size());
    while (buffers_.size() < program.buffers.size()) buffers_.emplace_back(&lists_);
    for (const BufferId buffer : program.loaded) buffers_[buffer].alive = buffers_[buffer].complete = true;
    if (program.slices.empty()) return;
    find_range_writes(program.setup);
    for (const Body& body : program.bodies) find_range_writes(body);
  }

  void check_setup() {
    check(program_.setup);
    for (const StreamId stream : program_.streams.ids()) order_.host_waits(stream);
  }

  void check(const Body& body) {
    body_ = &body;
    for (const Op& each : body.ops) visit_op([this](const auto& operation) { apply(operation); }, each);
  }

 private:
  void apply(const op::Enter& enter) { log_.enter(enter.module); }
  void apply(const op::Exit&) { log_.exit(); }
  void apply(const op::EmptyCache&) {}  // it waits only when there is something to release
  void apply(const op::HostWork&) {}
  // These name no buffer.
  void apply(const op::Issue&) {}
  void apply(const op::Delay&) {}
  void apply(const op::Signal&) {}
  void apply(const op::HostWaitSignal&) {}
  void apply(const op::RecordStream& record) { buffers_[record.buffer].record_stream(record.stream); }
  void apply(const op::RecordEvent& record) { order_.record(record.event, record.stream); }
  void apply(const op::HostWaitStream& wait) { order_.host_waits(wait.stream); }

  void apply(const op::StreamWait& wait) {
    if (!order_.is_recorded(wait.event)) return log_.deadlock(wait.stream, wait.event);
    order_.stream_waits(wait.stream, wait.event);
  }

  void apply(const op::HostWaitEvent& wait) {
    if (!order_.is_recorded(wait.event)) return log_.deadlock(HazardLog::kHost, wait.event);
    order_.host_waits(wait.event);
  }

  void apply(const op::Allocate& allocate) {
    const Buffer& buffer = program_.buffers[allocate.buffer];
    BufferHistory& state = buffers_[allocate.buffer];
    if (buffer.anywhere) take_from_pool(allocate.buffer);
    state.renew(allocate.stream, pool_of(buffer, allocate.stream).freed.size());
    state.complete = buffer.contents != Contents::Listed;
    if (buffer.inside.valid() && !buffer.anywhere) place_view(allocate.buffer);
  }

  void apply(const op::Free& free) {
    BufferHistory& state = buffers_[free.buffer];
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
    for (const BufferAccess& access : state.accesses) {
      if (state.is_recorded(access.moment.stream)) continue;
      // What the host has waited for is over before any later work.
      if (!order_.precedes_host(access.moment)) pool_of(buffer, state.pool).freed.push_back(access);
      if (buffer.anywhere) touch(buffers_[buffer.inside], access);
    }
  }

  void apply(const op::Copy& copy) {
    const Moment moment = order_.enqueue(copy.stream);
    BufferHistory& from = buffers_[copy.from];
    BufferHistory& to = buffers_[copy.to];
    const BufferAccess access{moment, subject_of(copy.to), device_side(program_, copy).slices};
    check_read(from, access);
    check_write(copy.to, access, "copy");
    touch(from, access);
    touch(to, access);
    if (to.written_in_ranges && access.slices.valid()) {
      std::vector<BufferAccess>& writes = to.parts().range_writes;
      std::erase_if(writes, [&](const BufferAccess& old) { return order_.precedes_host(old.moment); });
      writes.push_back(access);
      to.complete = to.complete && from.alive && from.complete;
    } else {
      to.written = moment;
      to.fill_from(from);
    }
    if (copy.blocking) order_.host_waits(copy.stream);
  }

  void apply(const op::HostCopy& copy) {
    if (copy.stream.valid()) {
      order_on_reader(copy);
    } else {
      order_on_host(copy);
    }
    const BufferHistory& from = buffers_[copy.from];
    BufferHistory& to = buffers_[copy.to];
    const std::vector<TensorId>& source = program_.buffers[copy.from].tensors;
    const std::vector<TensorId>& target = program_.buffers[copy.to].tensors;
    const bool fills_all = from.alive && from.complete && source.size() >= target.size();
    for (const TensorId tensor : copied_tensors(copy)) {
      if (!fills_all && from.holds(tensor)) to.parts().filled.insert(tensor);
    }
    if (fills_all || to.count_filled() == target.size()) to.fill_all();
  }

  [[nodiscard]] const std::vector<TensorId>& copied_tensors(const op::HostCopy& copy) const {
    const std::vector<TensorId>& source = program_.buffers[copy.from].tensors;
    const std::vector<TensorId>& target = program_.buffers[copy.to].tensors;
    return source.size() < target.size() ? source : target;
  }

  void order_on_reader(const op::HostCopy& copy) {
    const BufferAccess access{order_.enqueue(copy.stream), subject_of(copy.to)};
    check_read(buffers_[copy.from], access);
    check_write(copy.to, access, "copy");
    touch(buffers_[copy.from], access);
    touch(buffers_[copy.to], access);
    buffers_[copy.to].written = access.moment;
  }

  void order_on_host(const op::HostCopy& copy) {
    if (const Moment written = buffers_[copy.from].written; !order_.precedes_host(written)) {
      for (const TensorId tensor : copied_tensors(copy))
        log_.unwaited({tensor}, written.stream, HazardLog::kHost);
    }
    for (const BufferAccess& access : buffers_[copy.to].accesses) {
      if (!order_.precedes_host(access.moment))
        log_.overwritten_by_host(access.subject, access.moment.stream);
    }
  }

  void apply(const op::Launch& launch) {
    const Moment moment = order_.enqueue(launch.stream);
    for (const Read& read : reads_of(*body_, launch)) {
      const BufferAccess access{moment, {read.tensor, read.buffer}, read.slices};
      if (const std::string_view how = how_absent(read, launch.stream); !how.empty()) {
        log_.absent(access.subject, how);
        continue;
      }
      BufferHistory& state = buffers_[read.buffer];
      if (state.holds(read.tensor)) {
        check_read(state, access);
      } else {
        log_.absent(access.subject, launch.stream == kComputeStream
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

  void check_read(const BufferHistory& state, const BufferAccess& read) {
    const StreamId reader = read.moment.stream;
    if (!order_.precedes(state.written, reader)) log_.unwaited(read.subject, state.written.stream, reader);
    for (const BufferAccess& write : state.range_writes()) {
      if (!order_.precedes(write.moment, reader) && meet(write, read))
        log_.unwaited(read.subject, write.moment.stream, reader);
    }
  }

  void check_write(BufferId id, const BufferAccess& write, std::string_view writer) {
    const BufferHistory& state = buffers_[id];
    const StreamId stream = write.moment.stream;
    for (const BufferAccess& access : state.accesses) {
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
  void check_host_free(const BufferHistory& state) {
    for (const BufferAccess& access : state.accesses) {
      const StreamId user = access.moment.stream;
      if (user != program_.cpu_stream && user != program_.reader_stream) continue;
      if (!order_.precedes_host(access.moment)) log_.freed_by_host(access.subject, user);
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
      log_.absent(subject_of(id), kOutsideItsMemory);
  }

  void place_view(BufferId id) {
    const Buffer& view = program_.buffers[id];
    if (view.bytes == Bytes(0)) return;
    buffers_[view.inside].had_views = true;
    const Bytes end = view.offset + view.bytes;
    if (!buffers_[view.inside].alive || end > program_.buffers[view.inside].bytes)
      log_.absent(subject_of(id), kOutsideItsMemory);
    if (const auto after = views_.lower_bound({view.inside, end}); after != views_.begin()) {
      const BufferId before = std::prev(after)->second;
      const Buffer& other = program_.buffers[before];
      if (other.inside == view.inside && other.offset + other.bytes > view.offset)
        log_.placed_over(subject_of(before), subject_of(id));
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

  [[nodiscard]] bool meet(const BufferAccess& one, const BufferAccess& other) const {
    return overlap(range_of(program_, one.slices), range_of(program_, other.slices));
  }

  void touch(BufferHistory& state, const BufferAccess& access) {
    auto& accesses = state.accesses;
    if (state.written_in_ranges)
      std::erase_if(accesses, [&](const BufferAccess& old) { return order_.precedes_host(old.moment); });
    if (accesses.empty()) accesses.reserve(2);  // a copy and a kernel
    for (auto old = accesses.begin(); old != accesses.end(); ++old) {
      if (old->moment.stream != access.moment.stream) continue;
      if (state.written_in_ranges && old->slices != access.slices) continue;
      accesses.erase(old);
      break;
    }
    accesses.push_back(access);
  }

  void check_overwrite(const BufferAccess& access, std::string_view work, StreamId stream, bool freed) {
    if (!order_.precedes(access.moment, stream))
      log_.overwritten(access.subject, access.moment.stream, work, stream, freed);
  }

  [[nodiscard]] Subject subject_of(BufferId id) const {
    const Buffer& buffer = program_.buffers[id];
    if (!buffer.tensors.empty()) return {buffer.tensors.front()};
    return {TensorId(), buffer.contents == Contents::Listed ? BufferId() : id};
  }

  const Program& program_;
  HazardLog& log_;
  HappensBefore order_;
  std::pmr::monotonic_buffer_resource lists_;  // of the buffers, which never shrink
  Table<BufferId, BufferHistory> buffers_;
  Table<StreamId, Pool> pools_;
  std::map<BufferId, Pool> view_pools_;                   // of buffers whose views lie anywhere
  std::map<std::pair<BufferId, Bytes>, BufferId> views_;  // those alive, by arena and offset

  const Body* body_ = nullptr;
};

}  // namespace

std::vector<Hazard> find_hazards(const Workload& workload, const Program& program) {
  HazardLog log(workload, program);
  Checker checker(program, log);
  checker.check_setup();
  for (const NumberedPass& pass : passes_to_check(program)) {
    log.begin_pass(workload.stages[pass.stage].component, pass.number);
    checker.check(program.bodies[pass.body]);
  }
  return log.take_hazards();
}

}  // namespace offsim
