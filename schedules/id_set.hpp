#pragma once

#include <algorithm>
#include <set>
#include <vector>

namespace offsim {

// For ids that mostly come in rising order, as in a walk of a module tree. Those take no node of their own.
template <class IdType>
class IdSet {
 public:
  // Whether it is new.
  bool insert(IdType id) {
    if (rising_.empty() || rising_.back() < id) {
      rising_.push_back(id);
      return true;
    }
    return !std::ranges::binary_search(rising_, id) && others_.insert(id).second;
  }

 private:
  std::vector<IdType> rising_;
  std::set<IdType> others_;
};

}  // namespace offsim
