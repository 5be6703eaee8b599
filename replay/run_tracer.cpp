#include "offsim/replay/run_tracer.hpp"

#include "offsim/sim/engine/stalls.hpp"

namespace offsim {

RunTracer::RunTracer(Backend& backend, const Program& program) : backend_(backend) {
  builder_.timeline.source = "replayed on " + backend.device();
  host_ = builder_.add_track(TrackKind::Host, "host");
  for (const StreamId stream : program.streams.ids()) {
    const TrackKind kind = stream == program.reader_stream ? TrackKind::Host : TrackKind::Stream;
    streams_.add(stream == program.cpu_stream ? builder_.add_track(TrackKind::Engine, "CPU")
                                              : builder_.add_track(kind, program.streams[stream]));
  }
  host_origin_ = std::chrono::steady_clock::now();
  origin_ = stamp(kComputeStream);
}

void RunTracer::open(SpanKind kind, const std::string& name, Bytes bytes) {
  backend_.push_range(name);
  builder_.open({{.track = host_, .kind = kind, .bytes = bytes}, name, now()});
}

void RunTracer::close() {
  builder_.close(host_, now());
  backend_.pop_range();
}

void RunTracer::open_on(StreamId stream, SpanKind kind, const std::string& name, Bytes bytes) {
  backend_.push_range(name);
  const bool on_gpu = builder_.timeline.track_order[streams_[stream]].kind == TrackKind::Stream;
  queued_.push_back({.call = on_gpu ? builder_.add_call(host_, kind, now(), {}) : SpanId(),
                     .span = builder_.add({{.track = streams_[stream], .kind = kind, .bytes = bytes}, name}),
                     .start = stamp(stream)});
}

void RunTracer::close_on(StreamId stream) {
  queued_.back().end = stamp(stream);
  if (const SpanId call = queued_.back().call; call.valid())
    builder_.place(call, builder_[call].start, now());
  backend_.pop_range();
}

Timeline RunTracer::finish() {
  for (const Queued& queued : queued_)
    builder_.place(queued.span, backend_.elapsed(origin_, queued.start),
                   backend_.elapsed(origin_, queued.end));
  add_stalls(builder_);
  return std::move(builder_.timeline);
}

DeviceEvent RunTracer::stamp(StreamId stream) {
  const DeviceEvent event = backend_.create_event(true);
  backend_.record(event, stream);
  return event;
}

Nanoseconds RunTracer::now() const {
  return Nanoseconds(std::chrono::nanoseconds(std::chrono::steady_clock::now() - host_origin_).count());
}

}  // namespace offsim
