#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/core/timeline_builder.hpp"
#include "offsim/sim/engine/device_work.hpp"

namespace offsim {

// Writes what the engine does into a Timeline. Until it is started it does nothing, cheaply.
class Tracer {
 public:
  enum class Level : std::uint8_t { DeviceHeld, DeviceAllocated, Host, Pinned };

  // When the host was in the call that issued some work.
  struct Call {
    Nanoseconds start;
    Nanoseconds end;
  };

  Tracer(const Workload& workload, const Program& program) : workload_(workload), program_(program) {}

  // `origin` is the timeline's time 0. finish() fills `timeline`.
  void start(Timeline& timeline, const Machine& machine, Nanoseconds origin);
  [[nodiscard]] bool active() const { return timeline_ != nullptr; }
  void finish();

  void switch_to(std::size_t thread) { thread_ = thread; }
  void host_span(SpanKind kind, std::string_view name, Nanoseconds start, Nanoseconds end, Bytes bytes) {
    if (active() && end > start)
      builder_.add(
          {{.track = threads_[thread_], .kind = kind, .bytes = bytes}, name, start - origin_, end - origin_});
  }

  // These need an active tracer.
  void open(SpanKind kind, std::string_view name, Nanoseconds time) {
    builder_.open({{threads_[thread_], kind}, name, time - origin_});
  }
  void close(Nanoseconds time) { builder_.close(threads_[thread_], time - origin_); }
  void sample(Level level, Nanoseconds time, Bytes value);

  // A span is added when its work is issued, and placed once the device knows its times.
  SpanId add(const op::Launch& launch, const Body& body, Call call);
  SpanId add_on_cpu(const op::Launch& launch);
  SpanId add_on_reader(SpanKind kind, std::string_view name, Bytes bytes);
  // The bytes that the kernel reads in place, as an upload beside it.
  SpanId add_over_link(const op::Launch& launch, const Body& body, SpanId kernel);
  SpanId add(const op::Copy& copy, Call call);
  SpanId add(const op::Issue& issue, Call call);
  void place(SpanId id, Nanoseconds start, Nanoseconds end) {
    builder_.place(id, start - origin_, end - origin_);
  }

  void note(const op::RecordEvent& record);
  void note(const op::StreamWait& wait);

 private:
  struct Stream {
    TrackId track;
    SpanId last;
    std::vector<SpanId> awaited;  // recorded copies that its next kernel waits for
  };

  [[nodiscard]] std::string name_of_kernel(KernelId kernel) const;
  SpanId add_device_span(StreamId stream, Span span, bool pageable, Call call);

  const Workload& workload_;
  const Program& program_;
  Timeline* timeline_ = nullptr;
  TimelineBuilder builder_;
  std::array<std::vector<recorded::Level>, 4> levels_;  // by Level
  Nanoseconds origin_;
  std::vector<TrackId> threads_;
  std::size_t thread_ = 0;
  TrackId link_reads_;
  TrackId upload_engine_;
  TrackId download_engine_;
  Table<StreamId, Stream> streams_;
  Table<EventId, SpanId> events_;           // the last work before each
  Table<BufferId, SpanId> unread_uploads_;  // by the buffer that they fill
  std::vector<SpanId> engine_copies_;
};

}  // namespace offsim
