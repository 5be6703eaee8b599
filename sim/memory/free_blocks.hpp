#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "offsim/core/ids.hpp"
#include "offsim/core/units.hpp"

namespace offsim {

using BlockId = Id<struct BlockTag>;

// The free blocks of one pool, by size and then address. It is a sorted list cut into short runs:
// with std::set, allocating and balancing nodes took half of a simulation's time. Entries are passed and
// written field by field, since a wide load of fields that were just stored stalls the CPU.
class FreeBlocks {
 public:
  void insert(Bytes size, Bytes address, BlockId id) {
    const auto run = run_for(size, address);
    run->emplace_back();
    auto place = run->end() - 1;
    for (; place != run->begin() && !place[-1].precedes(size, address); --place) place->take_over(place[-1]);
    place->size = size;
    place->id = id;
    place->address = address;
    if (run->size() > kLongestRun) split(run);
  }

  // Removes the first block from that size and address on. None if there is none.
  BlockId take_from(Bytes size, Bytes address = {}) {
    const auto run = run_for(size, address);
    auto found = run->begin();
    while (found != run->end() && found->precedes(size, address)) ++found;
    if (found == run->end()) return {};
    const BlockId id = found->id;
    for (; found + 1 != run->end(); ++found) found->take_over(found[1]);
    run->pop_back();
    if (run->empty() && runs_.size() > 1) runs_.erase(run);
    return id;
  }

 private:
  struct Entry {
    Bytes size;
    BlockId id;
    Bytes address;

    [[nodiscard]] bool precedes(Bytes other_size, Bytes other_address) const {
      // Sizes are whole numbers, so this compares the pairs without a branch.
      return size.count() < other_size.count() + static_cast<int>(address.count() < other_address.count());
    }
    void take_over(const Entry& other) {
      size = other.size;
      id = other.id;
      address = other.address;
    }
  };
  using Run = std::vector<Entry>;
  static constexpr std::size_t kLongestRun = 32;

  std::vector<Run>::iterator run_for(Bytes size, Bytes address) {
    return std::partition_point(runs_.begin(), runs_.end() - 1,
                                [=](const Run& run) { return run.back().precedes(size, address); });
  }
  void split(std::vector<Run>::iterator run) {
    Run upper(run->begin() + kLongestRun / 2, run->end());
    run->resize(kLongestRun / 2);
    runs_.insert(run + 1, std::move(upper));
  }

  std::vector<Run> runs_{1};  // only a sole run can be empty
};

}  // namespace offsim
