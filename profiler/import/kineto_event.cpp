#include "offsim/profiler/import/kineto_event.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/spans.hpp"
#include "offsim/profiler/import/trace_names.hpp"
#include "offsim/profiler/json_stream.hpp"

namespace offsim::recorded {
namespace {

enum class Category : std::uint8_t {
  Unknown,
  Unused,
  Kernel,
  Copy,
  Fill,
  Call,
  Sync,
  Operator,
  OldOperator,
  Annotation
};

// The short names are those of 2021.
Category category_of(const KinetoEvent& event) {
  const std::string_view name = event.category;
  if (name == "cpu_op") return Category::Operator;
  if (name == "python_function")
    return event.name.starts_with(kModulePrefix) ? Category::Annotation : Category::Unused;
  if (name == "cuda_runtime" || name == "cuda_driver" || name == "runtime") return Category::Call;
  if (name == "kernel") return Category::Kernel;
  if (name == "gpu_memcpy" || name == "memcpy") return Category::Copy;
  if (name == "gpu_memset" || name == "memset") return Category::Fill;
  if (name == "cuda_sync") return Category::Sync;
  if (name == "operator") return Category::OldOperator;
  if (name == "user_annotation" || kind_of_domain(name)) return Category::Annotation;
  return name == "trace" || name == "gpu_user_annotation" ? Category::Unused : Category::Unknown;
}

std::int64_t count_or_zero(std::optional<std::int64_t> number) {
  return std::max<std::int64_t>(number.value_or(0), 0);
}

// CUPTI's "none" is 2^32 - 1, which some releases write as -1.
std::optional<std::int64_t> known_id(std::optional<std::int64_t> id) {
  return id && *id >= 0 && *id != 0xFFFF'FFFF ? id : std::nullopt;
}

Correlation cause_of(const KinetoEvent& event) {
  return {event.arguments[KinetoEvent::kCorrelation].value_or(kNoCorrelation)};
}

}  // namespace

void KinetoTranslator::add(KinetoEvent& event) {
  saw_event_ |= event.phase != "M";
  if (event.phase == "X") {
    for (char& letter : event.category) letter = letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
    add_span(event);
  } else if (event.phase == "M") {
    add_exported_track(event);
  } else if (event.phase == "C" || event.name == "[memory]") {
    add_levels(event);
  }
}

// Several tracks can show one thread or stream, which takes the name of the first.
void KinetoTranslator::add_exported_track(const KinetoEvent& event) {
  const auto& given = event.arguments;
  const auto process = given[KinetoEvent::kProcess], thread = given[KinetoEvent::kThread];
  if (!process || !thread) return;
  exported_tracks_[event.tid] = {*process, *thread, given[KinetoEvent::kIsFree] == 1};
  if (const auto stream = given[KinetoEvent::kStream]) {
    builder_.name_stream(stream_of(event, stream), event.track_name);
  } else {
    builder_.name_thread(thread_of(event), event.track_name);
  }
}

void KinetoTranslator::add_span(const KinetoEvent& event) {
  const Category category = category_of(event);
  saw_known_event_ |= category != Category::Unknown;
  if (category == Category::Unknown || category == Category::Unused) return;
  const auto start = from_microseconds(event.ts);
  const auto duration = event.dur.empty() ? Nanoseconds(0) : from_microseconds(event.dur);
  std::int64_t end = 0;
  if (!start || !duration || __builtin_add_overflow(start->count(), duration->count(), &end)) {
    ++builder_.run().untimed_records;
    return;
  }
  backward_spans_ += end < start->count();
  Work work{*start, std::max(*start, Nanoseconds(end))};
  if (category <= Category::Fill) work.stream = stream_of(event, event.arguments[KinetoEvent::kStream]);
  const Bytes bytes(count_or_zero(event.arguments[KinetoEvent::kBytes]));
  switch (category) {
    case Category::Kernel:
      return builder_.add_kernel({work, builder_.name(event.name), event.grid, event.block,
                                  count_or_zero(event.arguments[KinetoEvent::kRegisters])},
                                 cause_of(event));
    case Category::Copy: {
      Copy copy{work, bytes};
      parse_copy_name(event.name, copy);
      if (!event.label.empty()) copy.label = builder_.name(event.label);
      return builder_.add_copy(copy, cause_of(event), event.arguments[KinetoEvent::kFeeds]);
    }
    case Category::Fill:
      return builder_.add_fill({work, bytes}, cause_of(event));
    case Category::Call:
      return builder_.add_call({work.start, work.end, thread_of(event)}, event.name, cause_of(event).id);
    case Category::Sync:
      return add_sync(event, work);
    default:
      break;
  }
  // In 2021, record_function had no category of its own.
  const bool is_annotation =
      category == Category::Annotation ||
      (category == Category::OldOperator && event.name.find("::") == std::string::npos &&
       event.name.find("Backward") == std::string::npos);
  Range range{work.start, work.end, thread_of(event)};
  if (const ExportedTrack* track = exported_track(event); track != nullptr && track->is_free)
    range.kind = RangeKind::Free;
  builder_.add_range(range, event.name, kind_of_domain(event.category) ? event.category : event.domain,
                     is_annotation ? RangeRole::Annotation : RangeRole::Operator);
}

void KinetoTranslator::add_sync(const KinetoEvent& event, const Work& work) {
  static const std::map<std::string_view, SyncKind> kinds{
      {"Stream Wait Event", SyncKind::StreamWaitsForEvent},
      {"Event Sync", SyncKind::HostWaitsForEvent},
      {"Stream Sync", SyncKind::HostWaitsForStream},
      {"Context Sync", SyncKind::HostWaitsForDevice}};
  const auto kind = kinds.find(event.name);
  if (kind == kinds.end()) return;
  Sync sync{work.start,
            work.end,
            kind->second,
            {},
            known_id(event.arguments[KinetoEvent::kDevice]).value_or(kUnknownDevice)};
  if (const auto number = known_id(event.arguments[KinetoEvent::kStream]))
    sync.stream = stream_of(event, number);
  const auto event_stream = known_id(event.arguments[KinetoEvent::kWaitOnStream]);
  const auto event_call = known_id(event.arguments[KinetoEvent::kWaitOnCorrelation]);
  if (event_stream && event_call) {
    const StreamId stream = stream_of(event, event_stream);
    EventId& known = events_[{stream, *event_call}];
    if (!known.valid()) known = builder_.add_event(stream, {*event_call});
    sync.event = known;
  }
  builder_.add_sync(sync, cause_of(event));
}

void KinetoTranslator::add_levels(const KinetoEvent& event) {
  const auto time = from_microseconds(event.ts);
  const auto sample = [&](std::string_view name, KinetoEvent::Argument argument) {
    if (const auto bytes = event.arguments[argument]; time && bytes && *bytes >= 0)
      builder_.run().levels.push_back({*time, builder_.name(name), Bytes(*bytes)});
  };
  if (event.phase == "C") return sample(event.name, KinetoEvent::kBytes);
  constexpr std::int64_t kCudaDeviceType = 1;  // c10::DeviceType, also on ROCm
  if (event.arguments[KinetoEvent::kMemoryDeviceType] != kCudaDeviceType) return;
  const std::int64_t device = event.arguments[KinetoEvent::kMemoryDevice].value_or(0);
  sample(fmt::format("GPU {} memory held", device), KinetoEvent::kReserved);
  sample(fmt::format("GPU {} memory allocated", device), KinetoEvent::kAllocated);
}

// An id is a number, a number in quotes, "stream 7", or any other text, which gets a number of its own.
std::int64_t KinetoTranslator::number_of(const std::string& id) {
  constexpr std::string_view kStreamPrefix = "stream ";
  constexpr std::int64_t kFirstMadeUpNumber = 1LL << 40;
  const std::string_view digits =
      std::string_view(id).substr(id.starts_with(kStreamPrefix) ? kStreamPrefix.size() : 0);
  const auto number = id.empty() ? 0 : whole_number(digits);
  return number ? *number : kFirstMadeUpNumber + builder_.name(id).index;
}

const KinetoTranslator::ExportedTrack* KinetoTranslator::exported_track(const KinetoEvent& event) const {
  const auto found = exported_tracks_.find(event.tid);
  return found == exported_tracks_.end() ? nullptr : &found->second;
}

ThreadId KinetoTranslator::thread_of(const KinetoEvent& event) {
  const ExportedTrack* track = exported_track(event);
  if (track == nullptr) return builder_.thread(number_of(event.pid), number_of(event.tid));
  return builder_.thread(track->process, track->thread);
}

StreamId KinetoTranslator::stream_of(const KinetoEvent& event, std::optional<std::int64_t> number) {
  const ExportedTrack* track = exported_track(event);
  const auto& device = event.arguments[KinetoEvent::kDevice];
  return builder_.stream(track != nullptr ? track->process : kAnyProcess,
                         device ? *device : number_of(event.pid), number ? *number : number_of(event.tid));
}

bool KinetoTranslator::finish() {
  if (backward_spans_ > 0)
    builder_.run().notes.push_back(
        fmt::format("records of negative duration, counted as zero: {}", backward_spans_));
  return saw_known_event_ || !saw_event_;
}

}  // namespace offsim::recorded
