#include "offsim/sim/tracer.hpp"

#include <fmt/format.h>

#include <utility>

#include "offsim/sim/stalls.hpp"

namespace offsim {

void Tracer::start(Timeline& timeline, const Machine& machine, Nanoseconds origin) {
  timeline = {.source = "simulated on " + machine.name};
  timeline.gpus.push_back(
      {.name = "simulated " + machine.name, .memory = machine.device_memory.value_or(Bytes())});
  timeline_ = &timeline;
  origin_ = origin;
  for (std::size_t thread = 0; thread <= program_.threads.size(); ++thread) {
    std::string name = thread == 0 ? "host" : fmt::format("host thread {}", thread);
    if (thread < program_.thread_names.size()) name = program_.thread_names[thread];
    threads_.push_back({timeline.tracks.add({TrackKind::Host, name})});
  }
  for (const std::string& name : program_.streams)
    streams_.add({timeline.tracks.add({TrackKind::Stream, name})});
  events_.resize(program_.event_count);
  unread_uploads_.resize(program_.buffers.size());
  timeline.counters = {
      {"device memory held"}, {"device memory allocated"}, {"host memory"}, {"pinned memory"}};
  // Recorded work takes no engine.
  if (program_.buffers.empty() && !program_.timed.empty()) return;
  const bool shared = machine.copy_engines < 2;
  upload_engine_ = timeline.tracks.add({TrackKind::Engine, shared ? "copy engine" : "upload engine"});
  download_engine_ = shared ? upload_engine_ : timeline.tracks.add({TrackKind::Engine, "download engine"});
}

void Tracer::finish() {
  for (const SpanId copy : engine_copies_) {
    Span on_engine = timeline_->spans[copy.index];
    on_engine.track = on_engine.kind == SpanKind::Upload ? upload_engine_ : download_engine_;
    timeline_->spans.push_back(std::move(on_engine));
  }
  add_stalls(*timeline_);
  if (!upload_engine_.valid()) timeline_->counters.clear();
}

void Tracer::add_host_span(SpanKind kind, std::string_view name, Nanoseconds start, Nanoseconds end,
                           Bytes bytes) {
  timeline_->spans.push_back(
      {threads_[thread_].track, kind, std::string(name), start - origin_, end - origin_, bytes});
}

void Tracer::open(SpanKind kind, std::string_view name, Nanoseconds time) {
  threads_[thread_].open_spans.push_back(timeline_->spans.size());
  add_host_span(kind, name, time, time, {});
}

void Tracer::close(Nanoseconds time) {
  std::vector<std::size_t>& open_spans = threads_[thread_].open_spans;
  if (open_spans.empty()) return;
  timeline_->spans[open_spans.back()].end = time - origin_;
  open_spans.pop_back();
}

void Tracer::sample(Level level, Nanoseconds time, Bytes value) {
  auto& samples = timeline_->counters[static_cast<std::size_t>(level)].samples;
  if (samples.empty() || samples.back().value != value) samples.push_back({time - origin_, value});
}

SpanId Tracer::add(const op::Launch& launch, const Body& body, Call call) {
  const std::string& op = workload_.kernels[launch.kernel].op;
  const std::vector<std::size_t>& open_spans = threads_[thread_].open_spans;
  const Span* around = open_spans.empty() ? nullptr : &timeline_->spans[open_spans.back()];
  const bool name_layer = around && around->kind == SpanKind::Module && around->name != op;
  const SpanId kernel =
      add_device_span(kComputeStream, {.name = name_layer ? around->name + " " + op : op}, call);
  for (std::int32_t read = 0; read < launch.read_count; ++read) {
    const BufferId buffer = body.reads[launch.first_read + read].buffer;
    if (buffer.valid()) feed(std::exchange(unread_uploads_[buffer], {}), kernel);
  }
  return kernel;
}

SpanId Tracer::add(const op::Copy& copy, Call call) {
  const bool upload = program_.buffers[copy.to].place == Place::Device;
  const Buffer& buffer = program_.buffers[upload ? copy.to : copy.from];
  const SpanId span =
      add_device_span(copy.stream,
                      {.kind = upload ? SpanKind::Upload : SpanKind::Download,
                       .name = buffer.name,
                       .bytes = buffer.bytes,
                       .pageable = program_.buffers[upload ? copy.from : copy.to].place == Place::Pageable},
                      call);
  if (upload) unread_uploads_[copy.to] = span;
  engine_copies_.push_back(span);
  return span;
}

SpanId Tracer::add(const op::Issue& issue, Call call) {
  const TimedWork& work = program_.timed[issue.work];
  const SpanId span = add_device_span(issue.stream,
                                      {.kind = work.kind,
                                       .name = work.name.valid() ? program_.labels[work.name] : "",
                                       .bytes = work.bytes,
                                       .pageable = work.pageable},
                                      call);
  if (work.kind != SpanKind::Kernel) return span;
  for (const SpanId copy : std::exchange(streams_[issue.stream].awaited, {})) feed(copy, span);
  return span;
}

SpanId Tracer::add_device_span(StreamId stream, Span span, Call call) {
  const std::size_t position = timeline_->spans.size();
  add_host_span(SpanKind::Call,
                span.kind == SpanKind::Kernel ? "cudaLaunchKernel"
                : span.kind == SpanKind::Fill ? "cudaMemsetAsync"
                                              : "cudaMemcpyAsync",
                call.start, call.end, {});
  timeline_->flows.push_back({Flow::Kind::Issues, position, position + 1});
  span.track = streams_[stream].track;
  timeline_->spans.push_back(std::move(span));
  return streams_[stream].last = SpanId(timeline_->spans.size() - 1);
}

void Tracer::place(SpanId id, Nanoseconds start, Nanoseconds end) {
  Span& span = timeline_->spans[id.index];
  span.start = start - origin_;
  span.end = end - origin_;
}

void Tracer::note(const op::RecordEvent& record) { events_[record.event] = streams_[record.stream].last; }

void Tracer::note(const op::StreamWait& wait) {
  const SpanId work = events_[wait.event];
  if (program_.timed.empty() || !work.valid() || timeline_->spans[work.index].kind != SpanKind::Upload)
    return;
  streams_[wait.stream].awaited.push_back(work);
}

void Tracer::feed(SpanId copy, SpanId kernel) {
  if (!copy.valid()) return;
  timeline_->flows.push_back(
      {Flow::Kind::Feeds, static_cast<std::size_t>(copy.index), static_cast<std::size_t>(kernel.index)});
}

}  // namespace offsim
