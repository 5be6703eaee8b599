#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "offsim/core/temporary.hpp"

// Files that are too large to hold in memory. files.hpp reads and writes whole ones.
namespace offsim {

// Unpacks gzip as it goes, and refuses more than the limit on unpacked size.
class InputStream {
 public:
  explicit InputStream(const std::filesystem::path& path);
  // `data` must outlive the stream. `origin` names it in errors.
  InputStream(std::string_view data, std::string_view origin);
  ~InputStream();

  // The next piece, valid until the next call; empty at the end.
  std::string_view next();
  [[nodiscard]] const std::string& origin() const;
  [[nodiscard]] bool is_packed() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

// Leaves an earlier file whole unless commit() succeeds, and that of an OutputSet that has the path.
// A name that ends in .gz is gzipped.
class OutputStream {
 public:
  explicit OutputStream(const std::filesystem::path& path);
  ~OutputStream();

  void write(std::string_view text);
  void commit();

 private:
  class State;
  std::unique_ptr<State> state_;
};

// Unpacks `from` if it is gzipped, and packs `to` if its name says so.
void copy_stream(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace offsim
