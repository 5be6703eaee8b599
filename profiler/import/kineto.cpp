#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/profiler/import/importers.hpp"
#include "offsim/profiler/import/kineto_event.hpp"
#include "offsim/profiler/json_stream.hpp"

namespace offsim::recorded {
namespace {

constexpr std::array<std::pair<std::string_view, std::string KinetoEvent::*>, 7> kEventFields{
    {{"ph", &KinetoEvent::phase},
     {"cat", &KinetoEvent::category},
     {"name", &KinetoEvent::name},
     {"pid", &KinetoEvent::pid},
     {"tid", &KinetoEvent::tid},
     {"ts", &KinetoEvent::ts},
     {"dur", &KinetoEvent::dur}}};

constexpr std::array<std::pair<std::string_view, std::string KinetoEvent::*>, 3> kTextArguments{
    {{"name", &KinetoEvent::track_name}, {"label", &KinetoEvent::label}, {"domain", &KinetoEvent::domain}}};

// In the order of KinetoEvent::Argument.
constexpr std::array<std::string_view, KinetoEvent::kArgumentCount> kNumberArguments{
    "device",
    "stream",
    "correlation",
    "bytes",
    "registers per thread",
    "wait_on_stream",
    "wait_on_cuda_event_record_corr_id",
    "Device Type",
    "Device Id",
    "Total Allocated",
    "Total Reserved",
    "process",
    "thread",
    "free ranges",
    "feeds correlation"};

// Fills a KinetoEvent from the JSON inside one event. Its own keys are at level 1.
class EventFiller {
 public:
  void begin() {
    event.clear();
    key(1, {});
  }

  void key(int level, std::string_view name) {
    text_ = nullptr;
    number_ = nullptr;
    triple_ = nullptr;
    if (level == 1) {
      in_arguments_ = name == "args";
      choose_text(kEventFields, name);
    } else if (level == 2 && in_arguments_) {
      choose_text(kTextArguments, name);
      const auto* const found = std::ranges::find(kNumberArguments, name);
      if (found != kNumberArguments.end()) number_ = &event.arguments[found - kNumberArguments.begin()];
      if (name == "grid" || name == "block") triple_ = name == "grid" ? &event.grid : &event.block;
      triple_filled_ = 0;
    }
  }

  void value(JsonKind kind, std::string_view text) {
    if (kind != JsonKind::Text && kind != JsonKind::Number) return;
    if (text_ != nullptr) *text_ = text;
    if (number_ != nullptr) *number_ = whole_number(text);
    if (triple_ != nullptr && triple_filled_ < triple_->size())
      (*triple_)[triple_filled_++] = std::max<std::int64_t>(whole_number(text).value_or(0), 0);
  }

  KinetoEvent event;

 private:
  void choose_text(const auto& fields, std::string_view name) {
    for (const auto& [known, member] : fields) {
      if (known == name) text_ = &(event.*member);
    }
  }

  bool in_arguments_ = false;
  std::string* text_ = nullptr;
  std::optional<std::int64_t>* number_ = nullptr;
  std::array<std::int64_t, 3>* triple_ = nullptr;
  std::size_t triple_filled_ = 0;
};

class KinetoListener : public JsonListener {
 public:
  void key(int depth, std::string_view name) override {
    if (is_in_events(depth)) return filler_.key(depth - event_depth_, name);
    if (depth == 1) {
      section_ = name;
    } else {
      field_ = name;
    }
  }

  void value(int depth, JsonKind kind, std::string_view text) override {
    if (is_in_events(depth)) return depth == event_depth_ ? filler_.begin() : filler_.value(kind, text);
    // A trace may also be a bare list of events.
    if (kind == JsonKind::List && (depth == 0 || (depth == 1 && section_ == "traceEvents"))) {
      event_depth_ = depth + 1;
      has_events_ = true;
    } else if (section_ == "deviceProperties") {
      read_gpu(depth, kind, text);
    } else if (section_ == "otherData" && depth == 2) {
      if (field_ == "format") is_own_export_ = text == "offsim-trace";
      if (field_ == "source" && is_own_export_) builder_.run().source = text;
    }
  }

  void close(int depth) override {
    if (!is_in_events(depth)) {
      event_depth_ = 0;
    } else if (depth == event_depth_) {
      translator_.add(filler_.event);
    }
  }

  Timeline finish(const std::string& origin) {
    if (!has_events_ || !translator_.finish()) {
      throw InputError(fmt::format("{}: foreign: not a PyTorch profiler trace, since {}", origin,
                                   has_events_ ? "it has no event of a category such as kernel or cpu_op"
                                               : "this JSON has no list traceEvents"));
    }
    return builder_.finish(origin, "a PyTorch profiler trace");
  }

 private:
  [[nodiscard]] bool is_in_events(int depth) const { return event_depth_ > 0 && depth >= event_depth_; }

  void read_gpu(int depth, JsonKind kind, std::string_view text) {
    std::vector<Gpu>& gpus = builder_.run().gpus;
    if (depth == 2 && kind == JsonKind::Object) gpus.push_back({static_cast<std::int64_t>(gpus.size())});
    if (depth != 3 || gpus.empty()) return;
    if (field_ == "name" && kind == JsonKind::Text) gpus.back().name = text;
    if (field_ == "id") gpus.back().device = whole_number(text).value_or(kUnknownDevice);
    if (field_ == "totalGlobalMem")
      gpus.back().memory = Bytes(std::max<std::int64_t>(whole_number(text).value_or(0), 0));
  }

  RunBuilder builder_;
  KinetoTranslator translator_{builder_};
  EventFiller filler_;
  std::string section_, field_;
  int event_depth_ = 0;  // 0 outside the list of events
  bool has_events_ = false, is_own_export_ = false;
};

}  // namespace

Timeline import_kineto(InputStream& input) {
  KinetoListener listener;
  read_json(input, listener);
  return listener.finish(input.origin());
}

}  // namespace offsim::recorded
