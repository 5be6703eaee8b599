#include "offsim/core/json_tree.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "offsim/core/error.hpp"

namespace offsim {
namespace {

constexpr int kMaxJsonNesting = 200;
constexpr std::size_t kMaxJsonValues = 30'000'000;  // their keys and texts fit in JsonNode::key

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

// Python's json module writes these, though JSON has no such values.
void refuse_non_finite(std::string_view text, std::size_t at, std::string_view origin) {
  for (const std::string_view word : {"NaN", "Infinity"}) {
    if (!text.substr(at).starts_with(word)) continue;
    throw InputError(fmt::format("{}: not valid JSON: line {} has {}; write a finite number", origin,
                                 1 + std::ranges::count(text.substr(0, at), '\n'), word));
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
    if (letter == '`' && depth == 0)
      throw InputError(
          fmt::format("{}: not valid JSON: it stands in a Markdown fence; delete the lines of ```", origin));
    if (letter == 'T' || letter == 'F' || letter == 'N') respell_python_word(text, at);
    if (letter == 'N' || letter == 'I') refuse_non_finite(text, at, origin);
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

}  // namespace

// The library's SAX interface.
class JsonTree::Builder {
 public:
  Builder(JsonTree& tree, std::string_view origin) : tree_(tree), origin_(origin) {}

  bool null() { return add(JsonNode::kNull, 0); }
  bool boolean(bool value) { return add(JsonNode::kBoolean, value ? 1 : 0); }
  bool number_integer(std::int64_t value) {
    if (std::in_range<std::uint32_t>(value)) return add(JsonNode::kCount, value);
    tree_.integers_.push_back(value);
    return add(JsonNode::kInteger, tree_.integers_.size() - 1);
  }
  bool number_unsigned(std::uint64_t value) {
    return std::in_range<std::int64_t>(value) ? number_integer(static_cast<std::int64_t>(value))
                                              : number_float(static_cast<double>(value), {});
  }
  bool number_float(double value, const std::string&) {
    tree_.reals_.push_back(value);
    return add(JsonNode::kReal, tree_.reals_.size() - 1);
  }
  bool string(const std::string& text) { return add(JsonNode::kText, position_of(text)); }
  bool binary(const nlohmann::json::binary_t&) { return null(); }
  bool key(const std::string& name) {
    key_ = position_of(name);
    return true;
  }
  bool start_object(std::size_t) { return begin(JsonNode::kObject); }
  bool start_array(std::size_t) { return begin(JsonNode::kList); }
  bool end_object() { return end(); }
  bool end_array() { return end(); }

  bool parse_error(std::size_t, const std::string&, const nlohmann::json::exception& failure) const {
    const std::string_view message = failure.what();  // "[json.exception.x] cause; last read: ..."
    const auto start = message.find("] ") + 2;
    const auto length = std::min<std::size_t>(message.find("; last read") - start, 200);
    throw InputError(fmt::format("{}: not valid JSON: {}", origin_, message.substr(start, length)));
  }

  void add_value(const nlohmann::ordered_json& json) {
    if (json.is_structured()) {
      begin(json.is_object() ? JsonNode::kObject : JsonNode::kList);
      for (auto member = json.begin(); member != json.end(); ++member) {
        if (json.is_object()) key(member.key());
        add_value(*member);
      }
      end();
    } else if (json.is_string()) {
      string(json.get_ref<const std::string&>());
    } else if (json.is_boolean()) {
      boolean(json.get<bool>());
    } else if (json.is_number_integer()) {
      number_integer(json.get<std::int64_t>());
    } else if (json.is_number() && std::isfinite(json.get<double>())) {
      number_float(json.get<double>(), {});
    } else {
      null();
    }
  }

 private:
  std::uint32_t position_of(const std::string& text) {
    const auto [entry, is_new] = tree_.positions_.try_emplace(text, tree_.texts_.size());
    if (is_new) tree_.texts_.push_back(&entry->first);
    return entry->second;
  }
  bool add(JsonNode::Kind kind, std::size_t content) {
    tree_.nodes_.push_back({kind, key_, static_cast<std::uint32_t>(content)});
    return true;
  }
  bool begin(JsonNode::Kind kind) {
    open_.push_back(tree_.nodes_.size());
    return add(kind, 1);
  }
  bool end() {
    tree_.nodes_[open_.back()].content = tree_.nodes_.size() - open_.back();
    open_.pop_back();
    return true;
  }

  JsonTree& tree_;
  std::string_view origin_;
  std::vector<std::size_t> open_;
  std::uint32_t key_ = 0;
};

JsonTree::JsonTree(const nlohmann::ordered_json& json) { Builder(*this, "").add_value(json); }

JsonTree::JsonTree(std::string text, std::string_view origin) {
  nodes_.reserve(prepare_json(text, origin));
  Builder builder(*this, origin);
  nlohmann::json::sax_parse(text, &builder, nlohmann::json::input_format_t::json, /*strict=*/true,
                            /*ignore_comments=*/true);
}

}  // namespace offsim
