#include "offsim/core/files.hpp"

#include <fmt/format.h>

#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/core/file_streams.hpp"

namespace offsim {
namespace {

// Holds a workload at the limit on modules and tensors, and keeps a gzip bomb from filling the memory.
constexpr std::size_t kMaxWholeFileBytes = 512 << 20;

std::string drain(InputStream&& input) {
  // Pieces, since a growing string would need up to three times the limit before the refusal.
  std::vector<std::string> pieces;
  std::size_t size = 0;
  for (std::string_view piece = input.next(); !piece.empty(); piece = input.next()) {
    size += pieces.emplace_back(piece).size();
    if (size > kMaxWholeFileBytes) {
      throw InputError(
          fmt::format("{}: larger than the limit of 512 MiB after unpacking; only a trace or a run file may "
                      "have up to 8 GiB",
                      input.origin()));
    }
  }
  std::string data;
  data.reserve(size);
  for (const std::string& piece : pieces) data += piece;
  return data;
}

}  // namespace

std::string unpack(std::string_view data, std::string_view origin) {
  return drain(InputStream(data, origin));
}

std::string read_file(const std::filesystem::path& path) { return drain(InputStream(path)); }

void write_file(const std::filesystem::path& path, std::string_view content) {
  OutputStream output(path);
  output.write(content);
  output.commit();
}

void copy_stream(const std::filesystem::path& from, const std::filesystem::path& to) {
  InputStream input(from);
  OutputStream output(to);
  for (std::string_view piece = input.next(); !piece.empty(); piece = input.next()) output.write(piece);
  output.commit();
}

}  // namespace offsim
