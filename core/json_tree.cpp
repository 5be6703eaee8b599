#include "offsim/core/json_tree.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "offsim/core/error.hpp"

namespace offsim {
namespace {

constexpr int kMaxJsonNesting = 200;
constexpr std::size_t kMaxJsonValues = 30'000'000;  // about 1 GB of nodes

// The position of the last character of the string or comment that starts at `at`; else `at`.
std::size_t end_of_literal(std::string_view text, std::size_t at) {
  if (text[at] == '"') {
    for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\';
  } else if (text.substr(at, 2) == "//") {
    at = text.find_first_of("\r\n", at);
  } else if (text.substr(at, 2) == "/*") {
    at = std::min(text.find("*/", at + 2), text.size()) + 1;
  }
  return std::min(at, text.size() - 1);
}

void respell_python_word(std::string& text, std::size_t at) {
  constexpr std::pair<std::string_view, std::string_view> kWords[] = {
      {"True", "true"}, {"False", "false"}, {"None", "null"}};
  for (const auto& [python, json] : kWords) {
    if (text.compare(at, python.size(), python) == 0) json.copy(&text[at], json.size());
  }
}

// Checks the limits before any memory is spent, and mends trailing commas and Python's words in place.
// Gives a bound on the values.
std::size_t prepare_json(std::string& text, std::string_view origin) {
  int depth = 0;
  std::size_t values = 1;
  char* last_token = nullptr;
  for (std::size_t at = 0; at < text.size(); ++at) {
    char& letter = text[at];
    if (letter == ' ' || letter == '\n' || letter == '\r' || letter == '\t') continue;
    if (letter == '"' || letter == '/') at = end_of_literal(text, at);
    if (letter == '/') continue;
    if (letter == 'T' || letter == 'F' || letter == 'N') respell_python_word(text, at);
    if (letter == ']' || letter == '}') {
      --depth;
      if (last_token && *last_token == ',') *last_token = ' ';
    } else if (letter == '[' || letter == '{' || letter == ',') {
      if (letter != ',' && ++depth > kMaxJsonNesting) {
        throw InputError(
            fmt::format("{}: JSON nesting is deeper than the limit of {}", origin, kMaxJsonNesting));
      }
      if (++values > kMaxJsonValues)
        throw InputError(fmt::format("{}: passes the limit of {} JSON values", origin, kMaxJsonValues));
    }
    last_token = &letter;
  }
  if (!last_token) throw InputError(fmt::format("{}: is empty, where JSON is needed", origin));
  return values;
}

// The library's SAX interface.
struct TreeBuilder {
  std::vector<JsonNode>& nodes;
  std::unordered_set<std::string>& strings;
  std::string_view origin;
  std::vector<std::size_t> open;
  const std::string* pending_key = nullptr;

  bool add(decltype(JsonNode::value) value) {
    nodes.push_back({value, std::exchange(pending_key, nullptr)});
    return true;
  }
  bool begin(decltype(JsonNode::value) container) {
    open.push_back(nodes.size());
    return add(container);
  }
  bool end() {
    nodes[open.back()].extent = nodes.size() - open.back();
    open.pop_back();
    return true;
  }

  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) {
    constexpr std::uint64_t kLargest = std::numeric_limits<std::int64_t>::max();
    return value > kLargest ? add(static_cast<double>(value)) : add(static_cast<std::int64_t>(value));
  }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(const std::string& text) { return add(&*strings.insert(text).first); }
  bool binary(const nlohmann::json::binary_t&) { return null(); }
  bool key(const std::string& name) {
    pending_key = &*strings.insert(name).first;
    return true;
  }
  bool start_object(std::size_t) { return begin(JsonNode::Object()); }
  bool start_array(std::size_t) { return begin(JsonNode::List()); }
  bool end_object() { return end(); }
  bool end_array() { return end(); }

  bool parse_error(std::size_t, const std::string&, const nlohmann::json::exception& failure) const {
    const std::string_view message = failure.what();  // "[json.exception.x] cause; last read: ..."
    const auto start = message.find("] ") + 2;
    const auto length = std::min<std::size_t>(message.find("; last read") - start, 200);
    throw InputError(fmt::format("{}: not valid JSON: {}", origin, message.substr(start, length)));
  }
};

void add_value(const nlohmann::ordered_json& json, TreeBuilder& builder) {
  if (json.is_structured()) {
    json.is_object() ? builder.start_object(0) : builder.start_array(0);
    for (auto member = json.begin(); member != json.end(); ++member) {
      if (json.is_object()) builder.key(member.key());
      add_value(*member, builder);
    }
    builder.end();
  } else if (json.is_string()) {
    builder.string(json.get_ref<const std::string&>());
  } else if (json.is_boolean()) {
    builder.boolean(json.get<bool>());
  } else if (json.is_number_integer()) {
    builder.number_integer(json.get<std::int64_t>());
  } else if (json.is_number() && std::isfinite(json.get<double>())) {
    builder.add(json.get<double>());
  } else {
    builder.null();
  }
}

}  // namespace

JsonTree::JsonTree(const nlohmann::ordered_json& json) {
  TreeBuilder builder{nodes_, strings_, ""};
  add_value(json, builder);
}

JsonTree::JsonTree(std::string text, std::string_view origin) {
  nodes_.reserve(prepare_json(text, origin));
  TreeBuilder builder{nodes_, strings_, origin};
  nlohmann::json::sax_parse(text, &builder, nlohmann::json::input_format_t::json, /*strict=*/true,
                            /*ignore_comments=*/true);
}

}  // namespace offsim
