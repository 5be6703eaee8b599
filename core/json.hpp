#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/core/error.hpp"

namespace offsim {

// For writing: keeps keys in the order given.
using Json = nlohmann::ordered_json;

// Never fails on a name that is not valid UTF-8. A negative indent gives one line.
std::string dump_json(const Json& json, int indent = 2);

class JsonFile;
class JsonTree;
struct JsonNode;

// A value in a JsonFile, which must outlive it. Each accessor checks type and range, and its
// error names the file and the place: `model.json: stages[0].component is 7; ...`.
// Letter case does not matter in keys and choices, and a number or a switch may stand in quotes.
class JsonValue {
 public:
  JsonValue(const JsonFile& file, const JsonNode& value) : file_(&file), value_(&value) {}

  JsonValue operator[](std::string_view key) const;
  [[nodiscard]] std::optional<JsonValue> find(std::string_view key) const;  // null counts as absent
  [[nodiscard]] std::vector<std::string> keys() const;
  void allow_keys(const std::vector<std::string>& valid) const;
  // For formats that may carry keys of the user's own: gives those, and refuses one that resembles an
  // absent valid key.
  [[nodiscard]] std::vector<std::string> extra_keys(std::initializer_list<std::string_view> valid) const;
  [[nodiscard]] std::vector<JsonValue> items() const;
  [[nodiscard]] std::vector<JsonValue> items(std::size_t count) const;

  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_number() const;
  [[nodiscard]] bool is_boolean() const;
  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::size_t choice(const std::vector<std::string>& names) const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] double number() const;  // not negative
  [[nodiscard]] std::int64_t integer(std::int64_t least = 0,
                                     std::int64_t most = std::numeric_limits<std::int64_t>::max()) const;

  [[nodiscard]] Json to_json() const;

  [[nodiscard]] std::string place() const;
  [[nodiscard]] InputError error(std::string_view problem) const;

 private:
  [[nodiscard]] InputError expected(std::string_view wanted) const;

  const JsonFile* file_;
  const JsonNode* value_;
};

class JsonFile {
 public:
  // Refuses bad syntax and deep nesting. `origin` names the text in errors.
  JsonFile(std::string_view bytes, std::string_view origin);
  static JsonFile of_value(const Json& json, std::string_view origin);
  ~JsonFile();

  [[nodiscard]] JsonValue root() const;
  // Refuses another format, or a version above `newest`.
  void expect_format(std::string_view format, int newest) const;

 private:
  friend class JsonValue;
  JsonFile(std::unique_ptr<JsonTree> tree, std::string_view origin);

  std::string origin_;
  std::unique_ptr<JsonTree> tree_;
};

}  // namespace offsim
