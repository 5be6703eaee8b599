#define ZLIB_CONST
#include <zlib.h>

#include <array>

#include "offsim/core/file_streams.hpp"
#include "offsim/core/output_set.hpp"
#include "offsim/core/pending_file.hpp"
#include "offsim/core/text.hpp"

namespace offsim {

class OutputStream::State {
 public:
  explicit State(const std::filesystem::path& path)
      : file_(std::make_unique<PendingFile>(path)),
        is_packed_(lowercase(path.extension().string()) == ".gz") {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { deflateEnd(&stream_); }

  void write(std::string_view text) {
    if (!is_packed_) return file_->write(text);
    for (std::size_t at = 0; at < text.size(); at += packed_.size())
      pack(text.substr(at, packed_.size()), Z_NO_FLUSH);
  }

  void commit() {
    if (is_packed_) pack({}, Z_FINISH);
    file_->flush();
    OutputSet::publish(std::move(file_));
  }

 private:
  void pack(std::string_view text, int flush) {
    constexpr int kGzipWindow = MAX_WBITS + 16;  // zlib's way to ask for a gzip header
    if (stream_.state == nullptr && deflateInit2(&stream_, Z_DEFAULT_COMPRESSION, Z_DEFLATED, kGzipWindow, 8,
                                                 Z_DEFAULT_STRATEGY) != Z_OK) {
      throw std::bad_alloc();
    }
    stream_.next_in = reinterpret_cast<const Bytef*>(text.data());
    stream_.avail_in = text.size();
    do {
      stream_.next_out = reinterpret_cast<Bytef*>(packed_.data());
      stream_.avail_out = packed_.size();
      deflate(&stream_, flush);
      file_->write({packed_.data(), packed_.size() - stream_.avail_out});
    } while (stream_.avail_out == 0);
  }

  std::unique_ptr<PendingFile> file_;
  bool is_packed_;
  z_stream stream_{};
  std::array<char, 1 << 16> packed_{};
};

OutputStream::OutputStream(const std::filesystem::path& path) : state_(std::make_unique<State>(path)) {}
OutputStream::~OutputStream() = default;

void OutputStream::write(std::string_view text) { state_->write(text); }
void OutputStream::commit() { state_->commit(); }

}  // namespace offsim
