#include "offsim/core/result.hpp"

#include <utility>

namespace offsim {

Json result_json(std::string_view command) {
  return {{"format", kResultFormat}, {"version", kResultVersion}, {"command", command}};
}

Json all_fields(const Result& result, std::size_t most) {
  Json fields = result.fields;
  if (!result.long_table) return fields;
  Json rows = Json::array();
  std::size_t count = 0;
  result.long_table->for_each_row([&](const Json& row, std::size_t repeats) {
    count += repeats;
    if (count <= most) rows.insert(rows.end(), repeats, row);
  });
  if (count <= most) fields[result.long_table->name] = std::move(rows);
  return fields;
}

void write_json_text(const Result& result, int indent, const std::function<void(std::string_view)>& write) {
  std::string head = dump_json(result.fields, indent);
  if (!result.long_table) return write(head += "\n");
  head.resize(head.find_last_not_of('\n', head.size() - 2) + 1);
  write(head += ",\n  " + dump_json(result.long_table->name) + ": [");
  std::size_t skipped = 1;  // the first row has no comma before it
  result.long_table->for_each_row([&](const Json& row, std::size_t repeats) {
    const std::string line = ",\n    " + dump_json(row, -1);
    for (std::size_t count = 0; count < repeats; ++count)
      write(std::string_view(line).substr(std::exchange(skipped, 0)));
  });
  write("\n  ]\n}\n");
}

std::string json_text(const Result& result, int indent) {
  std::string text;
  write_json_text(result, indent, [&](std::string_view piece) { text += piece; });
  return text;
}

}  // namespace offsim
