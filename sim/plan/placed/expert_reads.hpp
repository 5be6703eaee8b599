#pragma once

#include <cstdint>
#include <optional>

#include "offsim/workloads/language/mixture.hpp"

namespace offsim::planning {

// Which tensors hold experts, and how much of a tensor a kernel reads.
class ExpertReads {
 public:
  explicit ExpertReads(const Workload& workload);

  [[nodiscard]] std::optional<std::size_t> layer_of(TensorId tensor) const { return layers_[tensor]; }
  [[nodiscard]] bool is_fused(TensorId tensor) const;
  // The layer of experts whose work the kernel is.
  [[nodiscard]] std::optional<std::size_t> layer_of(const step::Run& run) const;
  // None of an embedding, whose few rows do not count.
  [[nodiscard]] Bytes bytes_read(const Kernel& kernel, TensorId tensor) const;
  // Of all experts' bytes, in the last pass of the repeated stage; 1 where there are none.
  [[nodiscard]] double share_read() const;

 private:
  const Workload& workload_;
  Table<TensorId, std::optional<std::size_t>> layers_;
  Bytes all_experts_;
};

// Whether its plans may be placed ones: it generates text, or leaves experts unread.
bool is_placeable(const Workload& workload);

}  // namespace offsim::planning
