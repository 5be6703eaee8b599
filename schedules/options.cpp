#include "offsim/schedules/options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"

namespace offsim {
namespace {

std::string canonical_names(std::string_view text, const std::string& what) {
  const std::vector<std::string> listed = split(text, '+');
  const std::set<std::string> names(listed.begin(), listed.end());
  if (names.empty() || names.contains("")) {
    throw InputError(what + " is " + quote(text) + "; write names joined by +, such as encoder+decoder");
  }
  return join({names.begin(), names.end()}, "+");
}

Bytes parse_size_option(const OptionSpec& spec, std::string_view text, const std::string& what) {
  const Bytes bytes = parse_bytes(text, what);
  const bool bare = text.back() == '.' || (text.back() >= '0' && text.back() <= '9');
  return bare && spec.unit != Bytes(1) ? Bytes::rounded(parse_number(text, what) * spec.unit.real()) : bytes;
}

// Configuration files write large counts as 5e7.
std::int64_t parse_count_option(const OptionSpec& spec, std::string_view text, const std::string& what) {
  const bool scientific = text.find_first_of("eE") != std::string_view::npos &&
                          text.find_first_not_of("0123456789.eE+") == std::string_view::npos;
  if (!scientific) return parse_count(text, what, spec.least, spec.most);
  const double number = parse_number(text, what);
  return parse_count(number == std::floor(number) ? fmt::format("{:.0f}", number) : std::string(text), what,
                     spec.least, spec.most);
}

std::string canonical_number(const OptionSpec& spec, std::string_view text, const std::string& what) {
  const double number = parse_number(text, what);
  if (number > static_cast<double>(spec.most)) {
    throw InputError(fmt::format("{} is {}; write a number from 0 to {}", what, quote(text), spec.most));
  }
  return fmt::format("{}", number);
}

std::string canonical_value(const OptionSpec& spec, std::string_view text, const std::string& what) {
  if (spec.kind == OptionKind::Switch) return parse_switch(text, what) ? "true" : "false";
  if (spec.kind == OptionKind::Count) return std::to_string(parse_count_option(spec, text, what));
  if (spec.kind == OptionKind::Number) return canonical_number(spec, text, what);
  if (spec.kind == OptionKind::Text) return std::string(text);
  if (spec.kind == OptionKind::Names) return canonical_names(text, what);
  if (spec.kind == OptionKind::Size) return spell_size(parse_size_option(spec, text, what), spec.unit);
  std::string choice = lowercase(text);
  if (std::find(spec.choices.begin(), spec.choices.end(), choice) == spec.choices.end()) {
    throw unknown_name(what, text, spec.choices);
  }
  return choice;
}

bool is_called(const OptionSpec& spec, std::string_view key) {
  const auto is_key = [&](const std::string& name) { return same_name(name, key); };
  return is_key(spec.name) || std::ranges::any_of(spec.aliases, is_key);
}

// A list of patterns with their places, as llama.cpp takes it, goes on until the next option.
std::vector<std::string> split_settings(const std::vector<OptionSpec>& specs, std::string_view text) {
  std::vector<std::string> settings;
  bool is_in_list = false;
  for (std::string& piece : split(text, ',')) {
    if (piece.empty()) continue;
    const std::string key(trim(piece.substr(0, piece.find('='))));
    const auto spec =
        std::ranges::find_if(specs, [&](const OptionSpec& each) { return is_called(each, key); });
    if (spec == specs.end() && is_in_list) {
      settings.back() += "," + piece;
      continue;
    }
    is_in_list = spec != specs.end() && spec->kind == OptionKind::Text && std::ranges::count(piece, '=') > 1;
    settings.push_back(std::move(piece));
  }
  return settings;
}

OptionSpec find_spec(const std::string& policy, const std::vector<OptionSpec>& specs, std::string_view key) {
  if (specs.empty()) throw InputError("schedule: " + policy + " takes no options; remove " + quote(key));
  std::vector<std::string> valid;
  for (const OptionSpec& spec : specs) {
    if (is_called(spec, key)) return spec;
    valid.push_back(spec.name);
  }
  throw unknown_name(policy + " option", key, valid);
}

}  // namespace

OptionSpec count_option(std::string name, std::string default_value, std::int64_t least, std::int64_t most,
                        std::string help, std::vector<std::string> aliases) {
  return {.name = std::move(name),
          .kind = OptionKind::Count,
          .default_value = std::move(default_value),
          .help = std::move(help),
          .least = least,
          .most = most,
          .aliases = std::move(aliases)};
}

OptionSpec switch_option(std::string name, bool default_value, std::string help,
                         std::vector<std::string> aliases) {
  return {.name = std::move(name),
          .default_value = default_value ? "true" : "false",
          .help = std::move(help),
          .aliases = std::move(aliases)};
}

OptionSpec choice_option(std::string name, std::vector<std::string> choices, std::string help,
                         std::vector<std::string> aliases) {
  return {.name = std::move(name),
          .kind = OptionKind::Choice,
          .default_value = choices.front(),
          .help = std::move(help),
          .choices = std::move(choices),
          .aliases = std::move(aliases)};
}

bool same_name(std::string_view one, std::string_view other) {
  const auto letters = [](std::string_view name) {
    std::string kept = lowercase(name);
    std::erase_if(kept, [](char letter) { return letter == '-' || letter == '_'; });
    return kept;
  };
  return letters(one) == letters(other);
}

bool is_range(std::string_view value) {
  const auto has = [&](std::string_view part) { return value.find(part) != std::string_view::npos; };
  return (has("|") || has("..")) && !has("=");
}

std::string spell_size(Bytes bytes, Bytes unit) {
  std::string shortest = std::to_string(bytes.count()) + "B";
  const std::pair<Bytes, const char*> units[] = {{Bytes(1000), "kB"},          {kKiB, "KiB"},
                                                 {Bytes(1'000'000), "MB"},     {kMiB, "MiB"},
                                                 {Bytes(1'000'000'000), "GB"}, {kGiB, "GiB"}};
  for (const auto& [size, name] : units) {
    if (bytes.count() % size.count() == 0) shortest = std::to_string(bytes.count() / size.count()) + name;
  }
  const bool bare = bytes == Bytes(0) || (unit != Bytes(1) && bytes.count() % unit.count() == 0);
  return bare ? std::to_string(bytes.count() / unit.count()) : shortest;
}

Options::Options(std::string_view policy, const std::vector<OptionSpec>& specs, std::string_view text)
    : specs_(&specs) {
  for (const std::string& setting : split_settings(specs, text)) {
    const std::size_t equals = setting.find('=');
    const OptionSpec spec =
        find_spec(std::string(policy), specs, trim(std::string_view(setting).substr(0, equals)));
    const std::string what = std::string(policy) + " " + spec.name;
    const bool is_bare = equals == std::string::npos;
    if (is_bare && spec.kind != OptionKind::Switch && std::ranges::count(spec.choices, "true") == 0) {
      throw InputError(what + " has no value; write " + spec.name + "= and " + describe_option(spec).values);
    }
    if (has(spec.name)) throw InputError(what + " is given twice; keep one");
    const std::string_view value = is_bare ? "true" : trim(std::string_view(setting).substr(equals + 1));
    if (is_range(value)) {
      throw InputError(what + " is the range " + quote(value) + "; give one value, or use sweep");
    }
    set(spec.name, canonical_value(spec, value, what));
  }
  for (const OptionSpec& spec : specs) {
    if (!has(spec.name) && !spec.default_value.empty()) set(spec.name, spec.default_value);
  }
}

double Options::number(const std::string& name) const { return parse_number(text(name), name); }

Bytes Options::size(const std::string& name) const {
  return parse_size_option(*std::ranges::find(*specs_, name, &OptionSpec::name), text(name), name);
}

std::vector<std::string> Options::names(const std::string& name) const { return split(text(name), '+'); }

std::string Options::spelling() const {
  std::vector<std::string> settings;
  for (const OptionSpec& spec : *specs_) {
    if (has(spec.name) && (spec.always_spelled || text(spec.name) != spec.default_value)) {
      settings.push_back(spec.name + "=" + text(spec.name));
    }
  }
  return join(settings, ",");
}

OptionInfo describe_option(const OptionSpec& spec) {
  std::string values = "true|false";
  if (spec.kind == OptionKind::Count) values = std::to_string(spec.least) + ".." + std::to_string(spec.most);
  if (spec.kind == OptionKind::Choice) values = join(spec.choices, "|");
  if (spec.kind == OptionKind::Names) values = "name+name";
  if (spec.kind == OptionKind::Size) values = "size";
  if (spec.kind == OptionKind::Number) values = "number";
  if (spec.kind == OptionKind::Text) values = "text";
  const char* decided = spec.from_machine == FromMachine::Nothing ? spec.when_unset : "by machine";
  return {spec.name, values, spec.default_value.empty() ? decided : spec.default_value, spec.help};
}

}  // namespace offsim
