#include "offsim/sim/engine/tracer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "offsim/schedules/traffic.hpp"
#include "offsim/sim/engine/stalls.hpp"

namespace offsim {

void Tracer::start(Timeline& timeline, const Machine& machine, Nanoseconds origin) {
  builder_.timeline.source = "simulated on " + machine.name;
  builder_.timeline.gpus.push_back(
      {.name = "simulated " + machine.name, .memory = machine.device_memory.value_or(Bytes())});
  timeline_ = &timeline;
  origin_ = origin;
  for (std::size_t thread = 0; thread <= program_.threads.size(); ++thread) {
    std::string name = thread == 0 ? "host" : fmt::format("host thread {}", thread);
    if (thread < program_.thread_names.size()) name = program_.thread_names[thread];
    threads_.push_back(builder_.add_track(TrackKind::Host, name));
  }
  for (const StreamId stream : program_.streams.ids()) {
    if (stream == program_.cpu_stream) {
      streams_.add({builder_.add_track(TrackKind::Engine, "CPU")});
    } else {
      const TrackKind kind = stream == program_.reader_stream ? TrackKind::Host : TrackKind::Stream;
      streams_.add({builder_.add_track(kind, program_.streams[stream])});
    }
  }
  if (reads_over_link(program_)) link_reads_ = builder_.add_track(TrackKind::Stream, "reads over the link");
  events_.resize(program_.event_count);
  unread_uploads_.resize(program_.buffers.size());
  // Recorded work takes no engine, and no memory that is known.
  if (program_.buffers.empty() && !program_.timed.empty()) return;
  const bool shared = machine.copy_engines < 2;
  upload_engine_ = builder_.add_track(TrackKind::Engine, shared ? "copy engine" : "upload engine");
  download_engine_ = shared ? upload_engine_ : builder_.add_track(TrackKind::Engine, "download engine");
}

void Tracer::finish() {
  for (const SpanId copy : engine_copies_) {
    Span on_engine = builder_[copy];
    on_engine.track = on_engine.kind == SpanKind::Upload ? upload_engine_ : download_engine_;
    builder_.add(on_engine);
  }
  add_stalls(builder_);
  for (const auto& samples : levels_)
    std::ranges::copy(samples, std::back_inserter(builder_.timeline.levels));
  *timeline_ = std::move(builder_.timeline);
}

void Tracer::sample(Level level, Nanoseconds time, Bytes value) {
  constexpr std::array kNames{"device memory held", "device memory allocated", "host memory",
                              "pinned memory"};
  const auto counter = static_cast<std::size_t>(level);
  std::vector<recorded::Level>& samples = levels_[counter];
  if (upload_engine_.valid() && (samples.empty() || samples.back().bytes != value))
    samples.push_back({time - origin_, builder_.name(kNames[counter]), value});
}

std::string Tracer::name_of_kernel(KernelId kernel) const {
  std::string name = kernel_of(workload_, program_, kernel).op;
  if (const SpanId open = builder_.innermost(threads_[thread_]); open.valid()) {
    const Span around = builder_[open];
    if (around.kind == SpanKind::Module && around.name != name)
      name = fmt::format("{} {}", around.name, name);
  }
  return name;
}

SpanId Tracer::add_on_cpu(const op::Launch& launch) {
  return builder_.add({{streams_[launch.stream].track, SpanKind::CpuKernel}, name_of_kernel(launch.kernel)});
}

SpanId Tracer::add_on_reader(SpanKind kind, std::string_view name, Bytes bytes) {
  return builder_.add(
      {{.track = streams_[program_.reader_stream].track, .kind = kind, .bytes = bytes}, name});
}

SpanId Tracer::add_over_link(const op::Launch& launch, const Body& body, SpanId kernel) {
  const std::span<const Read> reads = reads_of(body, launch);
  const Read& first = *std::ranges::find_if(
      reads, [](const Read& read) { return read.kind == ReadKind::OverLink && read.buffer.valid(); });
  const SpanId span = builder_.add(
      {{.track = link_reads_, .kind = SpanKind::Upload, .bytes = bytes_over_link(program_, reads)},
       program_.buffers[first.buffer].name});
  builder_.set_reader(span, kernel);
  engine_copies_.push_back(span);
  return span;
}

SpanId Tracer::add(const op::Launch& launch, const Body& body, Call call) {
  const std::string name = name_of_kernel(launch.kernel);
  const SpanId kernel = add_device_span(kComputeStream, {{.kind = SpanKind::Kernel}, name}, false, call);
  for (std::int32_t read = 0; read < launch.read_count; ++read) {
    const BufferId buffer = body.reads[launch.first_read + read].buffer;
    if (buffer.valid()) builder_.set_reader(std::exchange(unread_uploads_[buffer], {}), kernel);
  }
  return kernel;
}

SpanId Tracer::add(const op::Copy& copy, Call call) {
  const bool upload = program_.buffers[copy.to].place == Place::Device;
  const Buffer& buffer = program_.buffers[upload ? copy.to : copy.from];
  const SpanId span = add_device_span(
      copy.stream,
      {{.kind = upload ? SpanKind::Upload : SpanKind::Download, .bytes = copied_bytes(program_, copy)},
       buffer.name},
      program_.buffers[upload ? copy.from : copy.to].place == Place::Pageable, call);
  if (upload) unread_uploads_[copy.to] = span;
  engine_copies_.push_back(span);
  return span;
}

SpanId Tracer::add(const op::Issue& issue, Call call) {
  const TimedWork& work = program_.timed[issue.work];
  const std::string_view name = work.name.valid() ? program_.labels[work.name] : std::string_view();
  const SpanId span =
      add_device_span(issue.stream, {{.kind = work.kind, .bytes = work.bytes}, name}, work.pageable, call);
  if (work.kind != SpanKind::Kernel) return span;
  for (const SpanId copy : std::exchange(streams_[issue.stream].awaited, {})) builder_.set_reader(copy, span);
  return span;
}

SpanId Tracer::add_device_span(StreamId stream, Span span, bool pageable, Call call) {
  builder_.add_call(threads_[thread_], span.kind, call.start - origin_, call.end - origin_);
  span.track = streams_[stream].track;
  return streams_[stream].last = builder_.add(span, pageable);
}

void Tracer::note(const op::RecordEvent& record) { events_[record.event] = streams_[record.stream].last; }

void Tracer::note(const op::StreamWait& wait) {
  const SpanId work = events_[wait.event];
  if (program_.timed.empty() || !work.valid() || builder_[work].kind != SpanKind::Upload) return;
  streams_[wait.stream].awaited.push_back(work);
}

}  // namespace offsim
