#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "offsim/core/timeline_builder.hpp"
#include "offsim/replay/backend.hpp"

namespace offsim {

// Builds the Timeline of one run, and names its host spans to the back end.
class RunTracer {
 public:
  // The device is idle, and time 0 is now.
  RunTracer(Backend& backend, const Program& program);

  // Host spans nest.
  void open(SpanKind kind, const std::string& name, Bytes bytes = {});
  void close();

  // Around the one call that queues the work.
  void open_on(StreamId stream, SpanKind kind, const std::string& name, Bytes bytes = {});
  void close_on(StreamId stream);

  Timeline finish();  // the device is idle

 private:
  struct Queued {
    SpanId call;
    SpanId span;
    DeviceEvent start;
    DeviceEvent end;
  };

  DeviceEvent stamp(StreamId stream);
  [[nodiscard]] Nanoseconds now() const;

  Backend& backend_;
  TimelineBuilder builder_;
  TrackId host_;
  Table<StreamId, TrackId> streams_;
  DeviceEvent origin_;
  std::chrono::steady_clock::time_point host_origin_;
  std::vector<Queued> queued_;
};

}  // namespace offsim
