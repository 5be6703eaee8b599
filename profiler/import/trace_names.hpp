#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "offsim/core/timeline.hpp"

// What the names in other tools' traces mean.
namespace offsim::recorded {

struct RangeName {
  std::string_view name, domain;
  RangeRole role;
};

// Drops PyTorch's decorations, as in "aten::mm, seq = 3, op_id = 12" and "nn.Module: Linear_0".
RangeName parse_range_name(std::string_view text, std::string_view domain, RangeRole role);

// cudaMemcpyAsync for cudaMemcpyAsync_ptsz_v7000.
std::string_view plain_call_name(std::string_view function);

// None for a call that orders nothing. Knows the names of the CUDA runtime, its driver and HIP.
std::optional<SyncKind> sync_kind_of_call(std::string_view function);

// Sets the direction and the memories from "Memcpy HtoD (Pinned -> Device)".
void parse_copy_name(std::string_view text, Copy& copy);

// From the ids of Nsight's ENUM_CUDA_MEMCPY_OPER and ENUM_CUDA_MEM_KIND. An array counts as the device's
// memory.
Direction direction_of_kind(std::int64_t kind);
Memory memory_of_kind(std::optional<std::int64_t> kind);

}  // namespace offsim::recorded
