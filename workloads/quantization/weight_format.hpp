#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "offsim/core/json.hpp"
#include "offsim/core/units.hpp"
#include "offsim/workloads/quantization/gguf_types.hpp"

namespace offsim {

// How a stored matrix gets into its product.
enum class Unpacking : std::uint8_t {
  Cast,       // PyTorch casts it into a temporary
  Scale,      // PyTorch casts and scales it
  Kernel,     // one kernel of the library's own fills a temporary; a product of a few rows needs none
  Operators,  // a chain of PyTorch operators does, as for GGUF in diffusers and ComfyUI
  InProduct,  // the product reads the packed matrix
  None,       // the product runs in the stored type, and a kernel quantises its other factor first
};

// How one matrix is stored.
struct WeightFormat {
  std::string dtype;
  std::int64_t bits = 16;  // for each element
  // The elements that share a scale. 0 is the whole row or column.
  std::int64_t group_rows = 1;
  std::int64_t group_columns = 0;
  double group_bits = 0;         // of a group's scales and zero point
  std::int64_t column_bits = 0;  // GPTQ numbers each column's group
  Unpacking unpacking = Unpacking::Cast;

  // Of a matrix with rows of `columns` elements. If that is 0, groups are whole and the matrix is square.
  [[nodiscard]] Bytes bytes(std::int64_t elements, std::int64_t columns) const;
};

// Those of --weights that store every matrix alike.
std::vector<std::string> format_names();
std::optional<WeightFormat> find_format(std::string_view name);

WeightFormat gguf_format(const GgufType& type, Unpacking unpacking);

// A named format, with the fields that `json` changes.
WeightFormat read_format(const JsonValue& json);

}  // namespace offsim
