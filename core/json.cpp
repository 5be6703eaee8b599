#include "offsim/core/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "offsim/core/encoding.hpp"
#include "offsim/core/json_tree.hpp"
#include "offsim/core/text.hpp"

namespace offsim {
namespace {

bool same_but_for_case(std::string_view one, std::string_view other) {
  const auto lower = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; };
  return std::ranges::equal(one, other, {}, lower, lower);
}

// "RTX 4090" and "rtx-4090" are one choice.
std::string letters_of(std::string_view name) {
  std::string letters = lowercase(trim(name));
  std::erase_if(letters, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  return letters;
}

// "duration_ns", "time_ms" and "launch_count" all have a word of "time_ns" or "launches", or its stem.
bool share_a_word(std::string_view key, std::string_view valid) {
  constexpr std::size_t kStem = 5;
  return std::ranges::any_of(split(valid, '_'), [&](const std::string& word) {
    return word.size() > 3 ? lowercase(key).find(word.substr(0, kStem)) != std::string::npos
                           : word == "ns" && lowercase(key).ends_with("_ns");
  });
}

// Searching on error spares every successful read from carrying its path.
std::string path_to(const JsonTree& tree, const JsonNode* wanted) {
  std::string path;
  for (const JsonNode* node = &tree.root(); node != wanted;) {
    const bool is_member = node->kind == JsonNode::kObject;
    std::size_t position = 0;
    for (node = node->first_child(); node->next() <= wanted; node = node->next()) ++position;
    path += is_member ? "." + tree.key(*node) : fmt::format("[{}]", position);
  }
  return path;
}

template <class Number>
std::optional<Number> number_in(const JsonTree& tree, const JsonNode& node) {
  if (node.kind == JsonNode::kCount || node.kind == JsonNode::kInteger)
    return static_cast<Number>(tree.integer(node));
  if constexpr (std::is_floating_point_v<Number>) {
    if (node.kind == JsonNode::kReal) return tree.real(node);
  }
  if (node.kind != JsonNode::kText) return std::nullopt;
  const std::string_view text = trim(tree.text(node));
  Number number{};
  const auto [rest, failure] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (failure != std::errc() || rest != text.data() + text.size()) return std::nullopt;
  return number;
}

Json json_of(const JsonTree& tree, const JsonNode& node) {
  if (node.kind == JsonNode::kNull) return {};
  if (node.kind == JsonNode::kBoolean) return node.content != 0;
  if (node.kind == JsonNode::kReal) return tree.real(node);
  if (node.kind == JsonNode::kText) return tree.text(node);
  if (node.kind < JsonNode::kList) return tree.integer(node);
  const bool is_object = node.kind == JsonNode::kObject;
  Json json = is_object ? Json::object() : Json::array();
  for (const JsonNode* child = node.first_child(); child != node.next(); child = child->next()) {
    Json& place = is_object ? json[tree.key(*child)] : json.emplace_back();
    place = json_of(tree, *child);
  }
  return json;
}

}  // namespace

std::string dump_json(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

JsonFile::JsonFile(std::string_view bytes, std::string_view origin)
    : origin_(origin), tree_(std::make_unique<JsonTree>(decode_text(bytes), origin)) {}

JsonFile::JsonFile(std::unique_ptr<JsonTree> tree, std::string_view origin)
    : origin_(origin), tree_(std::move(tree)) {}

JsonFile JsonFile::of_value(const Json& json, std::string_view origin) {
  return {std::make_unique<JsonTree>(json), origin};
}

JsonFile::~JsonFile() = default;

JsonValue JsonFile::root() const { return {*this, tree_->root()}; }

void JsonFile::expect_format(std::string_view format, int newest) const {
  const auto found = root().is_object() ? root().find("format") : std::nullopt;
  if (!found || !found->is_text() || !same_but_for_case(found->text(), format)) {
    const std::string actual = found && found->is_text() ? quote(found->text()) : "missing";
    throw InputError(fmt::format("{}: format is {}, where {} is needed", origin_, actual, quote(format)));
  }
  if (const auto version = root()["version"].integer(1); version > newest) {
    throw InputError(fmt::format("{}: version {} is newer than this offsim reads ({}); upgrade offsim",
                                 origin_, version, newest));
  }
}

Json JsonValue::to_json() const { return json_of(*file_->tree_, *value_); }

std::string JsonValue::place() const {
  const std::string path = path_to(*file_->tree_, value_);
  return fmt::format("{}: {}", file_->origin_,
                     path.empty() ? "the top level" : path.substr(path.starts_with('.') ? 1 : 0));
}

InputError JsonValue::error(std::string_view problem) const {
  return InputError(fmt::format("{} {}", place(), problem));
}

InputError JsonValue::expected(std::string_view wanted) const {
  const std::string found = is_list()     ? fmt::format("a list of {}", items().size())
                            : is_object() ? "an object"
                            : is_text()   ? quote(text())
                                          : dump_json(to_json());
  return error(fmt::format("is {}; expected {}", found, wanted));
}

std::optional<JsonValue> JsonValue::find(std::string_view key) const {
  if (!is_object()) throw expected("an object");
  const JsonTree& tree = *file_->tree_;
  const JsonNode* found = nullptr;
  for (const JsonNode* member = value_->first_child(); member != value_->next(); member = member->next()) {
    if (tree.key(*member) == key) {
      if (found && tree.key(*found) == key) throw error(fmt::format("has {} twice; keep one", quote(key)));
      found = member;
    } else if (!found && same_but_for_case(tree.key(*member), key)) {
      found = member;
    }
  }
  if (!found || found->kind == JsonNode::kNull) return std::nullopt;
  return JsonValue(*file_, *found);
}

JsonValue JsonValue::operator[](std::string_view key) const {
  if (const auto found = find(key)) return *found;
  throw error(fmt::format("lacks {}", quote(key)));
}

std::vector<std::string> JsonValue::keys() const {
  if (!is_object()) throw expected("an object");
  std::vector<std::string> all;
  for (const JsonNode* member = value_->first_child(); member != value_->next(); member = member->next())
    all.push_back(file_->tree_->key(*member));
  return all;
}

void JsonValue::allow_keys(const std::vector<std::string>& valid) const {
  std::vector<bool> seen(valid.size());
  for (const std::string& key : keys()) {
    const auto known =
        std::ranges::find_if(valid, [&](const auto& name) { return same_but_for_case(name, key); });
    if (known == valid.end()) throw error(fmt::format("has an {}", unknown_name("key", key, valid).what()));
    if (seen[known - valid.begin()]) throw error(fmt::format("has {} twice; keep one", quote(*known)));
    seen[known - valid.begin()] = true;
  }
}

std::vector<std::string> JsonValue::extra_keys(std::initializer_list<std::string_view> valid) const {
  std::vector<std::string> extra;
  if (!is_object()) return extra;  // its reader says so
  for (const JsonNode* member = value_->first_child(); member != value_->next(); member = member->next()) {
    const std::string& key = file_->tree_->key(*member);
    if (std::ranges::count(valid, key) > 0 ||
        std::ranges::any_of(valid, [&](std::string_view name) { return same_but_for_case(name, key); }))
      continue;
    std::vector<std::string> absent(valid.begin(), valid.end());
    std::erase_if(absent, [&](const std::string& name) { return find(name).has_value(); });
    const auto similar =
        std::ranges::find_if(absent, [&](const auto& name) { return share_a_word(key, name); });
    if (const auto meant = similar != absent.end() ? *similar : nearest_name(key, absent))
      throw error(fmt::format("has an unknown key {}; did you mean {}?", quote(key), *meant));
    extra.push_back(key);
  }
  return extra;
}

std::vector<JsonValue> JsonValue::items() const {
  if (!is_list()) throw expected("a list");
  std::size_t count = 0;
  for (const JsonNode* item = value_->first_child(); item != value_->next(); item = item->next()) ++count;
  std::vector<JsonValue> all;
  all.reserve(count);
  for (const JsonNode* item = value_->first_child(); item != value_->next(); item = item->next())
    all.emplace_back(*file_, *item);
  return all;
}

std::vector<JsonValue> JsonValue::items(std::size_t count) const {
  if (is_list()) {
    if (std::vector<JsonValue> all = items(); all.size() == count) return all;
  }
  throw expected(fmt::format("a list of {}", count));
}

bool JsonValue::is_text() const { return value_->kind == JsonNode::kText; }
bool JsonValue::is_object() const { return value_->kind == JsonNode::kObject; }
bool JsonValue::is_list() const { return value_->kind == JsonNode::kList; }
bool JsonValue::is_number() const {
  return value_->kind >= JsonNode::kCount && value_->kind <= JsonNode::kReal;
}
bool JsonValue::is_boolean() const { return value_->kind == JsonNode::kBoolean; }

const std::string& JsonValue::text() const {
  if (!is_text()) throw expected("text");
  return file_->tree_->text(*value_);
}

std::size_t JsonValue::choice(const std::vector<std::string>& names) const {
  const auto found =
      std::ranges::find_if(names, [&](const auto& name) { return same_but_for_case(name, text()); });
  if (found != names.end()) return found - names.begin();
  const auto typed = std::ranges::find(names, letters_of(text()), letters_of);
  if (typed == names.end()) throw expected("one of " + join(names, ", "));
  return typed - names.begin();
}

bool JsonValue::boolean() const {
  if (is_boolean()) return value_->content != 0;
  if (!is_text()) throw expected("true or false");
  return choice({"false", "true", "no", "yes", "off", "on"}) % 2 == 1;
}

double JsonValue::number() const {
  const auto value = number_in<double>(*file_->tree_, *value_);
  if (!value || !std::isfinite(*value) || *value < 0) throw expected("a number that is not negative");
  return *value;
}

std::int64_t JsonValue::integer(std::int64_t least, std::int64_t most) const {
  auto value = number_in<std::int64_t>(*file_->tree_, *value_);
  if (!value) {  // 1e9 and 12.0 are whole numbers too, as far as a double counts exactly
    const auto real = number_in<double>(*file_->tree_, *value_);
    if (real && *real == std::floor(*real) && std::abs(*real) < 9e15)
      value = static_cast<std::int64_t>(*real);
  }
  if (value && *value >= least && *value <= most) return *value;
  throw expected(fmt::format("a whole number from {} to {}", least, most));
}

}  // namespace offsim
