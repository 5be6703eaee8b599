#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "offsim/core/file_streams.hpp"
#include "offsim/workloads/quantization/gguf_types.hpp"

// The header of a GGUF file, as docs/gguf.md in ggml's repository defines it. No weight is read.
namespace offsim {

struct GgufTensor {
  std::string name;
  std::vector<std::int64_t> shape;  // the length of a row first; never empty
  const GgufType* type = nullptr;
  std::int64_t elements = 0;
  Bytes bytes;
};

// Integers and booleans, short lists of them, and short texts. Any other value is empty.
using GgufValue = std::variant<std::monostate, std::int64_t, std::vector<std::int64_t>, std::string>;

struct GgufHeader {
  std::string origin;  // names it in errors
  std::map<std::string, GgufValue, std::less<>> values;
  std::vector<GgufTensor> tensors;
  Bytes end;              // where the last tensor ends in a whole file
  bool is_whole = false;  // each of its files is known to reach that far

  // Null if it is absent or of another type.
  template <class Value>
  [[nodiscard]] const Value* find(std::string_view key) const {
    const auto found = values.find(key);
    return found == values.end() ? nullptr : std::get_if<Value>(&found->second);
  }
};

// By its name, or by its first bytes.
bool is_gguf_file(const std::filesystem::path& path);

// All the parts of NAME-00002-of-00003.gguf, in order. For any other name, the path alone.
std::vector<std::filesystem::path> gguf_parts(const std::filesystem::path& path);

GgufHeader parse_gguf_header(InputStream& input);

// For a part of a split model: the first part's values and `origin`, and the tensors of all.
GgufHeader read_gguf_header(const std::filesystem::path& path);

}  // namespace offsim
