#include "offsim/workloads/machines/cards.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/core/json.hpp"
#include "offsim/core/text.hpp"

namespace offsim {
namespace {

constexpr std::pair<std::string_view, std::string_view> kGpuFile[] = {
#include "gpus.inc"
};

// The slope of CUDA's total against the nominal size, over cards of 4 to 96 GB in public logs.
constexpr double kReservedShare = 6.3 / 1024;

// Words that do not tell one card from another. A GH200 is named by the RAM of its CPU, and a simulation's
// run file names its GPU "simulated h100".
constexpr std::array<std::string_view, 19> kFillerWords{
    "nvidia",  "geforce",    "tesla",     "rtx",         "gpu",      "sxm",  "sxm4",
    "sxm5",    "hbm3",       "hbm3e",     "120gb",       "480gb",    "with", "design",
    "edition", "generation", "blackwell", "workstation", "simulated"};
constexpr std::size_t kLongestName = 100;
constexpr std::size_t kLeastSharedLetters = 3;
constexpr std::size_t kMostSuggestions = 6;

CardFamily read_family(const JsonValue& json, const std::string& name) {
  return {.name = name,
          .compute_capability = static_cast<int>(std::lround(10 * json["capability"].number())),
          .flops_per_clock = json["flops_per_clock"].number(),
          .fp32_flops_per_clock = json["fp32_flops_per_clock"].number(),
          .reach = json["reach"].number(),
          .fp32_reach = json["fp32_reach"].number(),
          .attention = json["attention"].number(),
          .slow_attention = json["slow_attention"].number(),
          .reserved = kMiB * json["reserved_mib"].integer()};
}

Card read_card(const JsonValue& json, const JsonValue& file) {
  json.allow_keys({"name", "title", "family", "form", "sms", "mhz", "least_mhz", "gb", "offers", "gb_per_s",
                   "link", "tflops", "fp32_tflops", "sources"});
  for (const JsonValue& source : json["sources"].items()) (void)source.choice(file["sources"].keys());
  const std::string& family = json["family"].text();
  Card card{.name = json["name"].text(),
            .title = json["title"].text(),
            .family = read_family(file["families"][family], family),
            .form = static_cast<ComputerForm>(json["form"].choice({"desktop", "laptop", "server"})),
            .sms = static_cast<int>(json["sms"].integer(1, 1000)),
            .clock_hz = 1e6 * json["mhz"].number(),
            .least_clock_hz = 1e6 * json.find("least_mhz").value_or(json["mhz"]).number(),
            .nominal_memory = kGiB * json["gb"].integer(1),
            .memory_rate = 1e9 * json["gb_per_s"].number(),
            .link = json["link"].text()};
  const auto offers = json.find("offers");
  card.memory = offers ? parse_bytes(offers->text(), offers->place())
                       : offered_memory(card.family, card.nominal_memory);
  if (const auto best = json.find("tflops")) card.best_rate = 1e12 * best->number();
  if (const auto best = json.find("fp32_tflops")) card.best_fp32_rate = 1e12 * best->number();
  return card;
}

struct CardName {
  std::string model;  // such as "4060tilaptop"
  std::string size;   // such as "8gb"; empty if the name has none
};

CardName split_card_name(std::string_view name) {
  std::string text = lowercase(name.substr(0, kLongestName));
  const auto respell = [&](std::string_view from, std::string_view to) {
    if (const std::size_t at = text.find(from); at != std::string::npos) text.replace(at, from.size(), to);
  };
  std::ranges::replace_if(
      text, [](char letter) { return letter == '-' || letter == '_'; }, ' ');
  respell(" gb", "gb");
  respell("server edition", "");
  for (const std::string_view word : {"max q", "mobile", "notebook"}) respell(word, "laptop");
  CardName parts;
  for (const std::string& word : split(text, ' ')) {
    if (std::ranges::count(kFillerWords, word) > 0) continue;
    const bool is_size = word.ends_with("gb") && word.find_first_not_of("0123456789") == word.size() - 2;
    if (is_size) {
      parts.size += word;
    } else {
      parts.model += word;
    }
  }
  for (const std::string_view prefix : {"nvidia", "geforce", "tesla", "rtx"}) {
    if (parts.model.starts_with(prefix)) parts.model.erase(0, prefix.size());
  }
  return parts;
}

const Card* card_named(const CardName& wanted, std::optional<Bytes> memory) {
  const Card* found = nullptr;
  const auto distance = [&](const Card& card) { return std::abs((card.memory - *memory).count()); };
  for (const Card& card : cards()) {
    const CardName own = split_card_name(card.name);
    const std::string size = fmt::format("{}gb", card.nominal_memory.count() / kGiB.count());
    if (wanted.model + wanted.size == own.model + size) return &card;
    if (!wanted.size.empty() || wanted.model != own.model) continue;
    if (memory ? found == nullptr || distance(card) < distance(*found) : own.size.empty()) found = &card;
  }
  return found;
}

}  // namespace

const std::vector<Card>& cards() {
  static const std::vector<Card> all = [] {
    const JsonFile file(kGpuFile[0].second, "workloads/gpus.json");
    std::vector<Card> rows;
    for (const JsonValue& row : file.root()["cards"].items()) rows.push_back(read_card(row, file.root()));
    return rows;
  }();
  return all;
}

Bytes offered_memory(const CardFamily& family, Bytes nominal) {
  const Bytes offered = nominal - family.reserved - Bytes::rounded(nominal.real() * kReservedShare);
  return kMiB * std::llround(offered.real() / kMiB.real());
}

const Card* find_card(std::string_view name, std::optional<Bytes> memory) {
  CardName wanted = split_card_name(name);
  if (const Card* card = card_named(wanted, memory)) return card;
  wanted.model += "laptop";  // a chip that only laptops have may go without the word
  return card_named(wanted, memory);
}

std::vector<std::string> similar_presets(std::string_view name) {
  const std::string typed = split_card_name(name).model;
  std::vector<std::string> similar;
  std::size_t most_shared = kLeastSharedLetters;
  for (const Card& card : cards()) {
    const std::string model = split_card_name(card.name).model;
    const auto shared = static_cast<std::size_t>(std::ranges::mismatch(typed, model).in1 - typed.begin());
    if (shared > most_shared) similar.clear();
    most_shared = std::max(most_shared, shared);
    if (shared == most_shared) similar.push_back(card.name);
  }
  std::ranges::stable_sort(similar, {}, &std::string::size);
  similar.resize(std::min(similar.size(), kMostSuggestions));
  if (similar.empty()) {
    if (const auto nearest = nearest_name(name, preset_names())) similar.push_back(*nearest);
  }
  return similar;
}

}  // namespace offsim
