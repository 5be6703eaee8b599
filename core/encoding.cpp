#include "offsim/core/encoding.hpp"

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <uniconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <system_error>

namespace offsim {
namespace {

// libunistring's names, in the order of rapidjson::UTFType. The first is UTF-8 if valid, else Latin-1.
constexpr std::array kEncodings{"autodetect_utf8", "UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE"};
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
  while (!bytes.empty()) {
    const std::size_t plain =
        std::ranges::find_if(bytes, [](char byte) { return (byte & 0x80) != 0; }) - bytes.begin();
    const std::string_view line =
        bytes.substr(plain, std::min(bytes.find('\n', plain), bytes.size()) - plain);
    text += bytes.substr(0, plain);
    text += to_utf8(encoding,
                    std::string(line) + '\n');  // it would drop a last letter that could begin a sequence
    text.pop_back();
    bytes.remove_prefix(plain + line.size());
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
