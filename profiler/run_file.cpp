#include "offsim/profiler/run_file.hpp"

#include <fmt/format.h>

#include <functional>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "offsim/core/file_streams.hpp"
#include "offsim/core/json.hpp"
#include "offsim/profiler/run_columns.hpp"

namespace offsim::recorded {
namespace layout {
namespace {

constexpr std::size_t kFlushBytes = 1 << 16;

// Appends cells, each followed by a comma. A run has millions, too many to build as JSON values.
struct CellWriter {
  std::string& text;

  void add(std::int64_t number) { text.append(fmt::format_int(number).c_str()).push_back(','); }
  template <class Tag>
  void add(Quantity<Tag> quantity) {
    add(quantity.count());
  }
  template <class Tag>
  void add(Id<Tag> id) {
    add(id.index);
  }
  template <class Value>
  void add(OrNone<Value> cell) {
    add(cell.value);
  }
  void add(Signed<const std::int64_t> cell) { add(cell.value); }
  void add(RestIsOptional) {}
  void add(const std::string& words) { text.append(dump_json(Json(words), -1)).push_back(','); }
  void add(Interval<const Nanoseconds> interval) {
    add(interval.start);
    add(interval.end - interval.start);
  }
  template <class Enum>
  requires std::is_enum_v<Enum>
  void add(Enum value) {
    text.append("\"").append(words_for(value)[static_cast<std::size_t>(value)]).append("\",");
  }
};

void emit_run(const Timeline& run, const std::function<void(std::string_view)>& emit) {
  if (run.is_traced()) throw std::logic_error("a run file needs recorded::completed(timeline)");
  const Json head{{"format", kFormat},
                  {"version", kVersion},
                  {"source", run.source},
                  {"command", run.command},
                  {"libraries", run.libraries},
                  {"exit_status", run.exit_status ? Json(*run.exit_status) : Json()},
                  {"dropped_records", run.dropped_records},
                  {"untimed_records", run.untimed_records},
                  {"problems", run.problems},
                  {"notes", run.notes},
                  {"names", static_cast<const Words&>(run.names)}};
  std::string text = dump_json(head, -1);
  text.pop_back();  // the tables go before the closing brace
  for (const auto& [key, member] : kOriginMembers) {
    if (!(run.*member).empty()) text += fmt::format(",\n\"{}\":{}", key, run.*member);
  }
  CellWriter writer{text};
  tables(run, [&](std::string_view key, const auto& rows) {
    text += fmt::format(",\n\"{}\":[", key);
    for (const auto& row : rows) {
      text += &row == rows.data() ? "\n[" : ",\n[";
      columns(row, [&](const auto&... cells) { (writer.add(cells), ...); });
      text.back() = ']';
      if (text.size() < kFlushBytes) continue;
      emit(text);
      text.clear();
    }
    text += ']';
  });
  emit(text + "}\n");
}

}  // namespace
}  // namespace layout

std::string format_run(const Timeline& run) {
  std::string text;
  layout::emit_run(run, [&](std::string_view piece) { text += piece; });
  return text;
}

void write_run(const std::filesystem::path& path, const Timeline& run) {
  OutputStream output(path);
  layout::emit_run(run, [&](std::string_view piece) { output.write(piece); });
  output.commit();
}

}  // namespace offsim::recorded
