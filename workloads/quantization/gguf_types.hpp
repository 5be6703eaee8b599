#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "offsim/core/units.hpp"

namespace offsim {

// One of ggml's tensor types. A row of a tensor is a whole number of blocks.
struct GgufType {
  std::uint32_t id;  // as in a file's header
  std::string_view name;
  std::int64_t block_elements;
  std::int64_t block_bytes;

  [[nodiscard]] Bytes row_bytes(std::int64_t elements) const;
  // As a Tensor spells it: PyTorch's name for a plain float, else `name`.
  [[nodiscard]] std::string_view dtype() const;
};

std::span<const GgufType> gguf_types();
// Null for a name that ggml lacks.
const GgufType* find_gguf_type(std::string_view name);

}  // namespace offsim
