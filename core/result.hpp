#pragma once

#include <cstddef>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "offsim/core/json.hpp"
#include "offsim/core/units.hpp"

namespace offsim {

inline constexpr std::string_view kResultFormat = "offsim-result";
inline constexpr int kResultVersion = 1;

// A table whose rows are made as they are read, since a million of them would take gigabytes as JSON.
struct LongTable {
  using VisitRow = std::function<void(const Json& row, std::size_t repeats)>;

  std::string name;
  std::function<void(const VisitRow&)> for_each_row;
};

// What a job found. The text, the JSON, the reports and Python's results are all made from this, and from
// nothing else. docs/commands.md lists the fields.
struct Result {
  // A list of objects is a table. A name ends in its unit: _s, _ns, _bytes, _bytes_per_s, _flops or _share.
  Json fields;
  std::optional<LongTable> long_table;  // one more field
  std::string file;  // of a run, for the text alone: equal runs have equal fields, wherever they lie
};

// `format`, `version` and `command`, which every result starts with.
Json result_json(std::string_view command);

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}
inline Json or_null(const std::optional<Bytes>& size) { return size ? Json(size->count()) : Json(); }
inline Json or_null(const std::optional<Nanoseconds>& time) {
  return time ? Json(to_seconds(*time)) : Json();
}

// The fields, and among them the long table unless it has more than `most` rows.
Json all_fields(const Result& result, std::size_t most);

// What --json prints, in pieces or whole.
void write_json_text(const Result& result, int indent, const std::function<void(std::string_view)>& write);
std::string json_text(const Result& result, int indent = 2);

}  // namespace offsim
