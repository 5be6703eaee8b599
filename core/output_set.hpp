#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <vector>

namespace offsim {

class PendingFile;

// Files that change together or not at all. While a set lives, whatever this thread writes to one of its
// paths waits for commit(). Where sets nest, the outermost one that has the path decides.
class OutputSet {
 public:
  explicit OutputSet(std::set<std::filesystem::path> paths);
  OutputSet(const OutputSet&) = delete;
  OutputSet& operator=(const OutputSet&) = delete;
  ~OutputSet();

  void commit();

  // Each takes effect with the set that has the path, and at once if none does.
  static void publish(std::unique_ptr<PendingFile> file);
  static void remove(const std::filesystem::path& path);

 private:
  static OutputSet* holder_of(const std::filesystem::path& path);

  OutputSet* outer_;
  std::set<std::filesystem::path> paths_;
  std::vector<std::unique_ptr<PendingFile>> written_;
  std::set<std::filesystem::path> removed_;
};

}  // namespace offsim
