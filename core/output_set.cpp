#include "offsim/core/output_set.hpp"

#include <utility>

#include "offsim/core/pending_file.hpp"

namespace offsim {
namespace {

thread_local OutputSet* innermost_set = nullptr;

}  // namespace

OutputSet::OutputSet(std::set<std::filesystem::path> paths)
    : outer_(std::exchange(innermost_set, this)), paths_(std::move(paths)) {}

OutputSet::~OutputSet() { innermost_set = outer_; }

OutputSet* OutputSet::holder_of(const std::filesystem::path& path) {
  OutputSet* holder = nullptr;
  for (OutputSet* set = innermost_set; set != nullptr; set = set->outer_) {
    // A lone file has nothing to wait for, and `record` must have saved it before it drops its journal.
    if (set->paths_.size() > 1 && set->paths_.contains(path)) holder = set;
  }
  return holder;
}

void OutputSet::commit() {
  const auto held = hold_off_signals();
  for (const auto& file : written_) file->prepare();
  std::error_code gone;
  for (const std::filesystem::path& path : removed_) std::filesystem::remove(path, gone);
  for (const auto& file : written_) file->publish();
  written_.clear();
  removed_.clear();
}

void OutputSet::publish(std::unique_ptr<PendingFile> file) {
  OutputSet alone({});
  OutputSet* const holder = holder_of(file->path());
  (holder != nullptr ? *holder : alone).written_.push_back(std::move(file));
  alone.commit();
}

void OutputSet::remove(const std::filesystem::path& path) {
  OutputSet alone({});
  OutputSet* const holder = holder_of(path);
  (holder != nullptr ? *holder : alone).removed_.insert(path);
  alone.commit();
}

}  // namespace offsim
