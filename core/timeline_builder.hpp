#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "offsim/core/spans.hpp"

namespace offsim {

// Keeps each name of a timeline once.
class NameIndex {
 public:
  recorded::NameId add(Timeline& timeline, std::string_view text);

 private:
  struct Hash {
    using is_transparent = void;
    std::size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
  };
  std::unordered_map<std::string, recorded::NameId, Hash, std::equal_to<>> ids_;
};

// Makes the records of a simulated or replayed run, as one process on one GPU.
class TimelineBuilder {
 public:
  recorded::NameId name(std::string_view text) { return names_.add(timeline, text); }
  TrackId add_track(TrackKind kind, std::string_view title);

  // Finds the kind of record from the span's track, kind and name. Work belongs to the latest call.
  SpanId add(Span span, bool pageable = false);
  // Opened spans nest on their track. One lasts no time until it is closed.
  void open(Span span);
  void close(TrackId track, Nanoseconds end);
  [[nodiscard]] SpanId innermost(TrackId track) const {
    return open_[track].empty() ? SpanId() : open_[track].back();
  }
  // Adds the call that issues work of this kind.
  SpanId add_call(TrackId host, SpanKind work, Nanoseconds start, Nanoseconds end);
  // Adds all that another builder made, with `prefix` before the names of its tracks and counters.
  void append(const Timeline& other, const std::string& prefix);

  void place(SpanId span, Nanoseconds start, Nanoseconds end);
  void set_reader(SpanId copy, SpanId kernel);

  Span operator[](SpanId span) const { return span_of(timeline, timeline.span_order[span]); }

  Timeline timeline;

 private:
  void add_host_record(Span& span);
  void add_work_record(Span& span, bool pageable);

  NameIndex names_;
  Table<TrackId, std::vector<SpanId>> open_;
};

}  // namespace offsim
