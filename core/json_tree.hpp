#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace offsim {

// A value, followed in memory by all that it contains.
struct JsonNode {
  // A Count is a whole number that fits in `content`.
  enum Kind : std::uint8_t { kNull, kBoolean, kCount, kInteger, kReal, kText, kList, kObject };

  Kind kind : 3;
  std::uint32_t key : 29;  // in an object: its position among the tree's texts
  // A boolean or a count itself. Of a list or an object, its nodes with itself. Else a position in the tree.
  std::uint32_t content;

  [[nodiscard]] const JsonNode* first_child() const { return this + 1; }
  [[nodiscard]] const JsonNode* next() const { return this + (kind >= kList ? content : 1); }
};

// A parsed document in eight bytes a value, with each text stored once. The library's own tree takes
// over ten times the size of a recording.
class JsonTree {
 public:
  // Takes comments and trailing commas, as files edited by hand have them.
  JsonTree(std::string text, std::string_view origin);
  explicit JsonTree(const nlohmann::ordered_json& json);

  [[nodiscard]] const JsonNode& root() const { return nodes_.front(); }
  [[nodiscard]] const std::string& key(const JsonNode& member) const { return *texts_[member.key]; }
  [[nodiscard]] const std::string& text(const JsonNode& node) const { return *texts_[node.content]; }
  [[nodiscard]] double real(const JsonNode& node) const { return reals_[node.content]; }
  [[nodiscard]] std::int64_t integer(const JsonNode& node) const {
    return node.kind == JsonNode::kCount ? node.content : integers_[node.content];
  }

 private:
  class Builder;

  std::vector<JsonNode> nodes_;
  std::vector<std::int64_t> integers_;
  std::vector<double> reals_;
  std::unordered_map<std::string, std::uint32_t> positions_;
  std::vector<const std::string*> texts_;  // the keys of `positions_`
};

}  // namespace offsim
