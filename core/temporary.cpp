#include "offsim/core/temporary.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <semaphore.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <random>
#include <set>

#include "offsim/core/error.hpp"

namespace offsim {
namespace {

constexpr int kRemovalAttempts = 10;  // other threads may still be adding files to a folder

struct Temporaries {
  std::recursive_mutex mutex;
  std::set<const TemporaryName*> names;
};

// Never destroyed, since a worker thread of Python may outlive the statics.
Temporaries& temporaries() {
  static auto* const all = new Temporaries;
  return *all;
}

// A handler may do little more than post a semaphore, so a thread does the removing.
sem_t signalled;
std::atomic<int> fatal_signal = 0;

void note_fatal_signal(int signal) {
  fatal_signal = signal;
  sem_post(&signalled);
}

void remove_whole(const std::filesystem::path& path) {
  std::error_code failure;
  for (int attempt = 0; attempt == 0 || (failure && attempt < kRemovalAttempts); ++attempt)
    std::filesystem::remove_all(path, failure);
}

void clean_up_when_signalled() {
  while (sem_wait(&signalled) != 0) {
  }
  const int signal = fatal_signal;
  if (signal == 0) return;
  const auto for_good = hold_off_signals();
  for (const TemporaryName* name : temporaries().names) remove_whole(name->path());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  std::_Exit(128 + signal);  // a container's first process does not die of its own signal
}

}  // namespace

std::filesystem::path temporary_root() {
  const char* chosen = std::getenv("TMPDIR");
  return std::filesystem::absolute(chosen != nullptr && *chosen != '\0' ? chosen : "/tmp");
}

std::unique_lock<std::recursive_mutex> hold_off_signals() { return std::unique_lock(temporaries().mutex); }

TemporaryName::TemporaryName(std::filesystem::path path) : path_(std::move(path)) {
  const auto held = hold_off_signals();
  temporaries().names.insert(this);
}

TemporaryName::~TemporaryName() {
  remove_whole(path_);
  const auto held = hold_off_signals();
  temporaries().names.erase(this);
}

std::filesystem::path unused_name(const std::filesystem::path& folder, std::string_view prefix) {
  std::random_device random;
  return folder / fmt::format("{}{:08x}{:08x}", prefix, random(), random());
}

TemporaryFolder::TemporaryFolder() : name_(unused_name(temporary_root(), "offsim-")) {
  const auto held = hold_off_signals();
  if (mkdir(name_.path().c_str(), S_IRWXU) != 0) {
    throw InputError(fmt::format("{}: cannot make a temporary folder: {}; set TMPDIR",
                                 name_.path().parent_path().string(), std::strerror(errno)));
  }
}

NamelessFile::NamelessFile(const std::filesystem::path& folder)
    : descriptor_(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR)) {
  if (descriptor_ >= 0) return;
  // NFS has no such files, so there it has a name for a moment.
  const auto held = hold_off_signals();
  std::string name = folder / "offsim-XXXXXX";
  descriptor_ = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor_ >= 0) unlink(name.c_str());
}

NamelessFile::~NamelessFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

CleanUpOnSignal::CleanUpOnSignal() {
  sem_init(&signalled, 0, 0);
  cleaner_ = std::thread(clean_up_when_signalled);
  struct sigaction action {};
  action.sa_handler = note_fatal_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGPIPE, SIGTERM}) {
    sigaction(signal, nullptr, &previous_[signal]);
    if (previous_[signal].sa_handler == SIG_DFL) sigaction(signal, &action, nullptr);  // respects nohup
  }
}

CleanUpOnSignal::~CleanUpOnSignal() {
  for (const auto& [signal, action] : previous_) sigaction(signal, &action, nullptr);
  sem_post(&signalled);
  cleaner_.join();
}

}  // namespace offsim
