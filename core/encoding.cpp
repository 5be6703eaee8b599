#include "offsim/core/encoding.hpp"

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <uniconv.h>
#include <unistr.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <system_error>

namespace offsim {
namespace {

// libunistring's names, in the order of rapidjson::UTFType.
constexpr std::array kEncodings{"UTF-8", "UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE"};
constexpr std::array<std::size_t, 5> kUnitBytes{1, 2, 2, 4, 4};

// Also takes the byte-order mark off `bytes`.
const char* take_encoding(std::string_view& bytes) {
  rapidjson::MemoryStream memory(bytes.data(), bytes.size());
  const rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> stream(memory);
  if (stream.HasBOM())
    bytes.remove_prefix(stream.GetType() == rapidjson::kUTF8 ? 3 : kUnitBytes[stream.GetType()]);
  return kEncodings[stream.GetType()];
}

std::string to_utf8(const char* encoding, std::string_view bytes) {
  if (bytes.empty()) return "";
  std::size_t size = 0;
  const std::unique_ptr<std::uint8_t, void (*)(void*)> text(
      u8_conv_from_encoding(encoding, iconveh_question_mark, bytes.data(), bytes.size(), nullptr, nullptr,
                            &size),
      std::free);
  if (!text && errno == ENOMEM) throw std::bad_alloc();
  if (!text) throw std::system_error(errno, std::generic_category(), encoding);
  return {reinterpret_cast<const char*>(text.get()), size};
}

}  // namespace

std::string decode_text(std::string_view bytes) {
  const char* encoding = take_encoding(bytes);
  if (encoding != kEncodings[rapidjson::kUTF8]) return to_utf8(encoding, bytes);
  // Line by line, so that a row pasted in from elsewhere does not garble the others.
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const std::string_view line = bytes.substr(0, std::min(bytes.find('\n'), bytes.size() - 1) + 1);
    const bool is_utf8 = u8_check(reinterpret_cast<const std::uint8_t*>(line.data()), line.size()) == nullptr;
    is_utf8 ? text.append(line) : text.append(to_utf8("CP1252", line));
    bytes.remove_prefix(line.size());
  }
  return text;
}

std::string_view TextStream::next() {
  std::string_view piece = input_.next();
  if (encoding_ == nullptr) encoding_ = take_encoding(piece);
  if (encoding_ == kEncodings[rapidjson::kUTF8]) return piece;
  constexpr std::size_t kLongestJoin = 1 << 24;
  std::string whole(piece);  // pieces are joined until one surely ends between two letters
  while (piece.size() >= 2 && ((piece.end()[-1] | piece.end()[-2]) & 0x80) != 0 &&
         whole.size() < kLongestJoin)
    whole += piece = input_.next();
  return text_ = to_utf8(encoding_, whole);
}

}  // namespace offsim
