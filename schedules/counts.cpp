#include "offsim/schedules/counts.hpp"

#include <algorithm>
#include <optional>

#include "offsim/schedules/traffic.hpp"
#include "offsim/schedules/visit_op.hpp"

namespace offsim {
namespace {

void count_host_copy(const Program& program, const op::HostCopy& copy, Counts& counts) {
  const Buffer& from = program.buffers[copy.from];
  const Buffer& to = program.buffers[copy.to];
  const Bytes bytes = std::min(from.bytes, to.bytes);  // one of the two holds all of the other's tensors
  if (from.place == Place::Disk) {
    counts.disk_read_bytes += bytes;
  } else if (to.place == Place::Disk) {
    counts.disk_write_bytes += bytes;
  } else if (to.place != Place::Pageable) {
    counts.pin_bytes += bytes;
  }
}

void count_copy(const Program& program, const op::Copy& copy, Counts& counts) {
  if (device_side(program, copy).contents == Contents::Handover) return;
  const bool upload = is_upload(program, copy);
  (upload ? counts.h2d_bytes : counts.d2h_bytes) += copied_bytes(program, copy);
  ++(upload ? counts.h2d_copies : counts.d2h_copies);
  if (copy.blocking) ++counts.blocking_copies;
}

// The weight bytes are relative to the body's start.
Counts count_body(const Program& program, const Body& body, Table<EventId, StreamId>& recorded_on) {
  Counts counts{.h2d_bytes = bytes_over_link(program, body.reads),
                .experts_read = body.experts_read,
                .experts_present = body.experts_present};
  const auto weight_bytes = [&](BufferId id) {
    const Buffer& buffer = program.buffers[id];
    return buffer.place == Place::Device && !buffer.tensors.empty() ? buffer.bytes : Bytes();
  };
  const auto count_wait = [&](StreamId stream) {
    if (stream.valid() && (stream == program.cpu_stream || stream == program.reader_stream)) return;
    ++(stream == kComputeStream ? counts.compute_waits : counts.copy_waits);
  };
  const Overloaded count{[&](const op::Allocate& allocate) {
                           counts.end_weight_bytes += weight_bytes(allocate.buffer);
                           counts.peak_weight_bytes =
                               std::max(counts.peak_weight_bytes, counts.end_weight_bytes);
                         },
                         [&](const op::Free& free) { counts.end_weight_bytes -= weight_bytes(free.buffer); },
                         [&](const op::Copy& copy) { count_copy(program, copy, counts); },
                         [&](const op::HostCopy& copy) { count_host_copy(program, copy, counts); },
                         [&](const op::RecordEvent& record) { recorded_on[record.event] = record.stream; },
                         [&](const op::HostWaitEvent& wait) { count_wait(recorded_on[wait.event]); },
                         [&](const op::HostWaitStream& wait) {
                           if (wait.by_model) {
                             ++counts.model_syncs;
                           } else {
                             count_wait(wait.stream);
                           }
                         },
                         [](const auto&) {}};
  for (const Op& each : body.ops) visit_op(count, each);
  return counts;
}

// Calls `visit(counts, times)` for each run of equal passes, and returns the set-up's counts.
template <class Visit>
Counts count_repeats(const Program& program, const Visit& visit) {
  Table<EventId, StreamId> recorded_on(program.event_count);
  const Counts setup = count_body(program, program.setup, recorded_on);
  Table<BodyId, std::optional<Counts>> counted(program.bodies.size());
  Bytes resident = setup.end_weight_bytes;
  for (const std::vector<Repeat>& stage : program.stages) {
    for (const Repeat& repeat : stage) {
      std::optional<Counts>& relative = counted[repeat.body];
      if (!relative) relative = count_body(program, program.bodies[repeat.body], recorded_on);
      const std::int64_t alike = relative->end_weight_bytes == Bytes(0) ? repeat.times : 1;
      for (std::int64_t time = 0; time < repeat.times; time += alike) {
        Counts pass = *relative;
        pass.peak_weight_bytes += resident;
        resident = pass.end_weight_bytes += resident;
        visit(pass, alike);
      }
    }
  }
  return setup;
}

}  // namespace

ProgramCounts count_operations(const Program& program) {
  std::int64_t count = 0;
  for (const std::vector<Repeat>& stage : program.stages) {
    for (const Repeat& repeat : stage) count += repeat.times;
  }
  ProgramCounts result;
  result.passes.reserve(count);
  result.setup = count_repeats(program, [&](const Counts& pass, std::int64_t times) {
    result.passes.insert(result.passes.end(), times, pass);
  });
  return result;
}

Counts count_all_passes(const Program& program) {
  Counts all;
  count_repeats(program, [&](const Counts& pass, std::int64_t times) {
    for (const auto bytes : {&Counts::h2d_bytes, &Counts::d2h_bytes, &Counts::pin_bytes,
                             &Counts::disk_read_bytes, &Counts::disk_write_bytes}) {
      all.*bytes += pass.*bytes * times;
    }
    for (const auto number :
         {&Counts::h2d_copies, &Counts::d2h_copies, &Counts::blocking_copies, &Counts::copy_waits,
          &Counts::compute_waits, &Counts::model_syncs, &Counts::experts_read, &Counts::experts_present}) {
      all.*number += pass.*number * times;
    }
    all.peak_weight_bytes = std::max(all.peak_weight_bytes, pass.peak_weight_bytes);
    all.end_weight_bytes = pass.end_weight_bytes;
  });
  return all;
}

double count_run_operations(const Program& program) {
  double count = 0;
  for (const std::vector<Repeat>& stage : program.stages) {
    for (const Repeat& repeat : stage)
      count +=
          static_cast<double>(program.bodies[repeat.body].ops.size()) * static_cast<double>(repeat.times);
  }
  return count;
}

}  // namespace offsim
