#pragma once

#include <csignal>
#include <filesystem>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>

// Files and folders that must not outlive the work, however it ends.
namespace offsim {

// TMPDIR, else /tmp.
std::filesystem::path temporary_root();

// Removes whatever has this name by then.
class TemporaryName {
 public:
  explicit TemporaryName(std::filesystem::path path);
  TemporaryName(const TemporaryName&) = delete;
  TemporaryName& operator=(const TemporaryName&) = delete;
  ~TemporaryName();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// A random name in `folder`.
std::filesystem::path unused_name(const std::filesystem::path& folder, std::string_view prefix);

// A private folder under temporary_root().
class TemporaryFolder {
 public:
  TemporaryFolder();

  std::filesystem::path operator/(std::string_view name) const { return name_.path() / name; }

 private:
  TemporaryName name_;
};

// A file in `folder` that has no name, and so vanishes however the process ends.
class NamelessFile {
 public:
  explicit NamelessFile(const std::filesystem::path& folder);
  NamelessFile(const NamelessFile&) = delete;
  NamelessFile& operator=(const NamelessFile&) = delete;
  ~NamelessFile();

  // Negative if the file could not be made, and then errno says why.
  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  int descriptor_;
};

// While it lives, a signal that would end the process first removes every TemporaryName. It is for a
// program's main thread; a library stops through its Watch, and the destructors run.
class CleanUpOnSignal {
 public:
  CleanUpOnSignal();
  CleanUpOnSignal(const CleanUpOnSignal&) = delete;
  CleanUpOnSignal& operator=(const CleanUpOnSignal&) = delete;
  ~CleanUpOnSignal();

 private:
  std::map<int, struct sigaction> previous_;
  std::thread cleaner_;
};

// Makes CleanUpOnSignal wait, for steps that must all happen or none.
std::unique_lock<std::recursive_mutex> hold_off_signals();

}  // namespace offsim
