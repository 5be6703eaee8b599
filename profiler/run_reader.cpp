#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/json.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/json_stream.hpp"
#include "offsim/profiler/run_columns.hpp"
#include "offsim/profiler/run_file.hpp"

namespace offsim::recorded {
namespace layout {
namespace {

constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
constexpr std::size_t kMostCells = 64;  // later columns are not ours

struct Cell {
  JsonKind kind;
  std::string text;

  [[nodiscard]] std::string described() const {
    if (kind == JsonKind::Object) return "an object";
    if (kind == JsonKind::List) return "a list";
    return kind == JsonKind::Text ? quote(text) : text.substr(0, 40);
  }
  [[nodiscard]] std::optional<std::int64_t> within(std::int64_t least, std::int64_t most) const {
    const auto number = kind == JsonKind::Number ? whole_number(text) : std::nullopt;
    return number && *number >= least && *number <= most ? number : std::nullopt;
  }
};

struct RowPlace {
  std::string_view origin, table;
  std::size_t row = 0;

  [[nodiscard]] InputError error(std::string_view problem) const {
    return InputError(fmt::format("{}: {}[{}]{}", origin, table, row, problem));
  }
  [[nodiscard]] InputError error(std::size_t column, std::string_view found, std::string_view wanted) const {
    return error(fmt::format("[{}] is {}; expected {}", column, found, wanted));
  }
};

std::string whole_number_from(std::int64_t least, std::int64_t most) {
  return fmt::format("a whole number from {} to {}", least, most);
}

class CellReader {
 public:
  CellReader(const RowPlace& place, const std::vector<Cell>& cells) : place_(place), cells_(cells) {}

  template <class Column>
  void take(Column&& column) {
    if (position_ < cells_.size() || !rest_is_optional_) read(column);
  }

 private:
  void read(RestIsOptional) { rest_is_optional_ = true; }
  void read(std::int64_t& number, std::int64_t least = 0) { number = integer(least); }
  void read(Signed<std::int64_t> cell) { cell.value = integer(-kLargest); }
  void read(std::string& text) {
    const Cell& cell = next();
    if (cell.kind != JsonKind::Text) throw expected("text");
    text = cell.text;
  }
  template <class Tag>
  void read(Quantity<Tag>& quantity) {
    quantity = Quantity<Tag>(integer(0));
  }
  template <class Tag>
  void read(Id<Tag>& id, std::int64_t least = 0) {
    id = Id<Tag>(integer(least, std::numeric_limits<std::int32_t>::max()));
  }
  template <class Value>
  void read(OrNone<Value> cell) {
    read(cell.value, -1);
  }
  void read(Interval<Nanoseconds> interval) {
    read(interval.start);
    interval.end = interval.start + Nanoseconds(integer(0, kLargest - interval.start.count()));
  }
  template <class Enum>
  requires std::is_enum_v<Enum>
  void read(Enum& value) {
    const Words& words = words_for(value);
    const auto found = std::ranges::find(words, next().text);
    if (found == words.end()) throw expected("one of " + join(words, ", "));
    value = static_cast<Enum>(found - words.begin());
  }

  std::int64_t integer(std::int64_t least, std::int64_t most = kLargest) {
    if (const auto number = next().within(least, most)) return *number;
    throw expected(whole_number_from(least, most));
  }
  const Cell& next() {
    if (position_ == cells_.size())
      throw place_.error(fmt::format(" has too few columns ({})", cells_.size()));
    return cells_[position_++];
  }
  [[nodiscard]] InputError expected(std::string_view wanted) const {
    return place_.error(position_ - 1, cells_[position_ - 1].described(), wanted);
  }

  const RowPlace& place_;
  const std::vector<Cell>& cells_;
  std::size_t position_ = 0;
  bool rest_is_optional_ = false;
};

// Runs once every table is there, so that their order in the file does not matter.
struct ReferenceChecker {
  const Timeline& run;
  const RowPlace& place;
  std::size_t column = 0;

  void check(RestIsOptional) {}
  void check(Interval<const Nanoseconds>) { column += 2; }
  void check(const auto&) { ++column; }
  template <class Value>
  void check(const OrNone<Value>& cell) {
    check(cell.value);
  }
  template <class Tag>
  void check(const Id<Tag>& id) {
    if (const std::size_t rows = rows_for(id); id.valid() && static_cast<std::size_t>(id.index) >= rows)
      throw place.error(column, std::to_string(id.index),
                        fmt::format("a position in a table of {} rows", rows));
    ++column;
  }

  [[nodiscard]] std::size_t rows_for(NameId) const { return run.names.size(); }
  [[nodiscard]] std::size_t rows_for(ThreadId) const { return run.threads.size(); }
  [[nodiscard]] std::size_t rows_for(StreamId) const { return run.streams.size(); }
  [[nodiscard]] std::size_t rows_for(RangeId) const { return run.ranges.size(); }
  [[nodiscard]] std::size_t rows_for(CallId) const { return run.calls.size(); }
  [[nodiscard]] std::size_t rows_for(EventId) const { return run.events.size(); }
};

// Writes a value out again as it is read.
class JsonCopier {
 public:
  explicit JsonCopier(std::string& text) : text_(text) {}

  void key(std::string_view name) { add(dump_json(Json(name), -1) + ":"); }
  void value(JsonKind kind, std::string_view text) {
    if (kind != JsonKind::Object && kind != JsonKind::List)
      return add(kind == JsonKind::Text ? dump_json(Json(text), -1) : std::string(text));
    add(kind == JsonKind::Object ? "{" : "[");
    closers_ += kind == JsonKind::Object ? '}' : ']';
  }
  void close() {
    text_ += closers_.back();
    closers_.pop_back();
  }

 private:
  void add(std::string_view piece) {
    if (!text_.empty() && std::string_view("{[:").find(text_.back()) == std::string_view::npos) text_ += ',';
    text_ += piece;
  }

  std::string& text_;
  std::string closers_;
};

class RunListener : public JsonListener {
 public:
  explicit RunListener(const std::string& origin) : place_{origin} {}

  void key(int depth, std::string_view name) override {
    if (depth > 1 && copier_) copier_->key(name);
    if (depth != 1) return;
    copier_.reset();
    for (const auto& [key, member] : kOriginMembers) {
      if (key == name) copier_.emplace(run_.*member);
    }
    const auto [known, is_new] = keys_.emplace(name);
    if (!is_new) throw error(fmt::format("{} is given twice", quote(name)));
    place_.table = *known;
    place_.row = 0;
    const std::map<std::string_view, Words*> lists{{"command", &run_.command},
                                                   {"libraries", &run_.libraries},
                                                   {"problems", &run_.problems},
                                                   {"notes", &run_.notes},
                                                   {"names", &run_.names}};
    texts_ = lists.contains(name) ? lists.at(name) : nullptr;
    add_row_ = nullptr;
    tables(run_, [&](std::string_view table, auto& rows) {
      if (table != name) return;
      add_row_ = [this, &rows] {
        CellReader reader(place_, cells_);
        columns(rows.emplace_back(), [&](auto&&... cells) { (reader.take(cells), ...); });
      };
    });
  }

  void value(int depth, JsonKind kind, std::string_view text) override {
    if (copier_) return copier_->value(kind, text);
    if (depth == 3 && add_row_ && cells_.size() < kMostCells) cells_.push_back({kind, std::string(text)});
    if (depth == 1) read_member({kind, std::string(text)});
    if (depth != 2) return;
    if (add_row_ && kind != JsonKind::List) throw place_.error(" is not a list");
    if (texts_ == nullptr) return;
    if (kind != JsonKind::Text) throw place_.error(" is not text");
    texts_->emplace_back(text);
    ++place_.row;
  }

  void close(int depth) override {
    if (depth > 0 && copier_) return copier_->close();
    if (depth != 2 || !add_row_) return;
    add_row_();
    cells_.clear();
    ++place_.row;
  }

  Timeline finish() {
    if (!keys_.contains("format")) throw wrong_format("missing");
    for (const char* key : {"version", "source", "command", "libraries", "dropped_records", "untimed_records",
                            "problems", "names"})
      require(key);
    tables(std::as_const(run_), [&](std::string_view table, const auto& rows) {
      if (table != "gpus" && table != "levels") require(table);
      RowPlace place{place_.origin, table};
      for (const auto& row : rows) {
        ReferenceChecker checker{run_, place};
        columns(row, [&](const auto&... cells) { (checker.check(cells), ...); });
        ++place.row;
      }
    });
    return std::move(run_);
  }

 private:
  void read_member(const Cell& cell) {
    const std::string_view key = place_.table;
    const auto expected = [&](std::string_view wanted) {
      return error(fmt::format("{} is {}; expected {}", key, cell.described(), wanted));
    };
    const auto integer = [&](std::int64_t least, std::int64_t most) {
      if (const auto number = cell.within(least, most)) return *number;
      throw expected(whole_number_from(least, most));
    };
    if ((add_row_ || texts_ != nullptr) && cell.kind != JsonKind::List) throw expected("a list");
    if (key == "format" && cell.text != kFormat) throw wrong_format(cell.described());
    if (key == "version" && integer(1, kLargest) > kVersion)
      throw error(fmt::format("version {} is newer than this offsim reads ({}); upgrade offsim", cell.text,
                              kVersion));
    if (key == "source" && cell.kind != JsonKind::Text) throw expected("text");
    if (key == "source") run_.source = cell.text;
    if (key == "exit_status" && cell.kind != JsonKind::Null) run_.exit_status = integer(0, 255);
    if (key == "dropped_records") run_.dropped_records = integer(0, kLargest);
    if (key == "untimed_records") run_.untimed_records = integer(0, kLargest);
  }

  void require(std::string_view key) const {
    if (!keys_.contains(key)) throw error("the top level lacks " + quote(key));
  }
  [[nodiscard]] InputError wrong_format(std::string_view found) const {
    return error(fmt::format("format is {}, where {} is needed", found, quote(kFormat)));
  }
  [[nodiscard]] InputError error(std::string_view problem) const {
    return InputError(fmt::format("{}: {}", place_.origin, problem));
  }

  Timeline run_;
  RowPlace place_;
  std::set<std::string, std::less<>> keys_;
  Words* texts_ = nullptr;
  std::function<void()> add_row_;
  std::vector<Cell> cells_;
  std::optional<JsonCopier> copier_;
};

Timeline run_from(InputStream&& input) {
  RunListener listener(input.origin());
  read_json(input, listener);
  return listener.finish();
}

}  // namespace
}  // namespace layout

Timeline parse_run(std::string_view text, std::string_view origin) {
  return layout::run_from(InputStream(text, origin));
}

Timeline read_run(const std::filesystem::path& path) { return layout::run_from(InputStream(path)); }

}  // namespace offsim::recorded
