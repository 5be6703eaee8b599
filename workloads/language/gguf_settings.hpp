#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "offsim/workloads/language/decoder.hpp"
#include "offsim/workloads/language/gguf_header.hpp"

// A model's hyperparameters as llama.cpp takes them from a GGUF header, with what it hard-codes.
namespace offsim {

class GgufSettings {
 public:
  explicit GgufSettings(const GgufHeader& header);

  [[nodiscard]] const std::string& architecture() const { return architecture_; }

  // `key` follows the architecture's name. Where it holds a list, the layer's entry.
  [[nodiscard]] std::optional<std::int64_t> find(std::string_view key, std::int64_t layer = 0) const;
  [[nodiscard]] std::int64_t get(std::string_view key, std::int64_t layer = 0) const;

  // What the layer's tensors show.
  struct Mixers {
    bool attention = false;
    bool keys = false;
    bool recurrence = false;
    bool indexer = false;
  };
  [[nodiscard]] LayerCache cache_of(std::int64_t layer, Mixers mixers) const;

 private:
  [[nodiscard]] std::string full(std::string_view key) const;
  [[nodiscard]] std::int64_t get_or(std::string_view key, std::int64_t layer, std::int64_t otherwise) const;
  [[nodiscard]] std::int64_t window_of(std::int64_t layer) const;
  [[nodiscard]] bool shares_cache(std::int64_t layer) const;
  [[nodiscard]] std::int64_t state_elements() const;

  const GgufHeader& header_;
  std::string architecture_;
};

}  // namespace offsim
