#include "offsim/sim/memory/file_cache.hpp"

#include <algorithm>

#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim {

FileCache::FileCache(const Workload& workload, const Program& program, const Machine& machine)
    : workload_(workload), room_(ram_budget(machine).weights) {
  if (program.slices.empty() || program.mapped.empty()) return;
  entries_.resize(workload.tensors.size());
  for (const Buffer& buffer : program.buffers) {
    if (buffer.slices.valid() && !buffer.tensors.empty()) entries_[buffer.tensors.front()].in_ranges = true;
  }
  for (const Body& body : program.bodies) {
    for (const Read& read : body.reads) {
      if (read.slices.valid() && read.tensor.valid() && read.buffer.valid() &&
          program.buffers[read.buffer].place != Place::Device) {
        entries_[read.tensor].in_ranges = true;
      }
    }
  }
}

Bytes FileCache::access(const Buffer& part) {
  entries_.resize(workload_.tensors.size());
  Bytes found;
  for (const TensorId tensor : part.tensors) {
    const Bytes bytes = workload_.tensors[tensor].bytes;
    Entry& entry = entries_[tensor];
    entry.in_use = !in_setup_;
    if (entry.in_ranges) {
      found += bytes - access_range(tensor, bytes);
    } else if (entry.is_cached) {
      unlink(tensor);
      link(tensor, newest_, {});
      found += bytes;
    } else {
      link(tensor, newest_, {});
      cached_ += bytes;
      evict();
    }
  }
  return part.bytes - std::min(found, part.bytes);
}

Bytes FileCache::access(const Buffer& part, Bytes bytes) {
  const bool is_range = bytes < part.bytes && !entries_.empty() && entries_[part.tensors.front()].in_ranges;
  return is_range ? access_range(part.tensors.front(), bytes) : access(part);
}

// Returns the bytes that were not in the cache.
Bytes FileCache::access_range(TensorId tensor, Bytes bytes) {
  Entry& entry = entries_[tensor];
  const Bytes fresh = std::min(bytes, workload_.tensors[tensor].bytes - entry.seen);
  Bytes missed = fresh;
  if (const Bytes evicted = seen_ranges_ - cached_ranges_; evicted > Bytes(0))
    missed +=
        std::min(evicted, Bytes::rounded((bytes - fresh).real() * evicted.real() / seen_ranges_.real()));
  if (missed == Bytes(0)) return missed;
  entry.seen += fresh;
  seen_ranges_ += fresh;
  cached_ranges_ += missed;
  cached_ += missed;
  evict();
  return missed;
}

void FileCache::retire(const Buffer& part) {
  if (!oldest_.valid()) return;
  for (const TensorId tensor : part.tensors) {
    Entry& entry = entries_[tensor];
    entry.in_use = false;
    if (!entry.is_cached) continue;
    unlink(tensor);
    link(tensor, {}, oldest_);
  }
}

Bytes FileCache::within_room(Bytes wanted) const {
  return room_ ? std::clamp(*room_ - held_, Bytes(), wanted) : wanted;
}

void FileCache::end_setup(bool forget) {
  in_setup_ = false;
  if (!forget) return;
  oldest_ = newest_ = {};
  for (Entry& entry : entries_) entry = {.in_ranges = entry.in_ranges};
  cached_ = cached_ranges_ = seen_ranges_ = {};
}

void FileCache::walk(StateWalk& walk) const {
  for (TensorId tensor = oldest_; tensor.valid(); tensor = entries_[tensor].newer)
    walk.value(2 * std::int64_t{tensor.index} + entries_[tensor].in_use);
  walk.end_list();
  walk.value(seen_ranges_.count());  // which only grows
  walk.value(cached_ranges_.count());
}

void FileCache::link(TensorId tensor, TensorId older, TensorId newer) {
  Entry& entry = entries_[tensor];
  entry.older = older;
  entry.newer = newer;
  entry.is_cached = true;
  TensorId& forward = older.valid() ? entries_[older].newer : oldest_;
  TensorId& back = newer.valid() ? entries_[newer].older : newest_;
  forward = back = tensor;
}

void FileCache::unlink(TensorId tensor) {
  Entry& entry = entries_[tensor];
  TensorId& forward = entry.older.valid() ? entries_[entry.older].newer : oldest_;
  TensorId& back = entry.newer.valid() ? entries_[entry.newer].older : newest_;
  forward = entry.newer;
  back = entry.older;
  entry.is_cached = false;
}

// First goes what no pass has read. Each page of a range is read more rarely than a whole tensor, so goes
// next.
void FileCache::evict() {
  while (room_ && held_ + cached_ > *room_ && cached_ > Bytes(0)) {
    if (cached_ranges_ > Bytes(0) && (!oldest_.valid() || entries_[oldest_].in_use)) {
      const Bytes dropped = std::min(cached_ranges_, held_ + cached_ - *room_);
      cached_ranges_ -= dropped;
      cached_ -= dropped;
    } else {
      cached_ -= workload_.tensors[oldest_].bytes;
      unlink(oldest_);
    }
  }
}

}  // namespace offsim
