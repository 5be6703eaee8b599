#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "offsim/core/destination.hpp"
#include "offsim/core/temporary.hpp"

namespace offsim {

// A file that takes its name only when it is published. A device or a pipe gets its bytes at once.
class PendingFile {
 public:
  explicit PendingFile(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  void write(std::string_view bytes);
  // In this order. Only the last changes the earlier file, and only the others need room on the disk.
  void flush();
  void prepare();
  void publish();

 private:
  void require(bool succeeded) const;
  int open_beside();

  std::filesystem::path path_;
  Destination destination_;
  std::optional<TemporaryName> temporary_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{nullptr, std::fclose};
};

}  // namespace offsim
