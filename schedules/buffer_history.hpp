#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <set>
#include <span>
#include <vector>

#include "offsim/schedules/happens_before.hpp"
#include "offsim/schedules/hazard_log.hpp"

namespace offsim {

struct BufferAccess {
  Moment moment;
  Subject subject;
  SlicesId slices;  // only in a buffer that is written in ranges
};

// What the hazard check knows of a buffer since its allocation. It is small, since a pass visits them all.
class BufferHistory {
 public:
  // What few buffers need.
  struct Parts {
    std::set<TensorId> filled;               // with their real values, while it is not complete
    std::vector<BufferAccess> range_writes;  // that the host has not waited for
    std::vector<StreamId> recorded;          // after the first
  };

  explicit BufferHistory(std::pmr::memory_resource* memory) : accesses(memory) {}

  void renew(StreamId stream, std::size_t pool_length) {
    alive = true;
    complete = false;
    pool = stream;
    freed_before = pool_length;
    written = {};
    accesses.clear();
    first_recorded_ = {};
    parts_.reset();
  }

  Parts& parts() { return parts_ ? *parts_ : *(parts_ = std::make_unique<Parts>()); }
  [[nodiscard]] std::span<const BufferAccess> range_writes() const {
    return parts_ ? parts_->range_writes : std::span<const BufferAccess>();
  }

  [[nodiscard]] bool holds(TensorId tensor) const {
    return alive && (complete || (parts_ && parts_->filled.contains(tensor)));
  }
  [[nodiscard]] std::size_t count_filled() const { return parts_ ? parts_->filled.size() : 0; }
  void fill_all() {
    complete = true;
    if (parts_) parts_->filled.clear();
  }
  void fill_from(const BufferHistory& source) {
    complete = source.alive && source.complete;
    if (source.alive && source.count_filled() > 0) {
      parts().filled = source.parts_->filled;
    } else if (parts_) {
      parts_->filled.clear();
    }
  }

  void record_stream(StreamId stream) {
    if (!first_recorded_.valid()) first_recorded_ = stream;
    if (!is_recorded(stream)) parts().recorded.push_back(stream);
  }
  [[nodiscard]] bool is_recorded(StreamId stream) const {
    return stream == first_recorded_ || (parts_ && std::ranges::count(parts_->recorded, stream) > 0);
  }

  std::pmr::vector<BufferAccess> accesses;  // the latest on each stream
  Moment written;
  std::size_t freed_before = 0;  // the pool's length when this was allocated
  StreamId pool = kComputeStream;
  bool alive = false;
  bool complete = false;  // every tensor holds its real values
  bool had_views = false;
  bool written_in_ranges = false;  // its accesses are then kept for each range

 private:
  StreamId first_recorded_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace offsim
