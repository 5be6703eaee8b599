#include <fmt/format.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <optional>
#include <utility>
#include <vector>

#include "offsim/core/destination.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/file_streams.hpp"
#include "offsim/core/progress.hpp"

namespace offsim {
namespace {

constexpr std::uint64_t kMaxUnpackedBytes = 8ULL << 30;
constexpr std::uint64_t kUnsuspiciousBytes = 32 << 20;  // enough to judge a file's packing by
// This much data that packs this well is filler and no trace, and reading on to the limit
// would take several seconds.
constexpr std::uint64_t kTellingBytes = 128 << 20;
constexpr std::uint64_t kBombPacking = 200;
constexpr std::size_t kPieceBytes = 1 << 16;
constexpr std::size_t kMostGzipLayers = 3;  // downloads do gzip a .gz again

InputError too_large(std::string_view origin) {
  return InputError(fmt::format("{}: larger than the limit of 8 GiB after unpacking", origin));
}

struct Inflater {
  Inflater() {
    if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();  // 16 asks for gzip
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream); }

  void feed(std::string_view piece) {
    stream.next_in = reinterpret_cast<const Bytef*>(piece.data());
    stream.avail_in = piece.size();
  }

  z_stream stream{};
  std::vector<char> buffer = std::vector<char>(kPieceBytes);
  bool between_members = false;
  std::uint64_t produced = 0;
};

// The bytes of a file or a text, under all their layers of gzip.
class Unpacker {
 public:
  Unpacker(std::string origin, std::optional<std::string_view> data)
      : origin_(std::move(origin)), data_(data) {
    if (!data_) {
      refuse_null_character(origin_);
      file_.reset(std::fopen(origin_.c_str(), "rb"));
      if (!file_) throw unreadable();
    }
    for (first_ = raw(); first_.starts_with("\x1f\x8b"); first_ = from_layer(layers_.size())) {
      if (layers_.size() == kMostGzipLayers)
        throw InputError(fmt::format("{}: gzipped more than {} times over", origin_, kMostGzipLayers));
      layers_.emplace_back(std::make_unique<Inflater>())->feed(first_);
    }
  }

  std::string_view next() { return first_.empty() ? from_layer(layers_.size()) : std::exchange(first_, {}); }
  [[nodiscard]] bool is_packed() const { return !layers_.empty(); }
  [[nodiscard]] std::uint64_t consumed() const {
    return consumed_ - (is_packed() ? layers_.front()->stream.avail_in : 0);
  }

  // Unpacks everything and keeps nothing, which is the quickest way to meet the limit.
  void exhaust(std::uint64_t packed_size) {
    for (const auto& layer : layers_) inflateValidate(&layer->stream, 0);
    for (std::uint64_t produced = 0; const std::size_t count = next().size();) {
      check_interrupt();
      produced += count;
      const std::uint64_t packing = produced / std::max<std::uint64_t>(consumed(), 1);
      if (produced > kTellingBytes && packing > kBombPacking && packed_size > kMaxUnpackedBytes / packing) {
        throw InputError(
            fmt::format("{}: unpacks {} to 1, on course to be larger than the limit of 8 GiB after unpacking",
                        origin_, packing));
      }
    }
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  [[nodiscard]] InputError unreadable() const {
    return InputError(fmt::format("{}: cannot read: {}", origin_, std::strerror(errno)));
  }

  std::string_view raw() {
    std::string_view piece;
    if (data_) {
      piece = data_->substr(consumed_, kPieceBytes);
    } else {
      piece = {buffer_.data(), std::fread(buffer_.data(), 1, buffer_.size(), file_.get())};
      if (std::ferror(file_.get()) != 0) throw unreadable();
    }
    consumed_ += piece.size();
    if (consumed_ > kMaxUnpackedBytes) throw too_large(origin_);
    return piece;
  }

  std::string_view from_layer(std::size_t depth) {
    if (depth == 0) return raw();
    Inflater& layer = *layers_[depth - 1];
    z_stream& stream = layer.stream;
    stream.next_out = reinterpret_cast<Bytef*>(layer.buffer.data());
    stream.avail_out = layer.buffer.size();
    while (stream.avail_out > 0) {
      if (stream.avail_in == 0) layer.feed(from_layer(depth - 1));
      if (layer.between_members) {
        if (stream.avail_in == 0) break;
        inflateReset(&stream);  // `cat a.gz b.gz` is one valid file
      }
      const int status = inflate(&stream, Z_NO_FLUSH);
      if (status == Z_BUF_ERROR)
        throw InputError(fmt::format(
            "{}: the gzip data is damaged or cut short (a truncated file); copy it again", origin_));
      if (status != Z_OK && status != Z_STREAM_END)
        throw InputError(fmt::format("{}: the gzip data is damaged; copy the file again", origin_));
      layer.between_members = status == Z_STREAM_END;
    }
    const std::size_t count = layer.buffer.size() - stream.avail_out;
    layer.produced += count;
    if (layer.produced > kMaxUnpackedBytes) throw too_large(origin_);
    return {layer.buffer.data(), count};
  }

  std::string origin_;
  std::optional<std::string_view> data_;
  std::unique_ptr<std::FILE, Close> file_;
  std::vector<char> buffer_ = std::vector<char>(kPieceBytes);
  std::vector<std::unique_ptr<Inflater>> layers_;
  std::string_view first_;
  std::uint64_t consumed_ = 0;
};

// Only the header of such a file is ever read, so its weights count against no limit.
bool holds_gguf_weights(const std::filesystem::path& path) {
  std::array<char, 4> magic{};
  std::ifstream(path, std::ios::binary).read(magic.data(), magic.size());
  return std::string_view(magic.data(), magic.size()) == "GGUF";
}

}  // namespace

class InputStream::State {
 public:
  State(std::string name, std::optional<std::string_view> data, std::uint64_t size)
      : origin(std::move(name)), unpacker(origin, data), data_(data), size_(size) {
    if (size > kMaxUnpackedBytes) throw too_large(origin);
  }

  std::string_view next() {
    const std::string_view piece = unpacker.next();
    delivered_ += piece.size();
    // A gzip bomb is measured apart, before the reader has filled the memory with it.
    if (!is_measured_ && delivered_ > kUnsuspiciousBytes && projected_bytes() > kMaxUnpackedBytes) {
      Unpacker(origin, data_).exhaust(size_);
      is_measured_ = true;
    }
    check_interrupt();
    return piece;
  }

  std::string origin;
  Unpacker unpacker;

 private:
  [[nodiscard]] double projected_bytes() const {
    return static_cast<double>(delivered_) * static_cast<double>(size_) /
           static_cast<double>(std::max<std::uint64_t>(unpacker.consumed(), 1));
  }

  std::optional<std::string_view> data_;
  std::uint64_t size_;  // 0 for a pipe, which cannot be read twice
  std::uint64_t delivered_ = 0;
  bool is_measured_ = false;
};

InputStream::InputStream(const std::filesystem::path& path) {
  std::error_code no_size;
  const std::uint64_t size = std::filesystem::file_size(path, no_size);
  const bool is_unsized = no_size || (size > kUnsuspiciousBytes && holds_gguf_weights(path));
  state_ = std::make_unique<State>(path.string(), std::nullopt, is_unsized ? 0 : size);
}

InputStream::InputStream(std::string_view data, std::string_view origin)
    : state_(std::make_unique<State>(std::string(origin), data, data.size())) {}

InputStream::~InputStream() = default;

std::string_view InputStream::next() { return state_->next(); }
const std::string& InputStream::origin() const { return state_->origin; }
bool InputStream::is_packed() const { return state_->unpacker.is_packed(); }

}  // namespace offsim
