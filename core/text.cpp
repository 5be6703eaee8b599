#include "offsim/core/text.hpp"

#include <fmt/format.h>
#include <unictype.h>
#include <unistr.h>

#include <algorithm>
#include <cctype>

namespace offsim {
namespace {

// The length of the space at one end of the text. Web pages and spreadsheets add the wider kinds.
std::size_t space_at(std::string_view text, bool at_end) {
  if (text.empty()) return 0;
  const char letter = at_end ? text.back() : text.front();
  if ((letter & 0x80) == 0)
    return letter == ' ' || letter == '\t' || letter == '\r' || letter == '\n' ? 1 : 0;
  for (const std::string_view space : {"\u00A0", "\u2009", "\u200B", "\u202F", "\u3000"}) {
    if (at_end ? text.ends_with(space) : text.starts_with(space)) return space.size();
  }
  return 0;
}

// Unicode's controls, those that reorder text, and its line and paragraph separators.
bool steers_display(ucs4_t letter) { return uc_is_cntrl(letter) || uc_is_property_bidi_control(letter); }

std::string escape_controls(std::string_view text, bool keeps_lines) {
  std::string shown;
  shown.reserve(text.size());
  while (!text.empty()) {
    ucs4_t letter = static_cast<unsigned char>(text.front());
    const bool is_plain = (letter >= ' ' && letter <= '~') || (keeps_lines && letter == '\n');
    const int length =
        is_plain ? 1 : u8_mbtouc(&letter, reinterpret_cast<const std::uint8_t*>(text.data()), text.size());
    if (!is_plain && steers_display(letter)) {
      shown += fmt::format("\\u{:04x}", letter);
    } else {
      shown += letter == U'\uFFFD' ? "\uFFFD" : text.substr(0, length);  // which also stands for a stray byte
    }
    text.remove_prefix(length);
  }
  return shown;
}

}  // namespace

std::string_view trim(std::string_view text) {
  while (const std::size_t length = space_at(text, false)) text.remove_prefix(length);
  while (const std::size_t length = space_at(text, true)) text.remove_suffix(length);
  return text;
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  for (;;) {
    const auto end = text.find(separator);
    pieces.emplace_back(trim(text.substr(0, end)));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

std::string join(const std::vector<std::string>& pieces, std::string_view separator) {
  std::string joined;
  for (const std::string& piece : pieces) {
    if (&piece != pieces.data()) joined += separator;
    joined += piece;
  }
  return joined;
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  std::string quoted = "\"";
  for (const unsigned char byte : text) {
    const bool continues_character = (byte & 0xC0) == 0x80;
    if (quoted.size() > (continues_character ? kLongest + 4 : kLongest)) return quoted + "...\"";
    quoted += byte < ' ' ? fmt::format("\\x{:02x}", byte) : std::string(1, static_cast<char>(byte));
  }
  return quoted + '"';
}

std::string printable(std::string_view text) { return escape_controls(text, false); }
std::string printable_lines(std::string_view text) { return escape_controls(text, true); }

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_-+.,:/@%").find(letter) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string word = "'";
  for (const char letter : printable(text)) word += letter == '\'' ? "'\\''" : std::string(1, letter);
  return word + "'";
}

}  // namespace offsim
