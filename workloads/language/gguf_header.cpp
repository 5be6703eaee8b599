#include "offsim/workloads/language/gguf_header.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "offsim/core/encoding.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"

namespace offsim {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kGgufMagic = "GGUF";
// The largest real headers, with 260,000 tokens and their merges, have about 15 MiB.
constexpr std::uint64_t kMostHeaderBytes = 256 << 20;
constexpr std::uint64_t kMostHeaderKeys = 1 << 16;
constexpr std::uint64_t kMostGgufTensors = 100'000;
constexpr std::uint64_t kLongestKeptValue = 1024;  // bytes of a text, or entries of a list
constexpr std::uint64_t kMostTensorElements = 1ULL << 48;
constexpr std::uint64_t kMostDimensions = 4;  // GGML_MAX_DIMS
constexpr int kDeepestList = 4;
constexpr std::int64_t kUsualAlignment = 32;

// The ids of the values' types.
constexpr std::uint64_t kTextValue = 8;
constexpr std::uint64_t kListValue = 9;

struct NumberType {
  std::uint64_t bytes;
  enum class Kind : std::uint8_t { Unsigned, Signed, Other } kind;
};

class GgufParser {
 public:
  explicit GgufParser(InputStream& input) : input_(input), piece_(input.next()) {
    header_.origin = input.origin();
  }

  GgufHeader parse() {
    read_preamble();
    const std::uint64_t tensors = count("tensors", kMostGgufTensors);
    const std::uint64_t keys = count("keys", kMostHeaderKeys);
    for (std::uint64_t index = 0; index < keys; ++index) {
      std::string key = name("a key");
      if (header_.values.contains(key)) throw damaged(fmt::format("the key {} appears twice", quote(key)));
      header_.values.emplace(std::move(key), value(number(4), 0));
    }
    const auto* given = header_.find<std::int64_t>("general.alignment");
    alignment_ = given != nullptr ? *given : kUsualAlignment;
    if (alignment_ < 1 || alignment_ > kGiB.count() || (alignment_ & (alignment_ - 1)) != 0)
      throw damaged(fmt::format("general.alignment is {}, which is no power of two", alignment_));
    for (std::uint64_t index = 0; index < tensors; ++index) read_tensor();
    const auto start = static_cast<std::int64_t>(position_);
    header_.end = Bytes((start + alignment_ - 1) / alignment_ * alignment_) + end_of_data();
    return std::move(header_);
  }

 private:
  [[nodiscard]] InputError refusal(std::string_view why) const {
    return InputError(fmt::format("{}: {}", header_.origin, why));
  }

  [[nodiscard]] InputError damaged(std::string_view what) const {
    return refusal(
        fmt::format("damaged GGUF header at byte {}: {}; download the file again", position_, what));
  }

  void read_preamble() {
    if (piece_.empty()) throw refusal("the file is empty, and no GGUF file; download it again");
    if (piece_.starts_with("version https://git-lfs"))
      throw refusal("a Git LFS pointer, and not the GGUF file itself; run git lfs pull");
    if (!piece_.starts_with(kGgufMagic.substr(0, piece_.size())))
      throw refusal("not a GGUF file: it does not start with the letters GGUF; download it again");
    take(kGgufMagic.size(), nullptr);
    const std::uint64_t version = number(4);
    if (version != 0 && (version & 0xffff) == 0)
      throw refusal("a big-endian GGUF file; give the little-endian one, which has the same sizes");
    if (version != 2 && version != 3)
      throw refusal(fmt::format("GGUF version {}; offsim reads versions 2 and 3", version));
  }

  // Skips them if `into` is null.
  void take(std::uint64_t bytes, char* into) {
    if (bytes > kMostHeaderBytes - position_) throw damaged("it runs past the limit of 256 MiB");
    while (bytes > 0) {
      if (piece_.empty()) piece_ = input_.next();
      if (piece_.empty()) {
        throw refusal(fmt::format(
            "truncated: the file ends inside its GGUF header, after {} bytes; download more of it (the "
            "first 32 MiB are usually enough)",
            position_));
      }
      const std::size_t part = std::min<std::uint64_t>(bytes, piece_.size());
      if (into != nullptr) into = std::copy_n(piece_.begin(), part, into);
      piece_.remove_prefix(part);
      position_ += part;
      bytes -= part;
    }
  }

  std::uint64_t number(std::uint64_t bytes) {
    std::array<char, sizeof(std::uint64_t)> digits{};
    take(bytes, digits.data());
    std::uint64_t sum = 0;
    for (std::size_t at = 0; at < digits.size(); ++at)
      sum |= std::uint64_t{static_cast<unsigned char>(digits[at])} << (8 * at);
    return sum;
  }

  std::uint64_t count(std::string_view what, std::uint64_t most) {
    const std::uint64_t found = number(8);
    if (found > most) throw damaged(fmt::format("it claims {} {}, above the limit of {}", found, what, most));
    return found;
  }

  std::string text(std::uint64_t length) {
    std::string bytes(length, '\0');
    take(length, bytes.data());
    const bool is_ascii = std::ranges::all_of(bytes, [](char letter) { return letter > 0; });
    return is_ascii ? bytes : decode_text(bytes);
  }

  std::string name(std::string_view what) {
    const std::uint64_t length = number(8);
    if (length == 0 || length > kLongestKeptValue)
      throw damaged(fmt::format("{} has {} bytes, and must have 1 to {}", what, length, kLongestKeptValue));
    return text(length);
  }

  [[nodiscard]] NumberType number_type(std::uint64_t id) const {
    using enum NumberType::Kind;
    static constexpr NumberType kById[] = {
        {1, Unsigned}, {1, Signed}, {2, Unsigned}, {2, Signed},   {4, Unsigned}, {4, Signed}, {4, Other},
        {1, Unsigned}, {0, Other},  {0, Other},    {8, Unsigned}, {8, Signed},   {8, Other}};
    if (id >= std::size(kById)) throw damaged(fmt::format("a value has the unknown type {}", id));
    return kById[id];
  }

  std::int64_t integer(const NumberType& type) {
    const std::uint64_t bits = number(type.bytes);
    if (type.kind == NumberType::Kind::Unsigned)
      return static_cast<std::int64_t>(
          std::min<std::uint64_t>(bits, std::numeric_limits<std::int64_t>::max()));
    const std::uint64_t unused = 64 - 8 * type.bytes;
    return static_cast<std::int64_t>(bits << unused) >> unused;
  }

  GgufValue value(std::uint64_t id, int depth) {
    if (id == kListValue) return list(depth + 1);
    const NumberType type = number_type(id);
    if (type.kind != NumberType::Kind::Other) return integer(type);
    const std::uint64_t length = id == kTextValue ? number(8) : type.bytes;
    if (id == kTextValue && depth == 0 && length <= kLongestKeptValue) return text(length);
    take(length, nullptr);
    return {};
  }

  GgufValue list(int depth) {
    if (depth > kDeepestList) throw damaged("its lists nest too deeply");
    const std::uint64_t id = number(4);
    const NumberType type = number_type(id);
    const std::uint64_t entries =
        count("entries of a list", kMostHeaderBytes / (type.bytes == 0 ? sizeof(std::uint64_t) : type.bytes));
    if (type.kind != NumberType::Kind::Other && entries <= kLongestKeptValue) {
      std::vector<std::int64_t> integers(entries);
      for (std::int64_t& entry : integers) entry = integer(type);
      return integers;
    }
    take(entries * type.bytes, nullptr);
    for (std::uint64_t entry = 0; type.bytes == 0 && entry < entries; ++entry) value(id, depth);
    return {};
  }

  void read_tensor() {
    GgufTensor tensor{.name = name("a tensor's name"), .elements = 1};
    const auto fault = [&](std::string_view what) {
      return damaged(fmt::format("the tensor {} {}", quote(tensor.name), what));
    };
    const std::uint64_t dimensions = number(4);
    if (dimensions > kMostDimensions) throw fault(fmt::format("has {} dimensions", dimensions));
    for (std::uint64_t axis = 0; axis < dimensions; ++axis) {
      const std::uint64_t extent = number(8);
      if (extent == 0) throw fault("has a dimension of 0");
      if (extent > kMostTensorElements / tensor.elements) throw fault("has more than 2^48 elements");
      tensor.elements *= tensor.shape.emplace_back(static_cast<std::int64_t>(extent));
    }
    if (tensor.shape.empty()) tensor.shape.push_back(1);
    tensor.type = &tensor_type(tensor.name);
    if (tensor.shape.front() % tensor.type->block_elements != 0) {
      throw fault(fmt::format("has rows of {}, which is no whole number of {} blocks", tensor.shape.front(),
                              tensor.type->name));
    }
    tensor.bytes = tensor.type->row_bytes(tensor.elements);
    const std::uint64_t offset = number(8);
    if (offset % alignment_ != 0 || offset > sizeof(double) * kMostTensorElements)
      throw fault(fmt::format("has the impossible offset {}", offset));
    offsets_.emplace_back(static_cast<std::int64_t>(offset), header_.tensors.size());
    header_.tensors.push_back(std::move(tensor));
  }

  const GgufType& tensor_type(std::string_view tensor) {
    const std::uint64_t id = number(4);
    const auto found = std::ranges::find(gguf_types(), id, &GgufType::id);
    if (found != gguf_types().end()) return *found;
    throw refusal(
        fmt::format("the tensor {} has the unknown type {}: the file is damaged, or made for a fork or "
                    "another release of llama.cpp; give a file of a usual type",
                    quote(tensor), id));
  }

  Bytes end_of_data() {
    std::ranges::sort(offsets_);
    Bytes end;
    for (const auto& [offset, index] : offsets_) {
      const GgufTensor& tensor = header_.tensors[index];
      if (offset < end) throw damaged(fmt::format("the tensor {} overlaps another", quote(tensor.name)));
      end = offset + tensor.bytes;
    }
    return end;
  }

  InputStream& input_;
  std::string_view piece_;
  std::uint64_t position_ = 0;
  std::int64_t alignment_ = kUsualAlignment;
  std::vector<std::pair<Bytes, std::size_t>> offsets_;
  GgufHeader header_;
};

GgufHeader read_gguf_part(const fs::path& path) {
  InputStream input(path);
  GgufHeader header = parse_gguf_header(input);
  std::error_code unknown;
  const std::uintmax_t size = fs::file_size(path, unknown);
  header.is_whole = !unknown && std::cmp_greater_equal(size, header.end.count());
  return header;
}

std::int64_t split_value(const GgufHeader& header, std::string_view key, std::int64_t otherwise) {
  const auto* value = header.find<std::int64_t>(key);
  return value != nullptr ? *value : otherwise;
}

GgufHeader read_gguf_parts(const fs::path& given, std::int64_t count) {
  const std::vector<fs::path> paths = gguf_parts(given);
  if (std::ssize(paths) != count) {
    throw InputError(
        fmt::format("{}: one of {} parts of a split model; name them NAME-00001-of-{:05}.gguf and so on",
                    given.string(), count, count));
  }
  GgufHeader whole;
  for (std::int64_t index = 0; index < count; ++index) {
    const std::string name = paths[index].string();
    if (std::error_code absent; !fs::exists(name, absent)) {
      throw InputError(fmt::format("{}: part {} of {} is missing; download it, or at least its header", name,
                                   index + 1, count));
    }
    GgufHeader part = read_gguf_part(name);
    if (split_value(part, "split.no", index) != index || split_value(part, "split.count", count) != count)
      throw InputError(
          fmt::format("{}: not part {} of {}, as its name says; download it again", name, index + 1, count));
    if (index == 0) {
      whole = std::move(part);
      continue;
    }
    whole.is_whole = whole.is_whole && part.is_whole;
    std::ranges::move(part.tensors, std::back_inserter(whole.tensors));
    if (whole.tensors.size() > kMostGgufTensors)
      throw InputError(fmt::format("{}: its parts pass the limit of {} tensors", name, kMostGgufTensors));
  }
  const std::int64_t expected = split_value(whole, "split.tensors.count", std::ssize(whole.tensors));
  if (expected != std::ssize(whole.tensors)) {
    throw InputError(fmt::format("{}: its parts hold {} tensors, and should hold {}; download them again",
                                 whole.origin, whole.tensors.size(), expected));
  }
  return whole;
}

}  // namespace

bool is_gguf_file(const fs::path& path) {
  std::error_code absent;
  if (!fs::exists(path, absent) || fs::is_directory(path, absent)) return false;
  if (lowercase(path.extension().string()) == ".gguf") return true;
  if (!fs::is_regular_file(path, absent)) return false;  // a pipe can be read only once
  try {
    InputStream input(path);
    const std::string_view head = input.next();
    // A table may start with these letters too, but not with a version's zeros.
    return head.starts_with(kGgufMagic) && head.substr(0, 8).find('\0') != std::string_view::npos;
  } catch (const InputError&) {
    return false;  // whichever reader comes next reports it
  }
}

std::vector<fs::path> gguf_parts(const fs::path& path) {
  constexpr std::string_view kOf = "-of-";
  constexpr std::size_t kDigits = 5;
  const std::string name = path.filename().string();
  const std::size_t of = name.rfind(kOf);
  if (of == std::string::npos || of < kDigits) return {path};
  const std::string total = name.substr(of + kOf.size(), kDigits);
  const std::string digits = name.substr(of - kDigits, kDigits) + total;
  if (total.size() != kDigits || digits.find_first_not_of("0123456789") != std::string::npos) return {path};
  std::vector<fs::path> parts;
  for (int part = 1; part <= std::stoi(total); ++part)
    parts.push_back(path.parent_path() /
                    fmt::format("{}{:05}{}", name.substr(0, of - kDigits), part, name.substr(of)));
  return parts.empty() ? std::vector{path} : parts;
}

GgufHeader parse_gguf_header(InputStream& input) { return GgufParser(input).parse(); }

GgufHeader read_gguf_header(const fs::path& path) {
  GgufHeader header = read_gguf_part(path);
  const std::int64_t count = split_value(header, "split.count", 1);
  return count > 1 ? read_gguf_parts(path, count) : header;
}

}  // namespace offsim
