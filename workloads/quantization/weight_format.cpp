#include "offsim/workloads/quantization/weight_format.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace offsim {
namespace {

// docs/quantized-weights.md names the library behind each.
const std::vector<std::pair<std::string, WeightFormat>>& named_formats() {
  static const std::vector<std::pair<std::string, WeightFormat>> formats{
      {"bf16", {.dtype = "bfloat16"}},
      {"fp8", {.dtype = "float8_e4m3fn", .bits = 8}},
      {"int8", {.dtype = "int8", .bits = 8, .group_bits = 16, .unpacking = Unpacking::Scale}},
      {"4bit",
       {.dtype = "nf4", .bits = 4, .group_columns = 64, .group_bits = 32, .unpacking = Unpacking::Kernel}},
      {"w8a8", {.dtype = "float8_e4m3fn", .bits = 8, .group_bits = 32, .unpacking = Unpacking::None}},
      {"awq",
       {.dtype = "int4",
        .bits = 4,
        .group_columns = 128,
        .group_bits = 16 + 4,
        .unpacking = Unpacking::InProduct}},
      {"gptq",
       {.dtype = "int4",
        .bits = 4,
        .group_columns = 128,
        .group_bits = 16 + 4,
        .column_bits = 32,
        .unpacking = Unpacking::InProduct}},
      {"nvfp4",
       {.dtype = "nvfp4", .bits = 4, .group_columns = 16, .group_bits = 8, .unpacking = Unpacking::None}}};
  return formats;
}

double groups_along(double length, std::int64_t group) {
  return group == 0 ? 1 : std::ceil(length / static_cast<double>(group));
}

}  // namespace

Bytes WeightFormat::bytes(std::int64_t elements, std::int64_t columns) const {
  const auto count = static_cast<double>(elements);
  const double width =
      columns > 0 ? static_cast<double>(columns) : std::max(1.0, std::round(std::sqrt(count)));
  double groups = groups_along(count / width, group_rows) * groups_along(width, group_columns);
  if (columns == 0 && group_rows > 0 && group_columns > 0)
    groups = groups_along(count, group_rows * group_columns);
  const double all_bits =
      count * static_cast<double>(bits) + groups * group_bits + width * static_cast<double>(column_bits);
  return Bytes::rounded(std::ceil(all_bits / 8));
}

std::vector<std::string> format_names() {
  std::vector<std::string> names;
  for (const auto& [name, format] : named_formats()) names.push_back(name);
  return names;
}

std::optional<WeightFormat> find_format(std::string_view name) {
  for (const auto& [known, format] : named_formats()) {
    if (known == name) return format;
  }
  return std::nullopt;
}

WeightFormat gguf_format(const GgufType& type, Unpacking unpacking) {
  if (type.block_elements == 1) {
    const bool is_fused = unpacking == Unpacking::InProduct;
    return {.dtype = type.name == "f32" ? "float32" : "float16",
            .bits = 8 * type.block_bytes,
            .unpacking = is_fused ? unpacking : Unpacking::Cast};
  }
  return {.dtype = std::string(type.name),
          .bits = 0,  // a block holds the elements and their scales together
          .group_columns = type.block_elements,
          .group_bits = 8 * static_cast<double>(type.block_bytes),
          .unpacking = unpacking};
}

WeightFormat read_format(const JsonValue& json) {
  constexpr std::int64_t kLargestGroup = 1 << 24;
  constexpr std::int64_t kMostBits = 64;
  json.allow_keys(
      {"like", "dtype", "bits", "group_rows", "group_columns", "group_bits", "column_bits", "unpacking"});
  WeightFormat format = named_formats()[json["like"].choice(format_names())].second;
  if (const auto value = json.find("dtype")) format.dtype = value->text();
  if (const auto value = json.find("bits")) format.bits = value->integer(1, kMostBits);
  if (const auto value = json.find("group_rows")) format.group_rows = value->integer(0, kLargestGroup);
  if (const auto value = json.find("group_columns")) format.group_columns = value->integer(0, kLargestGroup);
  if (const auto value = json.find("group_bits")) format.group_bits = value->number();
  if (const auto value = json.find("column_bits")) format.column_bits = value->integer(0, kMostBits);
  if (const auto value = json.find("unpacking")) {
    format.unpacking =
        static_cast<Unpacking>(value->choice({"cast", "scale", "kernel", "operators", "in_product", "none"}));
  }
  return format;
}

}  // namespace offsim
