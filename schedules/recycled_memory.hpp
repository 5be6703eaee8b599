#pragma once

#include <cstddef>
#include <memory_resource>
#include <stdexcept>
#include <vector>

namespace offsim {

// For one thread's small objects, all of one size. A lowering makes one for each upload and drops thousands
// at once, which is malloc's worst case.
class RecycledMemory : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (size_ == 0) size_ = bytes;
    if (bytes != size_) throw std::logic_error("RecycledMemory serves one size");
    if (spare_.empty()) return fresh_.allocate(bytes, alignment);
    void* const memory = spare_.back();
    spare_.pop_back();
    return memory;
  }
  void do_deallocate(void* memory, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    spare_.push_back(memory);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }

  std::pmr::monotonic_buffer_resource fresh_;
  std::vector<void*> spare_;
  std::size_t size_ = 0;
};

}  // namespace offsim
