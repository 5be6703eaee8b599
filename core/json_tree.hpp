#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_set>
#include <variant>
#include <vector>

namespace offsim {

// A value, followed in memory by all that it contains.
struct JsonNode {
  struct List {};
  struct Object {};

  std::variant<std::monostate, bool, std::int64_t, double, const std::string*, List, Object> value;
  const std::string* key = nullptr;  // in an object
  std::size_t extent = 1;            // in nodes, itself included

  template <class Kind>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<Kind>(value);
  }
  [[nodiscard]] const JsonNode* first_child() const { return this + 1; }
  [[nodiscard]] const JsonNode* next() const { return this + extent; }
};

// A parsed document in a quarter of the memory that the library's own tree takes, so that a
// workload at the limit of modules and tensors can be read, or refused, in under 2 GB.
class JsonTree {
 public:
  // Takes comments and trailing commas, as files edited by hand have them.
  JsonTree(std::string text, std::string_view origin);
  explicit JsonTree(const nlohmann::ordered_json& json);

  [[nodiscard]] const JsonNode& root() const { return nodes_.front(); }

 private:
  std::vector<JsonNode> nodes_;
  std::unordered_set<std::string> strings_;
};

}  // namespace offsim
