#include "offsim/profiler/json_stream.hpp"

#include <fmt/format.h>

// RapidJSON 1.1 adds to a null pointer before it first allocates, which would stop every fuzzing run.
#ifdef __clang__
#pragma clang attribute push(__attribute__((no_sanitize("pointer-overflow"))), apply_to = function)
#endif
#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>
#ifdef __clang__
#pragma clang attribute pop
#endif

#include <algorithm>
#include <charconv>
#include <string>

#include "offsim/core/encoding.hpp"
#include "offsim/core/error.hpp"
#include "offsim/profiler/trace_mending.hpp"

namespace offsim::recorded {
namespace {

constexpr int kMaxJsonNesting = 200;
constexpr std::size_t kMaxTokenBytes = 64 << 20;  // the parser holds a whole token in memory

// RapidJSON's input stream, which mends each piece before the parser sees it.
class MendedText {
 public:
  using Ch = char;

  explicit MendedText(InputStream& input) : input_(input) { refill(); }

  [[nodiscard]] char Peek() const { return *at_; }
  char Take() {
    const char letter = *at_;
    if (++at_ >= end_) [[unlikely]]
      refill();
    return letter;
  }
  [[nodiscard]] std::size_t Tell() const { return passed_ + static_cast<std::size_t>(at_ - buffer_.data()); }
  // Only parsing in place would call these.
  static char* PutBegin() { return nullptr; }
  static void Put(char) {}
  static std::size_t PutEnd(char*) { return 0; }

  void saw_token() { bytes_without_token_ = 0; }
  [[nodiscard]] bool is_exhausted() const { return at_ == end_; }

 private:
  static constexpr std::size_t kHeldBack =
      kLongestMended;  // so that nothing to mend is split between two pieces

  [[gnu::noinline]] void refill() {
    const std::size_t used = end_ == nullptr ? 0 : static_cast<std::size_t>(end_ - buffer_.data());
    passed_ += used;
    buffer_.erase(0, used);
    std::string_view piece;
    do {
      buffer_ += piece = input_.next();
    } while (!piece.empty() && buffer_.size() <= kHeldBack);
    bytes_without_token_ += piece.size();
    if (bytes_without_token_ > kMaxTokenBytes) {
      throw InputError(fmt::format("{}: a JSON text or gap at byte {} is longer than the limit of 64 MiB",
                                   input_.origin(), passed_));
    }
    mend_trace_text(buffer_);
    at_ = buffer_.data();
    end_ = at_ + buffer_.size() - (piece.empty() ? 0 : kHeldBack);
  }

  TextStream input_;
  std::string buffer_;
  const char* at_ = nullptr;
  const char* end_ = nullptr;
  std::size_t passed_ = 0;
  std::size_t bytes_without_token_ = 0;
};

struct ListenerAdapter : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, ListenerAdapter> {
  ListenerAdapter(MendedText& from, JsonListener& to, const std::string& name)
      : text(from), listener(to), origin(name) {}

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): RapidJSON calls these by name
  bool Null() { return pass(JsonKind::Null, "null"); }
  bool Bool(bool value) { return pass(JsonKind::Boolean, value ? "true" : "false"); }
  bool RawNumber(const char* digits, unsigned size, bool) { return pass(JsonKind::Number, {digits, size}); }
  bool String(const char* letters, unsigned size, bool) { return pass(JsonKind::Text, {letters, size}); }
  bool StartObject() { return open(JsonKind::Object); }
  bool StartArray() { return open(JsonKind::List); }
  bool EndObject(unsigned) { return close(); }
  bool EndArray(unsigned) { return close(); }
  bool Key(const char* letters, unsigned size, bool) {
    listener.key(depth, {letters, size});
    return !listener.has_enough;
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

  bool pass(JsonKind kind, std::string_view value) {
    text.saw_token();
    listener.value(depth, kind, value);
    return !listener.has_enough;
  }
  bool open(JsonKind kind) {
    if (depth == kMaxJsonNesting)
      throw InputError(
          fmt::format("{}: JSON nesting is deeper than the limit of {}", origin, kMaxJsonNesting));
    const bool goes_on = pass(kind, {});
    ++depth;
    return goes_on;
  }
  bool close() {
    listener.close(--depth);
    return !listener.has_enough;
  }

  MendedText& text;
  JsonListener& listener;
  const std::string& origin;
  int depth = 0;
};

// The decimal number times 10^shift, rounded half to even.
std::optional<std::int64_t> scaled_decimal(std::string_view text, std::int64_t shift, bool must_be_whole) {
  const bool negative = text.starts_with('-');
  text.remove_prefix(negative ? 1 : 0);
  const auto is_exponent = [](char letter) { return letter == 'e' || letter == 'E'; };
  if (const auto mark = std::ranges::find_if(text, is_exponent); mark != text.end()) {
    std::string_view power(mark + 1, text.end());
    power.remove_prefix(power.starts_with('+') ? 1 : 0);
    std::int16_t exponent = 0;
    const auto read = std::from_chars(power.data(), power.data() + power.size(), exponent);
    if (read.ec != std::errc() || read.ptr != power.data() + power.size()) return std::nullopt;
    shift += exponent;
    text = {text.begin(), mark};
  }
  const std::size_t point = text.find('.');
  if (text.empty() || point == 0) return std::nullopt;
  std::int64_t whole_digits = static_cast<std::int64_t>(std::min(point, text.size())) + shift;
  std::int64_t value = 0;
  int first_dropped = 0;
  bool dropped_more = false;
  const auto append = [&](int digit) {
    return !__builtin_mul_overflow(value, 10, &value) && !__builtin_add_overflow(value, digit, &value);
  };
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (at == point) continue;
    const int digit = text[at] - '0';
    if (digit < 0 || digit > 9 || (whole_digits > 0 && !append(digit))) return std::nullopt;
    if (whole_digits == 0) first_dropped = digit;
    dropped_more |= whole_digits < 0 && digit != 0;
    --whole_digits;
  }
  for (; whole_digits > 0 && value != 0; --whole_digits) {
    if (!append(0)) return std::nullopt;
  }
  if (must_be_whole && (first_dropped != 0 || dropped_more)) return std::nullopt;
  const bool rounds_up = first_dropped > 5 || (first_dropped == 5 && (dropped_more || value % 2 == 1));
  if (rounds_up && __builtin_add_overflow(value, 1, &value)) return std::nullopt;
  return negative ? -value : value;
}

}  // namespace

void read_json(InputStream& input, JsonListener& listener) {
  MendedText text(input);
  ListenerAdapter adapter(text, listener, input.origin());
  const rapidjson::ParseResult result =
      rapidjson::Reader()
          .Parse<rapidjson::kParseNumbersAsStringsFlag | rapidjson::kParseNanAndInfFlag |
                 rapidjson::kParseTrailingCommasFlag>(text, adapter);
  if (!result.IsError() || listener.has_enough) return;
  if (text.is_exhausted()) {
    throw InputError(
        fmt::format("{}: truncated: not valid JSON, since it stops after {} bytes; copy or record it again",
                    input.origin(), text.Tell()));
  }
  throw InputError(fmt::format("{}: not valid JSON at byte {}: {}", input.origin(), result.Offset(),
                               rapidjson::GetParseError_En(result.Code())));
}

std::optional<std::int64_t> whole_number(std::string_view text) { return scaled_decimal(text, 0, true); }

std::optional<Nanoseconds> from_microseconds(std::string_view text) {
  const auto count = scaled_decimal(text, 3, false);
  return count ? std::optional(Nanoseconds(*count)) : std::nullopt;
}

}  // namespace offsim::recorded
