#include "offsim/core/encoding.hpp"

#include <rapidjson/encodedstream.h>
#include <rapidjson/memorystream.h>
#include <uniconv.h>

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
  // The library drops a last letter that could begin a UTF-8 sequence, unless something follows it.
  if (!bytes.empty() && (bytes.back() & 0x80) != 0) return to_utf8(encoding, std::string(bytes) + '\n');
  return to_utf8(encoding, bytes);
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
